"""The training step of `kgscore train --negatives`, as a loop of your own.

python examples/sampled_training.py FOLDER [EPOCHS]
"""

import sys

import torch
from torch.nn.functional import embedding

import kgscore
from kgscore.workflow import load_dataset


def step(model, negatives, optimizer, batch, n3_weight):
    """One step on triples [B, 3]. Every gradient is sparse, so no cost depends on the number of entities."""
    (entities, relations), (heads, kinds, tails) = model.tables(), batch.T.contiguous()
    penalty = kgscore.n3(entities, torch.cat([heads, tails]), complex="halves", sparse_grad=True)
    penalty = penalty + kgscore.n3(relations, kinds, complex="halves", sparse_grad=True)
    queries = model.decoder.query_ids(entities, relations, heads, kinds, sparse_grad=True)
    ids, target, bias = negatives.draw(tails)
    loss = kgscore.cross_entropy(queries, embedding(ids, entities, sparse=True), target, bias=bias)
    loss = loss.add(penalty, alpha=n3_weight / len(batch))
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.detach()


def main(folder, epochs=8, dim=200, batch_size=500, count=500, n3_weight=0.05):
    data = load_dataset(folder)
    num_entities, num_relations = len(data.entities), len(data.relations)
    # Each triple is also learnt backwards, through an inverse relation, so every query asks for a tail.
    triples = torch.cat([data.train, data.train.flip(1) + torch.tensor([0, num_relations, 0])])
    model = kgscore.LinkPredictor(kgscore.ComplEx("halves"), num_entities, num_relations, dim, reciprocal=True)
    shares = triples[:, 2].bincount(minlength=num_entities) / len(triples)
    negatives = kgscore.SharedNegatives(shares, count, batch_size)
    optimizer = kgscore.optim.Adagrad(model.parameters(), lr=0.1)
    for _ in range(int(epochs)):
        for batch in triples[torch.randperm(len(triples))].split(batch_size):
            step(model, negatives, optimizer, batch, n3_weight)
    return model.evaluate(data.test, known=data.known)


if __name__ == "__main__":
    print(main(*sys.argv[1:]))
