"""Completes a model's graph with its test triples hidden, and counts how many of them the list finds.

python -m bench.completion MODEL [SYMMETRIC RELATION]...
"""

import sys
import time
from dataclasses import replace

import torch

import kgscore
from kgscore.workflow import TrainedModel

BINS = 10


def main(path: str, *symmetric: str) -> None:
    saved = kgscore.load_model(path)
    data = saved.dataset
    test = {(data.entities[h], data.relations[r], data.entities[t]) for h, r, t in data.test.tolist()}
    test |= {(t, r, h) for h, r, t in test if r in symmetric}
    blind = TrainedModel(saved.model, replace(data, test=data.test[:0]))

    wall, cpu = time.perf_counter(), time.process_time()
    blind.complete(top=1000, symmetric=symmetric)
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    print(f"the top 1,000 took {wall:.1f} s, and {cpu:.1f} s of CPU time on {torch.get_num_threads()} threads")

    links = blind.complete(top=sys.maxsize, symmetric=symmetric)
    print(links.coverage)
    hits = torch.tensor([link[:3] in test for link in links]).double()
    by_score = hits[torch.tensor([link.score for link in links]).argsort(descending=True, stable=True)]
    print(f"{int(hits.sum()):,} of the {len(data.test):,} test triples are candidates\n")
    print("top\tby confidence\tby score")
    for top in (100, 1000, 10_000):
        print(f"{top:,}\t{int(hits[:top].sum()):,}\t{int(by_score[:top].sum()):,}")
    if not links or links[0].confidence is None:
        return
    print(f"\nthe test split is {len(data.test) / len(data.valid):.2f} times the size of the validation split")
    print("confidence\tcandidates\tmean confidence\tshare that are test triples")
    confidences = torch.tensor([link.confidence for link in links])
    bins = (confidences * BINS).long().clamp(max=BINS - 1)
    for i in bins.unique().tolist():
        figures = (f"{values[bins == i].mean():.3f}" for values in (confidences, hits))
        print(f"{i / BINS:.1f} to {(i + 1) / BINS:.1f}", f"{int((bins == i).sum()):,}", *figures, sep="\t")


if __name__ == "__main__":
    main(*sys.argv[1:]) if len(sys.argv) > 1 else sys.exit(__doc__)
