"""Arguments and output that several commands share."""

import argparse
import re
import sys
from pathlib import Path
from typing import Any, Literal, cast

import torch

from ..models import Metrics
from ..workflow import Dataset
from ..workflow.data.layout import Reading
from ..workflow.trained.report import Report

# The counts of a `Report`, and what each says of the test triples.
_CAVEATS = {
    "unseen": "have an entity unseen in training, and are kept",
    "unknown": "have a name that the model has no row for, and count with the worst rank",
    "trained_on": "are training triples too",
    "validated_on": "are validation triples too, which chose the best epoch",
}


def _device(text: str) -> torch.device:
    try:
        return torch.ones(1, device=text).cpu().new_empty(0, device=text).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise argparse.ArgumentTypeError(f"cannot use {text!r}: {str(error).splitlines()[0]}") from None


def _columns(text: str) -> list[str | int]:
    parts = [part.strip() for part in text.split(",")]
    return list(map(int, parts)) if all(part.isdecimal() for part in parts) else list(parts)


def _separator(text: str) -> str:
    """A tab or a control character is hard to type, so it may be written as errors print it: \\t or \\x1f."""
    text = {"\\t": "\t", "tab": "\t", "space": " "}.get(text, text)
    return re.sub(r"\\x([0-9a-fA-F]{2})", lambda match: chr(int(match[1], 16)), text)


def add_device(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", type=_device, default="cpu", help="such as cpu or cuda (default: cpu)")


def add_model(parser: argparse.ArgumentParser, nargs: Literal["?"] | None = None) -> None:
    parser.add_argument("model", type=Path, help="a file written by `kgscore train --out`", nargs=nargs)


def add_reading(parser: argparse.ArgumentParser) -> None:
    """Adds the options of `load_triples`, whose values `reading_of` collects."""
    description = "the head, relation and tail columns, as names in the header or as numbers from 1"
    parser.add_argument("--columns", type=_columns, metavar="H,R,T", help=description)
    description = "whether the first row is a header (default: only if it has known words)"
    parser.add_argument("--header", action=argparse.BooleanOptionalAction, help=description)
    description = "what is between cells, such as '|' or '\\t' (default: a tab, comma, semicolon or space)"
    parser.add_argument("--separator", type=_separator, metavar="TEXT", help=description)
    parser.add_argument("--skip-incomplete", action="store_true", help="drop and count rows that lack a usable name")


def reading_of(options: argparse.Namespace) -> Reading:
    return cast(Reading, {name: value for name, value in vars(options).items() if name in Reading.__annotations__})


def plain(name: str) -> str:
    """Spells out control characters, so that a name cannot steer the terminal, or add a row or column."""
    return re.sub("[\0-\x1f\x7f-\x9f\u2028\u2029]", lambda match: repr(match[0])[1:-1], name)


def sizes_of(dataset: Dataset) -> str:
    splits = f"{' / '.join(f'{len(split):,}' for split in dataset.splits)} train / valid / test triples"
    splits += ", with weights" * (dataset.weights is not None)
    return f"{len(dataset.entities):,} entities, {len(dataset.relations):,} relations; {splits}"


def describe_epoch(epoch: dict[str, Any]) -> str:
    """Describes one entry of a run's history."""
    validation = "" if epoch["mrr"] is None else f", validation MRR {epoch['mrr']:.4f}"
    return f"epoch {epoch['epoch']}: loss {epoch['loss']:.4f}{validation}"


def describe_best(epoch: int, mrr: float) -> str:
    """Describes the epoch that was kept. An MRR of 0 stands for a run with no validation triples."""
    return f"best epoch {epoch}, with validation MRR {mrr:.4f}" if mrr else f"last epoch {epoch}, with no validation"


def print_caveats(report: Report) -> None:
    """Prints a report's notes and counts on standard error."""
    for note in report.notes:
        print(note, file=sys.stderr)
    if report.left_out:
        print(f"{report.left_out:,} training triples were left out; --include-trained tests them too", file=sys.stderr)
    for name, caveat in _CAVEATS.items():
        if count := getattr(report, name):
            print(f"{count:,} of the {report.triples:,} test triples {caveat}", file=sys.stderr)


def print_metrics(label: str, metrics: Metrics | None) -> None:
    if metrics:
        hits = "  ".join(f"Hits@{k} {metrics.hits(k):.4f}" for k in (1, 3, 10))
        meaning = "  (each relation's commonest answers)" * (label == "baseline")
        print(f"{label:>13} MRR {metrics.mrr:.4f}  {hits}  mean rank {metrics.mean_rank:.1f}{meaning}")
