"""The commands that use a trained model. Each calls the method of `TrainedModel` that has its name."""

import json
import sys
from argparse import Action, ArgumentParser, Namespace
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from ..models import Metrics
from ..models.decoder import SIDES
from ..workflow import Scored, TrainedModel, load_model
from .common import add_device, add_model, add_reading, plain, print_caveats, print_metrics, reading_of

_PARTS = ("head", "relation", "tail")


class _Once(Action):
    """Refuses a repeated option, of which argparse would keep only the last."""

    def __call__(self, parser: ArgumentParser, options: Any, value: Any, flag: str | None = None) -> None:
        if getattr(options, self.dest) is not None:
            parser.error(f"{flag} may be given only once" + "; --queries answers many queries" * (self.dest in _PARTS))
        setattr(options, self.dest, value)


def add_commands(add_command: Callable[..., ArgumentParser]) -> None:
    """Declares the commands and their arguments."""
    parsers = {run: add_command(run.__name__, run) for run in (evaluate, predict, complete, similar, score, export)}
    for parser in parsers.values():
        add_model(parser)

    def add(commands: list[Any], name: str, description: str, **settings: Any) -> None:
        for command in commands:
            parsers[command].add_argument(name, help=description, **settings)

    switch, one_file = {"action": "store_true"}, {"action": _Once, "type": Path, "metavar": "FILE"}
    data = "a folder with a test file, the files that were split for training, or files of test triples"
    add([evaluate], "data", f"{data} (default: the test split of the training run)", type=Path, nargs="*")
    add([evaluate], "--include-trained", "also test on a file's training triples", **switch)
    add([evaluate], "--by-relation", "also give each relation's metrics", **switch)
    add([evaluate], "--json", "print the metrics and the counts as one JSON object", **switch)
    for part in _PARTS:
        add([predict], f"--{part}", f"the {part}, unless it is to be predicted", action=_Once, metavar="NAME")
    add([predict], "--queries", "answer a file of triples that have ? for one part", **one_file)
    add([predict], "--include-known", "also list triples that are in the data", **switch)
    add([complete], "--top", "how many to list (default: 100)", type=int, default=100, metavar="N")
    add([complete], "--relation", "list only this relation; may be repeated", action="append", metavar="NAME")
    add([complete], "--among", "the only names that may be a head or a tail, one a line", **one_file)
    add([similar], "name", "the entity's name")
    add([score], "triples", "a file of triples", type=Path)
    side = "the end that is scored as the answer to the other two (default: tail)"
    add([score], "--side", side, choices=SIDES, default="tail")
    add([export], "folder", "where to write them; it is made if it is missing", type=Path)
    add([export], "--force", "overwrite files of the same names", **switch)
    add([predict, similar], "-k", "how many to list (default: 10)", type=int, default=10)
    add([predict, similar], "--among", "the names to choose from, one a line", **one_file)
    symmetric = "count this relation's reversed triples as known; may be repeated"
    add([predict, complete], "--symmetric", symmetric, action="append", default=[], metavar="NAME")
    listing = [predict, complete, similar, score]
    add(listing, "--json", "print each answer as a JSON object on a line", **switch)
    add(listing, "--labels", "a table of names and their labels, which are printed beside the names", **one_file)
    for command in (evaluate, *listing):
        add_device(parsers[command])
    for command in (evaluate, predict, score):
        add_reading(parsers[command])


def _load(options: Namespace) -> tuple[TrainedModel, Callable[[Iterable[Mapping[str, Any]]], None]]:
    """Returns the model, and a function that prints answers under --json and --labels."""
    model = load_model(options.model, options.device)
    labels = model.read_labels(options.labels) if options.labels else {}  # now, so a bad file fails before any work

    def cell(value: str | float | None) -> str:
        if isinstance(value, str):
            return plain(f"{value} ({labels[value]})" if value in labels else value)
        return "-" if value is None else f"{value:.4f}"

    def show(answers: Iterable[Mapping[str, Any]]) -> None:
        for answer in answers:
            beside = {f"{key}_label": labels.get(x) for key, x in answer.items() if labels and isinstance(x, str)}
            print(json.dumps({**answer, **beside}) if options.json else "\t".join(map(cell, answer.values())))

    return model, show


def _with_sides(metrics: Metrics) -> dict[str, Any]:
    return {**metrics.as_dict(), **{side: of_side.as_dict() for side, of_side in metrics.sides.items()}}


def evaluate(options: Namespace) -> None:
    """Print a saved model's filtered test metrics."""
    model = load_model(options.model, options.device)
    report = model.evaluate(options.data or None, include_trained=options.include_trained, **reading_of(options))
    print_caveats(report)
    relations = report.by_relation.items()
    if options.json:
        result = _with_sides(report.metrics) | {name: n for name, n in report._asdict().items() if isinstance(n, int)}
        result["baseline"] = report.baseline and report.baseline.as_dict()
        if options.by_relation:
            result["by_relation"] = {name: _with_sides(x) | {"triples": len(x.head.ranks)} for name, x in relations}
        return print(json.dumps(result))
    print_metrics("filtered test", report.metrics)
    print_metrics("heads", report.metrics.head)
    print_metrics("tails", report.metrics.tail)
    print_metrics("baseline", report.baseline)
    if options.by_relation:
        print("\ntriples\tMRR\theads\ttails\tHits@1\tHits@10\trelation")
        for name, metrics in relations:
            figures = metrics.mrr, metrics.head.mrr, metrics.tail.mrr, metrics.hits(1), metrics.hits(10)
            print(len(metrics.head.ranks), *(f"{figure:.4f}" for figure in figures), plain(name), sep="\t")


def predict(options: Namespace) -> None:
    """List the best tails, heads or relations, given the other two parts of a triple."""
    head, relation, tail = options.head, options.relation, options.tail
    if [head, relation, tail].count(None) != (3 if options.queries else 1):
        raise ValueError("give two of --head, --relation and --tail, or else --queries alone")
    model, show = _load(options)
    choices = {name: getattr(options, name) for name in ("k", "include_known", "among", "symmetric")}
    if options.queries:
        lists = model.predict_many(options.queries, **choices, **reading_of(options))
    else:
        pairs = model.predict(head=head, relation=relation, tail=tail, **choices)
        lists = [[Scored(head or name, relation or name, tail or name, value) for name, value in pairs]]
    if options.queries or options.json:
        show(triple._asdict() for best in lists for triple in best)
    else:
        show({"name": name, "score": value} for name, value in pairs)
    if unanswered := sum(not best for best in lists):
        cause = "every entity is a known answer or the given one"
        cause = "every relation would make a known triple or a self-loop" if head and tail else cause
        advice = "; add --include-known to list the known ones" * (not options.include_known)
        print(f"for {unanswered:,} of the queries, " * bool(options.queries) + cause + advice, file=sys.stderr)


def complete(options: Namespace) -> None:
    """List the likeliest triples that the model's data lacks, best first, each with a confidence."""
    model, show = _load(options)
    choices = {name: getattr(options, name) for name in ("top", "relation", "among", "symmetric")}
    links = model.complete(**choices, progress=True)
    print(links.coverage, file=sys.stderr)
    if options.among and not links:
        print("both the head and the tail must be among the names of --among", file=sys.stderr)
    show(link._asdict() for link in links)


def similar(options: Namespace) -> None:
    """List the entities whose vectors are nearest to an entity's."""
    model, show = _load(options)
    show({"name": name, "score": x} for name, x in model.similar(options.name, k=options.k, among=options.among))


def score(options: Namespace) -> None:
    """Score the triples of a file."""
    model, show = _load(options)
    show(triple._asdict() for triple in model.score(options.triples, side=options.side, **reading_of(options)))


def export(options: Namespace) -> None:
    """Write a model's vectors as NumPy files, with their names."""
    print(*load_model(options.model).export(options.folder, force=options.force), sep="\n")
