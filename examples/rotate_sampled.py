"""RotatE as its paper trains it: sampled negatives, the self-adversarial loss, and heads and tails in turn.

python examples/rotate_sampled.py FOLDER [STEPS] [DIM]

FOLDER holds train, valid and test files. The defaults are for WN18RR.
"""

import math
import sys

import torch
from torch.nn.functional import embedding

import kgscore
from kgscore.workflow import load_dataset

BATCH, NEGATIVES, RATE, MARGIN, TEMPERATURE = 512, 256, 0.04, 6.0, 0.5


def main(folder: str, steps: int = 9000, dim: int = 400) -> kgscore.Metrics:
    torch.manual_seed(0)
    data = load_dataset(folder)
    decoder, spread = kgscore.RotatE(margin=MARGIN), (MARGIN + 2) / (dim // 2)
    entities = torch.empty(len(data.entities), dim).uniform_(-spread, spread).requires_grad_()
    phases = torch.empty(len(data.relations), dim // 2).uniform_(-math.pi, math.pi).requires_grad_()
    # Each table moves by the same share of its own spread.
    groups = [{"params": [entities], "lr": RATE * spread}, {"params": [phases], "lr": RATE * math.pi}]
    optimizer = torch.optim.Adam(groups, fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, steps)

    # A triple counts for less the more triples share its head or its tail under that relation.
    index = kgscore.AnswerIndex(data.train)
    shared = index.tails(data.train[:, 0], data.train[:, 1]), index.heads(data.train[:, 1], data.train[:, 2])
    weights = (6 + sum(answers.ends - answers.starts for answers in shared)).rsqrt()

    for step in range(1, steps + 1):
        rows, side = torch.randint(len(data.train), (BATCH,)), ("head", "tail")[step % 2]
        heads, relations, tails = data.train[rows].unbind(1)
        anchors, answers = (heads, tails) if side == "tail" else (tails, heads)
        candidates = torch.cat([answers[:, None], torch.randint(len(entities), (BATCH, NEGATIVES))], 1)
        # Autograd adds the anchors' sparse gradient into the candidates' dense one, which saves a table of zeros.
        vectors = embedding(anchors, entities, sparse=True), phases[relations]
        scores = decoder.score_candidates(*vectors, entities, candidates, side=side)
        loss = kgscore.self_adversarial_loss(
            scores[:, 0], scores[:, 1:], temperature=TEMPERATURE, weights=weights[rows]
        )
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        if step % max(steps // 5, 1) == 0:
            valid = kgscore.evaluate(decoder, entities, phases, data.valid, known=data.known)
            print(f"step {step}: loss {loss.item():.4f}, validation MRR {valid.mrr:.4f}", flush=True)

    return kgscore.evaluate(decoder, entities, phases, data.test, known=data.known)


if __name__ == "__main__":
    print(main(sys.argv[1], *map(int, sys.argv[2:])))
