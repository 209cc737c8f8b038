"""Uses a trained model: predictions, metrics and exports."""
