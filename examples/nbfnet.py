"""NBFNet (Zhu et al. 2021) on relational aggregation: python examples/nbfnet.py FOLDER [STEPS]

It has no entity embeddings. Each query spreads its own states from its head along the training graph, and a node's
last state says how well it answers that query.
"""

import sys

import torch
from torch import Tensor, nn

import kgscore
from kgscore.workflow import load_dataset


class NBFNet(nn.Module):
    def __init__(self, num_relations: int, dim: int = 32, depth: int = 4) -> None:
        super().__init__()
        self.queries = nn.Embedding(num_relations, dim)
        # In each layer, the relations' vectors depend on the query.
        self.relations = nn.ModuleList(nn.Linear(dim, num_relations * dim) for _ in range(depth))
        self.updates = nn.ModuleList(
            nn.Sequential(nn.Linear(2 * dim, dim), nn.LayerNorm(dim), nn.ReLU()) for _ in range(depth)
        )
        self.score = nn.Sequential(nn.Linear(2 * dim, 2 * dim), nn.ReLU(), nn.Linear(2 * dim, 1))

    def forward(self, graph: kgscore.Graph, heads: Tensor, kinds: Tensor) -> Tensor:
        """The scores [B, V] of every node as the tail."""
        query = self.queries(kinds)[:, None]
        x = boundary = nn.functional.one_hot(heads, graph.num_nodes)[..., None] * query
        for relations, update in zip(self.relations, self.updates, strict=True):
            vectors = relations(query).view(len(heads), graph.num_relations, -1)
            x = x + update(torch.cat([x, kgscore.aggregate(graph, x, relations=vectors) + boundary], -1))
        return self.score(torch.cat([x, query.expand_as(x)], -1))[..., 0]


def other_answers(known: kgscore.AnswerIndex, triples: Tensor, num_nodes: int) -> Tensor:
    """[B, V]: the true tails of each query, apart from its own."""
    return known.tails(triples[:, 0], triples[:, 1]).to_dense(num_nodes).scatter(1, triples[:, 2:], False)


def main(folder: str, steps: str = "2000", batch_size: int = 16) -> kgscore.Metrics:
    data = load_dataset(folder)
    nodes, count = len(data.entities), len(data.relations)

    def with_inverses(triples: Tensor) -> Tensor:
        return torch.cat([triples, triples.flip(1) + torch.tensor([0, count, 0])])

    train = with_inverses(data.train)
    graph = kgscore.Graph(train[:, ::2].T, nodes, norm="none", edge_type=train[:, 1], num_relations=2 * count)
    torch.manual_seed(0)
    model, trained = NBFNet(2 * count), kgscore.AnswerIndex(train)
    optimizer = torch.optim.Adam(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=int(steps), pct_start=0.1)
    for _ in range(int(steps)):
        chosen = torch.randint(len(train), (batch_size,))
        # The model must not see the edges that it is asked about, nor their inverses. Masking them sorts nothing.
        kept = torch.ones(len(train), dtype=torch.bool)
        kept[chosen] = kept[(chosen + len(data.train)) % len(train)] = False
        heads, kinds, tails = train[chosen].unbind(1)
        scores = model(graph.masked(kept), heads, kinds)
        scores = scores.masked_fill(other_answers(trained, train[chosen], nodes), -torch.inf)
        optimizer.zero_grad()
        nn.functional.cross_entropy(scores, tails).backward()
        optimizer.step()
        schedule.step()

    known, ranks = kgscore.AnswerIndex(with_inverses(torch.cat(data.splits))), []
    with torch.no_grad():
        for batch in with_inverses(data.test).split(batch_size):
            scores = model(graph, batch[:, 0], batch[:, 1]).masked_fill(other_answers(known, batch, nodes), -torch.inf)
            own = scores.gather(1, batch[:, 2:])
            ranks.append(((scores > own).sum(1) + (scores >= own).sum(1) + 1) / 2)
    return kgscore.Metrics.from_ranks(torch.cat(ranks))


if __name__ == "__main__":
    print(main(*sys.argv[1:3]))
