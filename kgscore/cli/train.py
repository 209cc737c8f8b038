"""Train a model on a graph, and print its filtered test metrics."""

import argparse
import os
import re
import shlex
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor
from tqdm import tqdm

from ..runtime.backends import backend
from ..workflow import Recipe, TrainedModel, Trainer, new_trainer, resumed_trainer, run_trials, trainer_from
from ..workflow.data.folders import input_files
from ..workflow.training.recipe import CHOICES, WORDS
from ..workflow.training.rules import AVERAGE, EFFORTS
from ..workflow.training.trials import TRIED_VALUES
from ..workflow.writing import reserve
from . import common

_DEFAULTS = vars(Recipe())
# The options that are chosen for the graph, each with what the help gives as its default.
_CHOSEN = {
    **dict.fromkeys(("dim", "epochs", "batch_size", "negatives", "anchor_weight"), "by the graph's sizes"),
    **dict.fromkeys(TRIED_VALUES, "by trials on validation triples"),
    "average": AVERAGE,
    "n3_power": "by the model, the loss and the graph's sizes",
    "precision": "auto",
}
# A long epoch is saved this often, or more rarely if saving would take over a tenth of the time.
SECONDS_BETWEEN_SAVES = 180


def _number_or_word(name: str, text: str) -> float | str:
    words = WORDS[name]
    try:
        return text if text in words else int(text) if name == "negatives" else float(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected a number, or {' or '.join(words)}, got {text!r}") from None


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declares the arguments. The help for a field of `Recipe` is its line in that class's docstring."""
    parser.add_argument("data", type=Path, nargs="+", help="a folder of train, valid and test files, or files to split")
    parser.add_argument("--out", type=Path, help="where to save the model, after every epoch and every few minutes")
    existing = parser.add_mutually_exclusive_group()
    existing.add_argument("--resume", action="store_true", help="continue the run saved in --out")
    existing.add_argument("--force", action="store_true", help="overwrite --out")
    description = "start from a trained model's vectors and options, on data that may have new triples and names"
    parser.add_argument("--from", dest="start", type=Path, metavar="MODEL", help=description)
    common.add_device(parser)
    common.add_reading(parser)
    description = "a column that weights each triple's loss, as a name in the header or as a number from 1"
    parser.add_argument("--weights", type=lambda x: int(x) if x.isdecimal() else x, metavar="COLUMN", help=description)
    description = "how much work the options that you leave out may cost (default: normal)"
    parser.add_argument("--effort", choices=EFFORTS, help=description)
    descriptions = dict(re.findall(r"(?m)^ +(\w+): (.*)\.$", Recipe.__doc__ or ""))
    for name, default in _DEFAULTS.items():
        parse: Any = partial(_number_or_word, name) if name in WORDS else type(default)
        description = f"{descriptions.get(name)} (default: {_CHOSEN.get(name, default)})"
        parser.add_argument(_flag(name), type=parse, choices=CHOICES.get(name), help=description)


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def run(options: argparse.Namespace) -> None:
    if options.resume and options.start:
        raise ValueError("--resume continues --out, and --from begins a new run; give only one of them")
    if options.effort and options.start:
        raise ValueError("--from takes its options from the model, so --effort has none to choose; give --epochs")
    if options.resume and not options.out:
        raise ValueError("--resume needs --out, the model to continue")
    with reserve(options.out) if options.out else nullcontext() as destination:
        # The optimiser's state and the best epoch's copy end with the trainer, which leaves room for testing.
        trained = _train(_start(options), options, destination.save if destination else lambda _: None)
        if len(trained.dataset.without_inherited(trained.dataset.test)):
            common.print_caveats(report := trained.evaluate())
            common.print_metrics("baseline", report.baseline)
            common.print_metrics("filtered test", report.metrics)


def _start(options: argparse.Namespace) -> Trainer:
    """Makes the trainer, with any trials still to run, and says what it will train on."""
    if options.out and options.out.exists():
        if any(map(options.out.samefile, input_files(options.data))):
            raise ValueError(f"--out {options.out} would overwrite the triples")
        if not (options.resume or options.force):
            advice = "give --resume in place of --from" if options.start else "add --resume"
            raise ValueError(f"{options.out} exists; {advice} to continue it, or --force to overwrite it")
    given = {name: value for name, value in vars(options).items() if name in _DEFAULTS and value is not None}
    start = options.data, options.device, common.reading_of(options)
    if options.resume:
        trainer = resumed_trainer(options.out, *start, effort=options.effort, defer_trials=True, **given)
    elif options.start:
        trainer = trainer_from(options.start, *start, **given)
    else:
        trainer = new_trainer(*start, effort=options.effort or "normal", defer_trials=True, **given)
    dataset = trainer.dataset
    print(f"{common.sizes_of(dataset)}; {trainer.recipe.model} on {backend(trainer.device)}")
    if dataset.first:
        print("first triple: head {!r}, relation {!r}, tail {!r}".format(*dataset.first))
    for note in dataset.notes:
        print(note)
    if len(trainer.validation) < len(dataset.without_inherited(dataset.valid)):
        print(f"validating on a fixed sample of {len(trainer.validation):,} triples")
    if not options.out:
        print("this run will not be saved; give --out to save a model")
    sys.stdout.flush()
    return trainer


def _train(trainer: Trainer, options: argparse.Namespace, save: Callable[..., None]) -> TrainedModel:
    """Runs the trials and the epochs, with a save and a line for each. Returns the best epoch's model."""
    if trainer.search.get("open") or trainer.finished:
        save(trainer)  # --resume must work from the first trial on, and it may just have validated the last epoch
    began = time.perf_counter()
    for trial in run_trials(trainer, partial(tqdm, desc="trial", leave=False, disable=None)):
        save(trainer)
        values = " ".join(f"{_flag(name)} {value}" for name, value in trial.options.items())
        result = f"validation MRR {trial.mrr:.4f} after {trial.epochs} epochs{', the best so far' * trial.leads}"
        print(f"trial of {values}: {result} ({time.perf_counter() - began:.1f} s)", flush=True)
        began = time.perf_counter()
    if trainer.search and not (trainer.epoch or trainer.steps):
        print(f"the options are those of: {common.plain(_command(options, trainer.recipe))}", flush=True)
    while not trainer.finished:
        began = time.perf_counter()
        trainer.run_epoch(partial(_saving_now_and_then, trainer, save))
        try:
            trainer.validate()
        finally:  # the epoch is kept even if validation fails or is interrupted, and --resume then validates it
            save(trainer)
        print(f"{common.describe_epoch(trainer.history[-1])} ({time.perf_counter() - began:.1f} s)", flush=True)
    saved = f", saved in {options.out}" if options.out else ""
    print(common.describe_best(trainer.best_epoch, trainer.best_mrr) + saved, flush=True)
    trainer.model.load_state_dict(trainer.best_weights)
    return TrainedModel(trainer.model, trainer.dataset)


def _saving_now_and_then(trainer: Trainer, save: Callable[..., None], batches: tuple[Tensor, ...]) -> Iterator[Tensor]:
    """Yields an epoch's batches under a progress bar, and saves the run between two steps every few minutes."""
    due, done = time.monotonic() + SECONDS_BETWEEN_SAVES, trainer.steps
    label = f"epoch {trainer.epoch + 1}"
    for batch in tqdm(batches, label, total=done + len(batches), initial=done, leave=False, disable=None):
        if trainer.steps > done and (start := time.monotonic()) >= due:
            save(trainer)
            due = time.monotonic() + max(SECONDS_BETWEEN_SAVES, 10 * (time.monotonic() - start))
        yield batch


def _command(options: argparse.Namespace, recipe: Recipe) -> str:
    """The command that trains the same model without trials."""
    paths = (os.path.join(".", path) if str(path)[0] == "-" else str(path) for path in options.data)
    words = ["kgscore", "train", *paths]
    if options.columns:
        words.append(f"--columns={','.join(map(str, options.columns))}")
    words += [f"--weights={options.weights}"] * (options.weights is not None)
    if options.separator:
        typed = re.sub(r"[\x00-\x1f]", lambda match: f"\\x{ord(match[0]):02x}", options.separator)
        words.append(f"--separator={typed}")
    words += {None: [], True: ["--header"], False: ["--no-header"]}[options.header]
    words += ["--skip-incomplete"] * options.skip_incomplete
    words += ["--device", str(options.device)] * (options.device.type != "cpu")
    for name, value in vars(recipe).items():
        if name in _CHOSEN or value != _DEFAULTS[name] or (name, recipe.model) == ("p", "rotate"):
            words += [_flag(name), str(value)]
    return shlex.join(words)
