"""Print a saved model's filtered test metrics."""

import argparse
import json
from pathlib import Path

from ..workflow import load_model
from .common import add_columns, add_device, print_caveats, print_report


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=Path, help="a file written by `kgscore train --out`")
    description = "a folder with a test file, the one file that was split for training, or a file of test triples"
    parser.add_argument(
        "data", type=Path, nargs="?", help=f"{description} (default: the test split of the training run)"
    )
    parser.add_argument("--include-trained", action="store_true", help="also test on a file's training triples")
    parser.add_argument("--json", action="store_true", help="print the metrics and the counts as one JSON object")
    add_device(parser)
    add_columns(parser)


def run(options: argparse.Namespace) -> None:
    model = load_model(options.model, options.device)
    report = model.evaluate(options.data, columns=options.columns, include_trained=options.include_trained)
    if options.json:
        print_caveats(report)
        counts = report._asdict()
        print(json.dumps(counts.pop("metrics").as_dict() | counts))
    else:
        print_report(report)
