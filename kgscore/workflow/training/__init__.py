"""Trains a model on a dataset, and saves and resumes the run."""
