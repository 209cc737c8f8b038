"""Print the build and the backend in use."""

import argparse
import platform

import torch

from .. import __version__
from ..runtime import backends, library
from ..runtime.workspace import workspace_limit


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It has none."""


def run(options: argparse.Namespace) -> None:
    facts = {
        "kgscore": __version__,
        "torch": torch.__version__,
        "python": f"{platform.python_version()} on {platform.system()} {platform.machine()}",
        "library": library.library_path or f"none: {backends.fallback_reason('cpu')}",
        "cpu backend": f"{backends.backend('cpu')} (available: {', '.join(backends.available_backends())})",
        "cuda kernels": "built" if library.CUDA.built else "not built",
        "gpu": torch.cuda.get_device_name() if torch.cuda.is_available() else "none that torch can use",
        "threads": torch.get_num_threads(),
        "workspace": f"{workspace_limit() / 1e6:g} MB",
    }
    for name, value in facts.items():
        print(f"{name:<14}{value}")
