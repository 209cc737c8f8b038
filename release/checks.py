"""What a wheel must pass before it reaches dist/."""

import re
import sys
from pathlib import Path

from .tools import PIP_INSTALL, run

_KERNELS_MATCH_THE_REFERENCE = """
import torch, kgscore
queries, entities, target = torch.randn(64, 48), torch.randn(3000, 48), torch.randint(3000, (64,))
for metric in ("dot", "l1", "l2"):
    ours, theirs = (ops.cross_entropy(queries, entities, target, metric=metric) for ops in (kgscore, kgscore.reference))
    torch.testing.assert_close(ours, theirs)
print("has CUDA:", kgscore.runtime.library.CUDA.built)
"""


def unstable_imports(library: Path) -> list[str]:
    """The symbols that would tie the library to one version of torch or of Python."""
    imports = run("nm", "--dynamic", "--undefined-only", "--demangle", library).splitlines()
    return [line.strip() for line in imports if re.search(r"\b(c10|at|torch)::|\b_?Py", line)]


def check_library(library: Path) -> None:
    if symbols := unstable_imports(library):
        sys.exit(f"{library.name} imports symbols outside the stable ABI: {', '.join(symbols)}")


def check_installed(python: Path, wheel: Path, label: str, folder: Path) -> None:
    """Installs the wheel beside `python`, runs its kernels and its command line in `folder`, and removes it."""
    native = {"KGSCORE_BACKEND": "native"}
    run(python, *PIP_INSTALL, wheel)
    if f"has CUDA: {label != 'cpu'}" not in run(python, "-c", _KERNELS_MATCH_THE_REFERENCE, cwd=folder, env=native):
        sys.exit(f"{wheel.name} does not hold the kernels that its name promises")
    triples = [f"e{i}\tplus{step}\te{(i + step) % 100}\n" for i in range(100) for step in range(1, 6)]
    (folder / "triples.tsv").write_text("".join(triples))
    run(python.with_name("kgscore"), "train", "triples.tsv", "--epochs=2", cwd=folder, env=native)
    run(python, "-m", "pip", "uninstall", "--yes", "kgscore")
