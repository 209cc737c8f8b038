"""Write a model's vectors as NumPy files, with their names."""

import argparse
from pathlib import Path

from ..workflow import load_model
from .common import add_model


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declares the arguments of `kgscore export`."""
    add_model(parser)
    parser.add_argument("folder", type=Path, help="where to write them; it is made if it is missing")
    parser.add_argument("--force", action="store_true", help="overwrite files of the same names")


def run(options: argparse.Namespace) -> None:
    """Runs `kgscore export`."""
    print(*load_model(options.model).export(options.folder, force=options.force), sep="\n")
