"""Runs `kgscore train`, `predict` and `complete` on a generated graph, and gives their times and peak memory.

python -m bench.large_graph ENTITIES TRIPLES [OPTIONS OF TRAIN]
"""

import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from .harness.data import large_graph, write_graph


def write(entities: int, triples: int, folder: str) -> None:
    write_graph(large_graph(entities, triples), folder)
    Path(folder, "queries.txt").write_text("".join(f"e{i * entities // 1000}\tr0\t?\n" for i in range(1000)))


def timed(label: str, *arguments: object, quiet: bool = False) -> None:
    start, output = time.perf_counter(), subprocess.DEVNULL if quiet else None
    process = subprocess.Popen([sys.executable, "-m", "kgscore", *map(str, arguments)], stdout=output)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{label} failed")
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(f"{label}: {time.perf_counter() - start:.1f} s and {peak / 1e9:.2f} GB", flush=True)


def main(entities: str, triples: str, *options: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        with ProcessPoolExecutor(1) as pool:  # a child's peak memory starts from its parent's, so this one stays small
            pool.submit(write, int(entities), int(triples), folder).result()
        model = Path(folder, "model.pt")
        timed("train", "train", folder, "--out", model, *options)
        print(f"the model file has {model.stat().st_size / 1e9:.2f} GB")
        timed("one query", "predict", model, "--head", "e0", "--relation", "r0", quiet=True)
        timed("1,000 queries", "predict", model, "--queries", Path(folder, "queries.txt"), quiet=True)
        timed("complete", "complete", model, "--top", 1000, quiet=True)


if __name__ == "__main__":
    main(*sys.argv[1:]) if len(sys.argv) > 2 else sys.exit(__doc__)
