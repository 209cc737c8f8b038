"""Options and output that several commands share."""

import argparse
import sys

import torch

from ..workflow.trained_model import Report


def _device(text: str) -> torch.device:
    try:
        return torch.ones(1, device=text).cpu().new_empty(0, device=text).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise argparse.ArgumentTypeError(f"cannot use {text!r}: {str(error).splitlines()[0]}") from None


def _columns(text: str) -> list[str | int]:
    parts = [part.strip() for part in text.split(",")]
    return list(map(int, parts)) if all(part.isdecimal() for part in parts) else list(parts)


def add_device(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", type=_device, default="cpu", help="such as cpu or cuda (default: cpu)")


def add_columns(parser: argparse.ArgumentParser) -> None:
    description = "the head, relation and tail columns, as names in the header or as numbers from 1"
    parser.add_argument("--columns", type=_columns, metavar="H,R,T", help=description)


def print_caveats(report: Report) -> None:
    if report.left_out:
        print(f"{report.left_out:,} training triples were left out; --include-trained tests them too", file=sys.stderr)
    caveats = {
        "have an entity unseen in training, and are kept": report.unseen,
        "have a name that the model has no row for, and count with the worst rank": report.unknown,
        "are training triples too": report.trained_on,
        "are validation triples too, which chose the best epoch": report.validated_on,
    }
    for caveat, count in caveats.items():
        if count:
            print(f"{count:,} of the {report.triples:,} test triples {caveat}", file=sys.stderr)


def print_report(report: Report) -> None:
    print_caveats(report)
    metrics = report.metrics
    hits = "  ".join(f"Hits@{k} {metrics.hits(k):.4f}" for k in (1, 3, 10))
    print(f"filtered test MRR {metrics.mrr:.4f}  {hits}  mean rank {metrics.mean_rank:.1f}")
