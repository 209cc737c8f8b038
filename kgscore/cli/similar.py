"""List the entities whose vectors are nearest to an entity's."""

import argparse

from ..workflow import load_model
from .common import add_among, add_device, add_model
from .output import Output, add_output


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declares the arguments of `kgscore similar`."""
    add_model(parser)
    parser.add_argument("name", help="the entity's name")
    parser.add_argument("-k", type=int, default=10, help="how many to list (default: 10)")
    add_among(parser)
    add_output(parser, "name and score")
    add_device(parser)


def run(options: argparse.Namespace) -> None:
    """Runs `kgscore similar`."""
    model = load_model(options.model, options.device)
    output = Output(options, model)
    output.print_ranking(model.similar(options.name, k=options.k, among=options.among))
