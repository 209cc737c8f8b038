"""Times `load_triples` on a generated file, with a tenth as many entities as triples: python -m bench.load_triples N"""

import sys
import tempfile
import time
from pathlib import Path

import torch

import kgscore

from .harness.memory import peak_bytes


def main(count: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "triples.tsv")
        with path.open("w") as file:
            for rows in torch.randint(count // 10, (count, 3)).split(100_000):
                file.writelines(f"/m/{h:07x}\t/relation/{r % 1000}\t/m/{t:07x}\n" for h, r, t in rows.tolist())
        loaded, start = [], time.perf_counter()
        peak = peak_bytes(lambda: loaded.append(kgscore.load_triples(path)))
        seconds = time.perf_counter() - start
    assert len(loaded[0]) == count
    print(f"{count:,} triples in {seconds:.1f} s and {(peak or 0) / 1e6:.0f} MB")


if __name__ == "__main__":
    main(int(sys.argv[1]))
