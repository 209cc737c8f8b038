"""List the best tails of a head and a relation, or the best heads of a relation and a tail."""

import argparse
import sys
from pathlib import Path

from ..workflow import Scored, load_model
from .common import Once, add_device, add_json, add_model, add_reading, plain, print_scored, reading_of


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declares the arguments of `kgscore predict`."""
    add_model(parser)
    question = parser.add_mutually_exclusive_group(required=True)
    question.add_argument("--head", action=Once, help="predict the tails of this entity")
    question.add_argument("--tail", action=Once, help="predict the heads of this entity")
    description = "answer a file of triples that have ? for one end"
    question.add_argument("--queries", action=Once, type=Path, metavar="FILE", help=description)
    parser.add_argument("--relation", action=Once, help="the relation of --head or --tail")
    parser.add_argument("-k", type=int, default=10, help="how many to list (default: 10)")
    parser.add_argument("--among", action=Once, type=Path, metavar="FILE", help="the names to choose from, one a line")
    parser.add_argument("--include-known", action="store_true", help="also list triples that are in the data")
    add_json(parser)
    add_device(parser)
    add_reading(parser)


def run(options: argparse.Namespace) -> None:
    """Runs `kgscore predict`."""
    if (options.relation is None) == (options.queries is None):
        raise ValueError("give --relation with --head or --tail, and not with --queries")
    model = load_model(options.model, options.device)
    head, relation, tail = options.head, options.relation, options.tail
    choices = {"k": options.k, "include_known": options.include_known, "among": options.among}
    if options.queries:
        lists = model.predict_many(options.queries, **choices, **reading_of(options))
        print_scored((triple for best in lists for triple in best), options.json)
        unanswered = sum(not best for best in lists)
    else:
        pairs = model.predict(head=head, relation=relation, tail=tail, **choices)
        if options.json:
            print_scored((Scored(head or name, relation, tail or name, score) for name, score in pairs), True)
        else:
            sys.stdout.writelines(f"{plain(name)}\t{score:.4f}\n" for name, score in pairs)
        unanswered = not pairs
    if unanswered:
        which = f"for {unanswered:,} of the queries, " * bool(options.queries)
        advice = "; add --include-known to list the known ones" * (not options.include_known)
        print(f"{which}every entity is a known answer or the given one{advice}", file=sys.stderr)
