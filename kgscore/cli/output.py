"""Prints answers, as tab-separated cells or as JSON, with the labels of their names."""

import argparse
import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from ..workflow import TrainedModel
from .common import Once, plain


def add_output(parser: argparse.ArgumentParser, keys: str = "head, relation, tail and score") -> None:
    """Adds --json, whose objects have these keys, and --labels."""
    parser.add_argument("--json", action="store_true", help=f"print one object a line: {keys}")
    description = "a table of names and their labels, which are printed beside the names"
    parser.add_argument("--labels", action=Once, type=Path, metavar="FILE", help=description)


class Output:
    """Follows the options of `add_output`. It reads the labels at once, so that a bad file fails before any work."""

    def __init__(self, options: argparse.Namespace, model: TrainedModel) -> None:
        self.as_json, self.labels = options.json, model.read_labels(options.labels) if options.labels else {}

    def print(self, answers: Iterable[Mapping[str, Any]]) -> None:
        """Prints each answer on a line. Its values are names, numbers or None."""
        for answer in answers:
            print(json.dumps(self._labelled(answer)) if self.as_json else "\t".join(map(self._cell, answer.values())))

    def print_ranking(self, pairs: Iterable[tuple[str, float]]) -> None:
        """Prints names and their scores."""
        self.print({"name": name, "score": score} for name, score in pairs)

    def _labelled(self, answer: Mapping[str, Any]) -> dict[str, Any]:
        names = {key: name for key, name in answer.items() if isinstance(name, str) and self.labels}
        return {**answer, **{f"{key}_label": self.labels.get(name) for key, name in names.items()}}

    def _cell(self, value: str | float | None) -> str:
        if isinstance(value, str):
            return plain(f"{value} ({self.labels[value]})" if value in self.labels else value)
        return "-" if value is None else f"{value:.4f}"
