"""Check and time the CUDA routes on your card, and make the fastest ones its defaults."""

import argparse
import json
from functools import partial

import torch

from .. import tuning
from ..kernels.cuda.card import describe_setup, tuning_file
from ..kernels.cuda.routes import SHAPE_CLASSES
from ..runtime import backends
from ..workflow.writing import write_files

_HEADER = "Variant", "Shape", "Op", "Precision", "PyTorch, ms", "Without, ms", "With, ms", "Gain", "Error"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declares the arguments of `kgscore tune`."""
    parser.add_argument("--device", default="cuda", help="the card, such as cuda:1 (default: cuda)")


def _card_index(name: str) -> int:
    """This runs nothing on the card, since one in exclusive mode would then refuse the trials' processes."""
    if name == "cpu" and backends.CUDA_ON_HOST:
        return -1
    if "cuda" not in backends.available_backends():
        raise ValueError(f"only the CUDA kernels need tuning, and {backends.fallback_reason(torch.device('cuda'))}")
    indices = {"cuda": 0} | {f"cuda:{index}": index for index in range(torch.cuda.device_count())}
    if name not in indices:
        raise ValueError(f"--device must be one of {', '.join(indices)}, got {name!r}")
    return indices[name]


def _print_row(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def run(options: argparse.Namespace) -> None:
    """Runs `kgscore tune`."""
    index, verdicts, failed = _card_index(options.device), {}, []
    chosen: dict[str, list[str]] = {shape_class: [] for shape_class in SHAPE_CLASSES}
    print(f"{describe_setup(index)}\n\nB, N, d: {', '.join(f'{k} {v}' for k, v in tuning.shapes(index).items())}\n")
    _print_row(*_HEADER)
    _print_row(*["---"] * len(_HEADER))
    for name in tuning.TRIALS:
        try:
            outcomes = tuning.in_new_process(partial(tuning.trial, name, index, chosen))
            for shape_class, variant, _, rows in outcomes:
                for op, precision, *times, error in rows:
                    figures = *(f"{time * 1e3:.3f}" for time in times), f"{times[1] / times[2]:.2f}x", f"{error:.2f}x"
                    _print_row(variant, shape_class, op, precision, *figures)
            if not all(row[-1] <= tuning.MOST_ERROR for outcome in outcomes for row in outcome.rows):
                raise RuntimeError(f"its error is over {tuning.MOST_ERROR} times PyTorch's")
        except Exception as error:
            verdicts[name] = "off, because its trial failed: " + str(error).partition("\n")[0]
            failed.append(name)
            continue
        winners = {outcome.shape_class: outcome.variant for outcome in outcomes if outcome.is_faster}
        for shape_class, variant in winners.items():
            chosen[shape_class].append(variant)
        reason = "it is no faster" if outcomes else "it needs sm_80 or later"
        verdicts[name] = f"on for {', '.join(winners)}" if winners else f"off, as {reason}"
    print("", *(f"- **Verdict on {name}:** {verdict}" for name, verdict in verdicts.items()), sep="\n")

    path, content = tuning_file(index), json.dumps({"setup": describe_setup(index), "variants": chosen}, indent=2)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_files({path: lambda file: file.write(content.encode())}, force=True)
    except OSError as error:
        raise OSError(f"the card keeps its defaults ({error}); set XDG_CACHE_HOME to a writable folder") from None
    print(f"\nStored in {path}")
    if failed:
        raise ValueError(f"the trial of {', '.join(failed)} failed; please report this, with the output above")
