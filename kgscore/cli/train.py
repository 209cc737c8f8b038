"""Train a model on a graph, and print its filtered test metrics."""

import argparse
import time
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor
from tqdm import tqdm

from ..runtime.backends import backend
from ..workflow import Recipe, TrainedModel, Trainer, load_dataset
from ..workflow.checkpoint import load_checkpoint
from ..workflow.dataset import split_files
from ..workflow.destination import Destination, reserve
from ..workflow.encoders import ENCODERS
from ..workflow.recipe import LOSSES, MODELS, MOST_FOR_ALL, PRECISIONS
from .common import add_columns, add_device, print_report

_RECIPE_OPTIONS: dict[str, tuple[str, Any]] = {
    "model": ("the decoder", MODELS),
    "encoder": ("gcn runs two layers over the training graph", ENCODERS),
    "loss": ("cross-entropy or binary cross-entropy", LOSSES),
    "dim": ("reals in each vector", None),
    "epochs": ("the most epochs", None),
    "patience": ("stop after so many epochs without a better validation MRR", None),
    "batch_size": ("queries in each step", None),
    "lr": ("Adagrad's learning rate; with --loss bce, every model's default is 0.1", None),
    "n3": ("the weight of the N3 penalty", None),
    "label_smoothing": ("the share of the label that is spread over all entities", None),
    "p": ("the norm of TransE or RotatE", (1, 2)),
    "precision": ("what the loss's dot products may round their inputs to; the weights stay float32", PRECISIONS),
    "negatives": (f"entities sampled for each step, or all; auto is all up to {MOST_FOR_ALL:,} entities", None),
    "seed": ("for the split of a single file, the weights and the batches", None),
}
# These only say when to stop, so a resumed run may change them.
_STOPPING_OPTIONS = ("epochs", "patience")
# A long epoch is saved this often, or more rarely if saving would take over a tenth of the time.
SECONDS_BETWEEN_SAVES = 180


def _negatives(text: str) -> int | str:
    if text not in ("all", "auto") and not text.isdecimal():
        raise argparse.ArgumentTypeError(f"expected a number of entities, or all, got {text!r}")
    return int(text) if text.isdecimal() else text


_TYPES = {"negatives": _negatives}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data", type=Path, help="a folder of train, valid and test files, or one file to split")
    parser.add_argument("--out", type=Path, help="where to save the model, after every epoch and every few minutes")
    existing = parser.add_mutually_exclusive_group()
    existing.add_argument("--resume", action="store_true", help="continue the run saved in --out")
    existing.add_argument("--force", action="store_true", help="overwrite --out")
    add_device(parser)
    add_columns(parser)
    for name, (description, choices) in _RECIPE_OPTIONS.items():
        defaults = {model: getattr(Recipe.of(model), name) for model in MODELS}
        usual = defaults["complex"]
        others = [f"{value} for {model}" for model, value in defaults.items() if value != usual and name != "model"]
        text = f"{description} (default: {'; '.join([str(usual), *others])})"
        parser.add_argument(
            f"--{name.replace('_', '-')}", type=_TYPES.get(name, type(usual)), choices=choices, help=text
        )


def _fresh_trainer(options: argparse.Namespace, given: dict[str, Any]) -> Trainer:
    recipe = Recipe.of(**given)
    return Trainer(load_dataset(options.data, seed=recipe.seed, columns=options.columns), recipe, options.device)


def _resumed_trainer(options: argparse.Namespace, given: dict[str, Any]) -> Trainer:
    if not options.out:
        raise ValueError("--resume needs --out, the model to continue")
    saved = load_checkpoint(options.out)
    for name, value in asdict(saved.recipe).items():
        if name not in _STOPPING_OPTIONS and given.get(name, value) != value:
            raise ValueError(f"{options.out} was trained with --{name.replace('_', '-')} {value}, not {given[name]}")
    if not load_dataset(options.data, seed=saved.recipe.seed, columns=options.columns).same_as(saved.dataset):
        raise ValueError(f"{options.out} was trained on other triples than those in {options.data}")
    trainer = Trainer(saved.dataset, replace(saved.recipe, **given), options.device, saved.training["weights"])
    trainer.restore(saved.training, saved.weights)
    return trainer


def _saving_now_and_then(
    trainer: Trainer, destination: Destination | None, batches: tuple[Tensor, ...]
) -> Iterator[Tensor]:
    due, done = time.monotonic() + SECONDS_BETWEEN_SAVES, trainer.steps
    label = f"epoch {trainer.epoch + 1}"
    for batch in tqdm(batches, label, total=done + len(batches), initial=done, leave=False, disable=None):
        if destination and trainer.steps > done and (start := time.monotonic()) >= due:
            trainer.check_finite()  # a run that has diverged must not replace its last good file
            destination.save(trainer)
            due = time.monotonic() + max(SECONDS_BETWEEN_SAVES, 10 * (time.monotonic() - start))
        yield batch


def run(options: argparse.Namespace) -> None:
    with reserve(options.out) if options.out else nullcontext() as destination:
        _train(options, destination)


def _train(options: argparse.Namespace, destination: Destination | None) -> None:
    given = {name: getattr(options, name) for name in _RECIPE_OPTIONS if getattr(options, name) is not None}
    if destination and destination.path.exists():
        inputs = split_files(options.data) if options.data.is_dir() else [options.data]
        if any(map(destination.path.samefile, inputs)):
            raise ValueError(f"--out {options.out} would overwrite the triples")
        if not (options.resume or options.force):
            raise ValueError(f"{options.out} exists; add --resume to continue it, or --force to overwrite it")
    trainer = (_resumed_trainer if options.resume else _fresh_trainer)(options, given)
    dataset = trainer.dataset
    print(
        f"{len(dataset.entities):,} entities, {len(dataset.relations):,} relations; "
        f"{' / '.join(f'{len(split):,}' for split in dataset.splits)} train / valid / test triples; "
        f"{trainer.recipe.model} on {backend(options.device)}",
        flush=True,
    )
    if trainer.negatives and "negatives" not in given and not options.resume:
        print(
            f"with over {MOST_FOR_ALL:,} entities, each step samples {trainer.recipe.negatives:,} negatives; "
            "--negatives sets their number, or all"
        )
    if len(trainer.validation) < len(dataset.valid):
        print(f"validating on a fixed sample of {len(trainer.validation):,} triples", flush=True)
    while not trainer.finished:
        start = time.perf_counter()
        loss = trainer.run_epoch(partial(_saving_now_and_then, trainer, destination))
        trainer.validate()
        mrr = trainer.history[-1]["mrr"]
        if destination:
            destination.save(trainer)
        seconds = time.perf_counter() - start
        print(f"epoch {trainer.epoch}: loss {loss:.4f}, validation MRR {mrr:.4f} ({seconds:.1f} s)", flush=True)
    saved = f", saved in {options.out}" if options.out else "; give --out to save a model"
    print(f"best epoch {trainer.best_epoch}, with validation MRR {trainer.best_mrr:.4f}{saved}")
    trainer.model.load_state_dict(trainer.best_weights)
    print_report(TrainedModel(trainer.model, dataset).evaluate())
