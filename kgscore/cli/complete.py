"""List the likeliest triples that the model's data lacks, best first, each with a confidence."""

import argparse
import sys

from ..workflow import load_model
from .common import add_among, add_device, add_model, add_symmetric
from .output import Output, add_output


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declares the arguments of `kgscore complete`."""
    add_model(parser)
    parser.add_argument("--top", type=int, default=100, metavar="N", help="how many to list (default: 100)")
    parser.add_argument("--relation", action="append", metavar="NAME", help="list only this relation; may be repeated")
    add_among(parser, "the only names that may be a head or a tail")
    add_symmetric(parser)
    add_output(parser, "head, relation, tail, score and confidence")
    add_device(parser)


def run(options: argparse.Namespace) -> None:
    """Runs `kgscore complete`."""
    model = load_model(options.model, options.device)
    output = Output(options, model)
    links = model.complete(
        top=options.top, relation=options.relation, among=options.among, symmetric=options.symmetric, progress=True
    )
    print(links.coverage, file=sys.stderr)
    if options.among and not links:
        print("both the head and the tail must be among the names of --among", file=sys.stderr)
    output.print(link._asdict() for link in links)
