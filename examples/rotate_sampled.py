"""RotatE as its paper trains it: sampled negatives, the self-adversarial loss, and heads and tails in turn.

python examples/rotate_sampled.py FOLDER [--steps N] [--dim D] [--lr RATE] [--margin M] [--temperature T]

FOLDER holds train, valid and test files. The defaults are for WN18RR.
"""

import argparse
import math

import torch
from torch.nn.functional import embedding

import kgscore
from kgscore.workflow import load_dataset

BATCH, NEGATIVES = 512, 256

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder")
for name, default in {"steps": 12000, "dim": 400, "lr": 1e-3, "margin": 6.0, "temperature": 0.5}.items():
    parser.add_argument(f"--{name}", type=type(default), default=default)
options = parser.parse_args()

torch.manual_seed(0)
data = load_dataset(options.folder)
decoder, spread = kgscore.RotatE(margin=options.margin), (options.margin + 2) / (options.dim // 2)
entities = torch.empty(len(data.entities), options.dim).uniform_(-spread, spread).requires_grad_()
phases = torch.empty(len(data.relations), options.dim // 2).uniform_(-math.pi, math.pi).requires_grad_()
# Each table moves by the same share of its own spread.
groups = [{"params": [entities]}, {"params": [phases], "lr": options.lr * math.pi / spread}]
optimizer = torch.optim.Adam(groups, options.lr, fused=True)
schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, options.steps)

# A triple counts for less the more triples share its head or its tail under that relation.
index = kgscore.AnswerIndex(data.train)
shared = index.tails(data.train[:, 0], data.train[:, 1]), index.heads(data.train[:, 1], data.train[:, 2])
weights = (6 + sum(answers.ends - answers.starts for answers in shared)).rsqrt()

for step in range(1, options.steps + 1):
    rows, side = torch.randint(len(data.train), (BATCH,)), ("head", "tail")[step % 2]
    heads, relations, tails = data.train[rows].unbind(1)
    anchors, answers = (heads, tails) if side == "tail" else (tails, heads)
    candidates = torch.cat([answers[:, None], torch.randint(len(entities), (BATCH, NEGATIVES))], 1)
    # Autograd adds the anchors' sparse gradient into the candidates' dense one, which saves a table of zeros.
    vectors = embedding(anchors, entities, sparse=True), phases[relations]
    scores = decoder.score_candidates(*vectors, entities, candidates, side=side)
    loss = kgscore.self_adversarial_loss(
        scores[:, 0], scores[:, 1:], temperature=options.temperature, weights=weights[rows]
    )
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    schedule.step()
    if step % max(options.steps // 5, 1) == 0:
        valid = kgscore.evaluate(decoder, entities, phases, data.valid, known=data.known)
        print(f"step {step}: loss {loss.item():.4f}, validation MRR {valid.mrr:.4f}", flush=True)

print(f"filtered test MRR {kgscore.evaluate(decoder, entities, phases, data.test, known=data.known).mrr:.4f}")
