"""Score the triples of a file."""

import argparse
from pathlib import Path

from ..models.decoder import SIDES
from ..workflow import load_model
from .common import add_device, add_model, add_reading, reading_of
from .output import Output, add_output


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declares the arguments of `kgscore score`."""
    add_model(parser)
    parser.add_argument("triples", type=Path, help="a file of triples")
    description = "the end that is scored as the answer to the other two (default: tail)"
    parser.add_argument("--side", choices=SIDES, default="tail", help=description)
    add_output(parser)
    add_device(parser)
    add_reading(parser)


def run(options: argparse.Namespace) -> None:
    """Runs `kgscore score`."""
    model = load_model(options.model, options.device)
    output = Output(options, model)
    output.print(triple._asdict() for triple in model.score(options.triples, side=options.side, **reading_of(options)))
