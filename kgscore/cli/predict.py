"""List the best tails, heads or relations, given the other two parts of a triple."""

import argparse
import sys
from pathlib import Path

from ..workflow import Scored, load_model
from .common import Once, add_among, add_device, add_model, add_reading, add_symmetric, reading_of
from .output import Output, add_output


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declares the arguments of `kgscore predict`."""
    add_model(parser)
    for part in ("head", "relation", "tail"):
        parser.add_argument(f"--{part}", action=Once, metavar="NAME", help=f"the {part}, unless it is to be predicted")
    description = "answer a file of triples that have ? for one part"
    parser.add_argument("--queries", action=Once, type=Path, metavar="FILE", help=description)
    parser.add_argument("-k", type=int, default=10, help="how many to list (default: 10)")
    add_among(parser)
    parser.add_argument("--include-known", action="store_true", help="also list triples that are in the data")
    add_symmetric(parser)
    add_output(parser)
    add_device(parser)
    add_reading(parser)


def run(options: argparse.Namespace) -> None:
    """Runs `kgscore predict`."""
    head, relation, tail = options.head, options.relation, options.tail
    if [head, relation, tail].count(None) != (3 if options.queries else 1):
        raise ValueError("give two of --head, --relation and --tail, or else --queries alone")
    model = load_model(options.model, options.device)
    output = Output(options, model)
    choices = {name: getattr(options, name) for name in ("k", "include_known", "among", "symmetric")}
    if options.queries:
        lists = model.predict_many(options.queries, **choices, **reading_of(options))
    else:
        pairs = model.predict(head=head, relation=relation, tail=tail, **choices)
        lists = [[Scored(head or name, relation or name, tail or name, score) for name, score in pairs]]
    if options.queries or options.json:
        output.print(triple._asdict() for best in lists for triple in best)
    else:
        output.print_ranking(pairs)
    if unanswered := sum(not best for best in lists):
        which = f"for {unanswered:,} of the queries, " * bool(options.queries)
        cause = (
            "every relation would make a known triple or a self-loop"
            if head and tail
            else "every entity is a known answer or the given one"
        )
        advice = "; add --include-known to list the known ones" * (not options.include_known)
        print(which + cause + advice, file=sys.stderr)
