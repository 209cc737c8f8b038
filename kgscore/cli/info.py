"""Print the build and the backend in use, or a model's recipe and learning curve."""

import argparse
import platform
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path

import torch

from .. import __version__
from ..kernels.cuda import routes
from ..kernels.cuda.card import card, tuning_file
from ..runtime import backends, library
from ..runtime.workspace import workspace_limit
from ..workflow.trained.trained_model import plot_history
from ..workflow.training.checkpoint import load_checkpoint
from .common import add_model, describe_best, describe_epoch, sizes_of


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declares the arguments of `kgscore info`."""
    add_model(parser, nargs="?")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="draw the model's curve, as .png, .svg or .pdf")
    parser.add_argument("--force", action="store_true", help="overwrite the file of --plot")


def run(options: argparse.Namespace) -> None:
    """Runs `kgscore info`."""
    if options.plot and not options.model:
        raise ValueError("--plot needs a model")
    if options.plot and options.plot.exists() and options.plot.samefile(options.model):
        raise ValueError(f"--plot {options.plot} would overwrite the model")
    if options.model:
        _print_model(options.model, options.plot, options.force)
    else:
        _print_build()


def _print_model(path: Path, plot: Path | None, force: bool) -> None:
    recipe, dataset, _, training = load_checkpoint(path, weights=False, training=False)
    print(sizes_of(dataset))
    print(*(f"--{name.replace('_', '-')} {value}" for name, value in asdict(recipe).items()))
    if unrecorded := training["epoch"] - len(training["history"]):
        print(f"version 0.1.0 kept no record of the first {unrecorded} epochs")
    for epoch in training["history"]:
        print(describe_epoch(epoch))
    if training["steps"]:
        print(f"epoch {training['epoch'] + 1}: saved after {training['steps']:,} steps")
    if training["best_epoch"]:
        print(describe_best(training["best_epoch"], training["best_mrr"]))
    if plot:
        plot_history(training["history"], plot, force)


def _card_facts(index: int) -> Iterator[tuple[str, object]]:
    device, name = torch.device("cpu" if index < 0 else f"cuda:{index}"), card(index).name
    if backends.backend(device) == "reference":
        reason = backends.fallback_reason(device) or "KGSCORE_BACKEND asks for it"
        yield f"gpu {index}", f"{name}; the PyTorch fallback: {reason}"
        return
    workspace = f"{workspace_limit(device) / 1e6:.0f} MB of workspace"
    yield f"gpu {index}", f"{name}; cuda, which passed its self-check, with {workspace}"
    tuned = tuning_file(index) if routes.stored_variants(index) else "none for this setup; run `kgscore tune`"
    yield "  tuning", f"{tuned}; overridden by KGSCORE_TENSOR_CORES={routes.SWITCH}" if routes.SWITCH else tuned
    for shape_class, variants in routes.variants_in_use(index).items():
        yield f"  {shape_class}", ", ".join(variants.values()) or "the plain path"


def _print_build() -> None:
    facts = {
        "kgscore": __version__,
        "torch": torch.__version__,
        "python": f"{platform.python_version()} on {platform.system()} {platform.machine()}",
        "library": library.library_path or f"none: {backends.fallback_reason(torch.device('cpu'))}",
        "cpu backend": f"{backends.backend('cpu')} (available: {', '.join(backends.available_backends())})",
        "cuda kernels": "built" if library.CUDA.built else f"none: {library.why_no_cuda()}",
        "threads": torch.get_num_threads(),
        "workspace": f"{workspace_limit() / 1e6:g} MB",
    }
    cards = [-1] if backends.CUDA_ON_HOST else range(torch.cuda.device_count())
    of_cards = [fact for index in cards for fact in _card_facts(index)] or [("gpu", "none that torch can use")]
    for name, value in (*facts.items(), *of_cards):
        print(f"{name:<14}{value}")
