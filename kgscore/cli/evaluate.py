"""Print a saved model's filtered test metrics."""

import argparse
import json
from pathlib import Path
from typing import Any

from ..models import Metrics
from ..workflow import load_model
from .common import (
    add_device,
    add_model,
    add_reading,
    plain,
    print_baseline,
    print_caveats,
    print_report,
    reading_of,
    summary,
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declares the arguments of `kgscore evaluate`."""
    add_model(parser)
    description = "a folder with a test file, the files that were split for training, or files of test triples"
    parser.add_argument(
        "data", type=Path, nargs="*", help=f"{description} (default: the test split of the training run)"
    )
    parser.add_argument("--include-trained", action="store_true", help="also test on a file's training triples")
    parser.add_argument("--by-relation", action="store_true", help="also give each relation's metrics")
    parser.add_argument("--json", action="store_true", help="print the metrics and the counts as one JSON object")
    add_device(parser)
    add_reading(parser)


def _with_sides(metrics: Metrics) -> dict[str, Any]:
    return {**metrics.as_dict(), **{side: of_side.as_dict() for side, of_side in metrics.sides.items()}}


def run(options: argparse.Namespace) -> None:
    """Runs `kgscore evaluate`."""
    model = load_model(options.model, options.device)
    report = model.evaluate(options.data or None, include_trained=options.include_trained, **reading_of(options))
    relations = report.by_relation.items() if options.by_relation else ()
    if options.json:
        print_caveats(report)
        result = _with_sides(report.metrics) | {name: n for name, n in report._asdict().items() if isinstance(n, int)}
        result["baseline"] = report.baseline and report.baseline.as_dict()
        if options.by_relation:
            result["by_relation"] = {
                name: _with_sides(metrics) | {"triples": len(metrics.head.ranks)} for name, metrics in relations
            }
        print(json.dumps(result))
        return
    print_report(report)
    for side, metrics in report.metrics.sides.items():
        print(f"{side + 's':>13} {summary(metrics)}")
    print_baseline(report)
    if options.by_relation:
        print("\ntriples\tMRR\theads\ttails\tHits@1\tHits@10\trelation")
    for name, metrics in relations:
        figures = metrics.mrr, metrics.head.mrr, metrics.tail.mrr, metrics.hits(1), metrics.hits(10)
        print(len(metrics.head.ranks), *(f"{figure:.4f}" for figure in figures), plain(name), sep="\t")
