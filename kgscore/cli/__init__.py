"""The ``kgscore`` command: arguments and printing only."""

import argparse
import io
import os
import sys
import warnings
from collections.abc import Callable, Sequence

from .. import __version__
from ..workflow.training.memory import is_out_of_memory
from . import info, model_commands, train, tune


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs a command, and returns the exit status. A user's mistake becomes one line on standard error."""
    parser = argparse.ArgumentParser("kgscore", description="Knowledge-graph completion on fused kernels.")
    parser.add_argument("--version", action="version", version=f"kgscore {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def add_command(name: str, run: Callable[..., None], description: str | None = None) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=description or run.__doc__, description=description or run.__doc__)
        command.set_defaults(run=run)
        return command

    train.add_arguments(add_command("train", train.run, train.__doc__))
    model_commands.add_commands(add_command)
    info.add_arguments(add_command("info", info.run, info.__doc__))
    tune.add_arguments(add_command("tune", tune.run, tune.__doc__))
    options = parser.parse_args(arguments)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # for names that the terminal's encoding lacks
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: print("kgscore: warning:", message, file=sys.stderr)
            options.run(options)
        sys.stdout.flush()
    except BrokenPipeError:  # a reader such as `head` has seen enough, and Python must not flush again at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except KeyboardInterrupt:
        print("kgscore: interrupted", file=sys.stderr)
        return 130
    except (ValueError, OSError, FloatingPointError) as error:
        named = isinstance(error, OSError) and error.filename
        print("kgscore: error:", f"{named}: {getattr(error, 'strerror', '')}" if named else error, file=sys.stderr)
        return 1
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        detail = f" ({error})" if isinstance(error, MemoryError) and error.args else ""
        print(f"kgscore: error: out of memory{detail}; train with a smaller --dim or --batch-size", file=sys.stderr)
        return 1
    return 0
