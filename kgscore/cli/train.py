"""Train a model on a graph, and print its filtered test metrics."""

import argparse
import sys
import time
from collections.abc import Iterator
from contextlib import nullcontext
from functools import partial
from pathlib import Path

from torch import Tensor
from tqdm import tqdm

from ..runtime.backends import backend
from ..workflow import Recipe, TrainedModel, Trainer, new_trainer, resumed_trainer, trainer_from
from ..workflow.data.folders import input_files
from ..workflow.training.destination import Destination, reserve
from ..workflow.training.recipe import CHOICES, MODELS, MOST_FOR_ALL
from .common import add_device, add_reading, describe_best, describe_epoch, print_report, reading_of, sizes_of

_RECIPE_OPTIONS = {
    "model": "the decoder",
    "encoder": "a graph convolution over the training triples; compgcn also sees their relations",
    "loss": "cross-entropy or binary cross-entropy",
    "dim": "reals in each vector",
    "epochs": "the most epochs",
    "patience": "stop after this many epochs without a better validation MRR",
    "batch_size": "queries in each step",
    "lr": "Adagrad's learning rate; with --loss bce, every model's default is 0.1",
    "n3": "the weight of the N3 penalty",
    "label_smoothing": "the share of the label that is spread over all entities",
    "p": "the norm of TransE or RotatE",
    "precision": "what the loss's dot products may round their inputs to; the weights stay float32",
    "negatives": f"entities sampled for each step, or all; auto is all up to {MOST_FOR_ALL:,} entities",
    "holdout": "the share held out for validation, and again for test; auto is a tenth, at most 20,000",
    "seed": "for the split of a single file, the weights and the batches",
}
# A long epoch is saved this often, or more rarely if saving would take over a tenth of the time.
SECONDS_BETWEEN_SAVES = 180


def _negatives(text: str) -> int | str:
    if text not in ("all", "auto") and not text.isdecimal():
        raise argparse.ArgumentTypeError(f"expected a number of entities, or all, got {text!r}")
    return int(text) if text.isdecimal() else text


def _share(text: str) -> float | str:
    try:
        return text if text == "auto" else float(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected a share such as 0.05, got {text!r}") from None


_TYPES = {"negatives": _negatives, "holdout": _share}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declares the arguments of `kgscore train`."""
    parser.add_argument("data", type=Path, nargs="+", help="a folder of train, valid and test files, or files to split")
    parser.add_argument("--out", type=Path, help="where to save the model, after every epoch and every few minutes")
    existing = parser.add_mutually_exclusive_group()
    existing.add_argument("--resume", action="store_true", help="continue the run saved in --out")
    existing.add_argument("--force", action="store_true", help="overwrite --out")
    description = "start from a trained model's vectors and options, on data that may have new triples and names"
    parser.add_argument("--from", dest="start", type=Path, metavar="MODEL", help=description)
    add_device(parser)
    add_reading(parser)
    for name, description in _RECIPE_OPTIONS.items():
        defaults = {model: getattr(Recipe.of(model), name) for model in MODELS}
        usual = defaults["complex"]
        others = [f"{value} for {model}" for model, value in defaults.items() if value != usual and name != "model"]
        text = f"{description} (default: {'; '.join([str(usual), *others])})"
        parser.add_argument(
            f"--{name.replace('_', '-')}", type=_TYPES.get(name, type(usual)), choices=CHOICES.get(name), help=text
        )


def _saving_now_and_then(
    trainer: Trainer, destination: Destination | None, batches: tuple[Tensor, ...]
) -> Iterator[Tensor]:
    """Yields an epoch's batches under a progress bar, and saves the run between two steps every few minutes."""
    due, done = time.monotonic() + SECONDS_BETWEEN_SAVES, trainer.steps
    label = f"epoch {trainer.epoch + 1}"
    for batch in tqdm(batches, label, total=done + len(batches), initial=done, leave=False, disable=None):
        if destination and trainer.steps > done and (start := time.monotonic()) >= due:
            destination.save(trainer)
            due = time.monotonic() + max(SECONDS_BETWEEN_SAVES, 10 * (time.monotonic() - start))
        yield batch


def run(options: argparse.Namespace) -> None:
    """Runs `kgscore train`."""
    if options.resume and options.start:
        raise ValueError("--resume continues --out, and --from begins a new run; give only one of them")
    if options.resume and not options.out:
        raise ValueError("--resume needs --out, the model to continue")
    with reserve(options.out) if options.out else nullcontext() as destination:
        _train(options, destination)


def _train(options: argparse.Namespace, destination: Destination | None) -> None:
    given = {name: getattr(options, name) for name in _RECIPE_OPTIONS if getattr(options, name) is not None}
    if destination and destination.path.exists():
        if any(map(destination.path.samefile, input_files(options.data))):
            raise ValueError(f"--out {options.out} would overwrite the triples")
        if not (options.resume or options.force):
            advice = "give --resume in place of --from" if options.start else "add --resume"
            raise ValueError(f"{options.out} exists; {advice} to continue it, or --force to overwrite it")
    start = options.data, options.device, reading_of(options)
    if options.resume:
        trainer = resumed_trainer(options.out, *start, **given)
    else:
        trainer = trainer_from(options.start, *start, **given) if options.start else new_trainer(*start, **given)
    _print_start(trainer, "negatives" in given or options.resume)
    if not destination:
        print("this run will not be saved; give --out to save a model", flush=True)
    while not trainer.finished:
        began = time.perf_counter()
        trainer.run_epoch(partial(_saving_now_and_then, trainer, destination))
        try:
            trainer.validate()
        finally:  # the epoch is kept even if validation fails or is interrupted, and --resume then validates it
            if destination:
                destination.save(trainer)
        print(f"{describe_epoch(trainer.history[-1])} ({time.perf_counter() - began:.1f} s)", flush=True)
    saved = f", saved in {options.out}" if options.out else ""
    print(describe_best(trainer.best_epoch, trainer.best_mrr) + saved, flush=True)
    if len(trainer.dataset.without_inherited(trainer.dataset.test)):
        trainer.model.load_state_dict(trainer.best_weights)
        trained = TrainedModel(trainer.model, trainer.dataset)
        del trainer  # frees the optimiser's state and the best epoch's copy, which leaves room for testing
        print_report(trained.evaluate())


def _print_start(trainer: Trainer, knows_negatives: bool) -> None:
    dataset = trainer.dataset
    print(f"{sizes_of(dataset)}; {trainer.recipe.model} on {backend(trainer.device)}")
    if dataset.first:
        print("first triple: head {!r}, relation {!r}, tail {!r}".format(*dataset.first))
    for note in dataset.notes:
        print(note)
    if trainer.negatives and not knows_negatives:
        print(f"each step samples {trainer.recipe.negatives:,} negatives; --negatives all scores every entity instead")
    if len(trainer.validation) < len(dataset.without_inherited(dataset.valid)):
        print(f"validating on a fixed sample of {len(trainer.validation):,} triples")
    sys.stdout.flush()
