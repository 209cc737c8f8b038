"""Reads files of triples, and splits them for training, validation and testing."""
