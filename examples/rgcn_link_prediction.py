"""R-GCN + DistMult, trained end to end: python examples/rgcn_link_prediction.py FOLDER [EPOCHS]. It needs PyG."""

import sys

import torch
from torch import Tensor, nn

import kgscore
from kgscore.compat.pyg import RGCNConv  # in place of torch_geometric.nn's
from kgscore.workflow import load_dataset


class RGCNDistMult(nn.Module):
    def __init__(self, triples: Tensor, num_entities: int, num_relations: int, dim: int = 100) -> None:
        super().__init__()
        # Each triple is an edge each way, and the inverse of relation r has the type num_relations + r.
        edges, kinds = triples[:, ::2].T, triples[:, 1]
        self.edges, self.types = torch.cat([edges, edges.flip(0)], 1), torch.cat([kinds, kinds + num_relations])
        self.features = nn.Parameter(0.1 * torch.randn(num_entities, dim))
        self.relations = nn.Parameter(0.1 * torch.randn(num_relations, dim))
        self.first, self.second = (RGCNConv(dim, dim, 2 * num_relations, num_blocks=dim // 5) for _ in range(2))
        self.dropout, self.decoder = nn.Dropout(0.2), kgscore.DistMult()

    def entities(self) -> Tensor:
        hidden = self.dropout(self.first(self.features, self.edges, self.types).relu())
        return self.second(hidden, self.edges, self.types)

    def loss(self, triples: Tensor) -> Tensor:
        heads, kinds, tails = triples.unbind(1)
        table, relations = self.entities(), self.relations[kinds]
        tail_loss = self.decoder.cross_entropy(table[heads], relations, table, tails)
        return tail_loss + self.decoder.cross_entropy(table[tails], relations, table, heads, side="head")


def main(folder: str, epochs: str = "20") -> kgscore.Metrics:
    data = load_dataset(folder)
    # The graph has the training triples only. Held-out triples in it would give their answers away.
    model = RGCNDistMult(data.train, len(data.entities), len(data.relations))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for _ in range(int(epochs)):
        for batch in data.train[torch.randperm(len(data.train))].split(1024):
            optimizer.zero_grad()
            model.loss(batch).backward()
            optimizer.step()
    model.eval()
    return kgscore.evaluate(model.decoder, model.entities(), model.relations, data.test, known=data.known)


if __name__ == "__main__":
    print(main(*sys.argv[1:]))
