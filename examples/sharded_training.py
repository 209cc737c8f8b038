"""ComplEx with its entity table sharded across processes, trained on shared negatives:

    torchrun --standalone --nproc-per-node 2 examples/sharded_training.py FOLDER CHECKPOINT [EPOCHS]

Run it again with more epochs to resume, on any number of processes.
"""

import os
import sys
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard
from torch.nn.functional import embedding

import kgscore
from kgscore.distributed import ShardedEntities, cross_entropy, rank
from kgscore.workflow import Dataset, load_dataset

DIM, BATCH, NEGATIVES, N3_WEIGHT = 128, 512, 500, 0.01


class Model(nn.Module):
    def __init__(self, num_entities: int, num_relations: int) -> None:
        super().__init__()
        # The split of torch.chunk, which DTensor expects.
        most = -(-num_entities // dist.get_world_size())
        rows = min(max(num_entities - dist.get_rank() * most, 0), most)
        torch.manual_seed(1 + dist.get_rank())
        self.rows = nn.Parameter(0.01 * torch.randn(rows, DIM))
        # Every process gets the whole gradient of the relations, so copies that start equal stay equal.
        torch.manual_seed(0)
        self.relations = nn.Parameter(0.01 * torch.randn(2 * num_relations, DIM))  # the inverses come second
        self.decoder, self.table = kgscore.ComplEx(), ShardedEntities(self.rows)

    def queries(self, triples: Tensor) -> tuple[Tensor, Tensor]:
        """The tail queries, then the head queries through inverse relations; and the targets of both."""
        heads, kinds, tails = triples.unbind(1)
        anchors = self.table.lookup(torch.cat([heads, tails]), sparse=True)
        relations = embedding(self.both_ways(kinds), self.relations, sparse=True)
        return self.decoder.query(anchors, relations), torch.cat([tails, heads])

    def both_ways(self, kinds: Tensor) -> Tensor:
        return torch.cat([kinds, kinds + len(self.relations) // 2])

    def loss(self, triples: Tensor, negatives: kgscore.SharedNegatives, generator: torch.Generator) -> Tensor:
        """Each process scores the candidates that its shard holds, and penalises its own rows."""
        (queries, targets), first, count = self.queries(triples), self.table.first_id, len(self.rows)
        ids, bias = negatives.draw(targets, generator)[0], negatives.corrections[first : first + count]
        loss = cross_entropy(queries, self.table, targets, among=ids, bias=bias, sparse_grad=True)
        local = targets[(targets >= first) & (targets < first + count)] - first
        # Each entity of a triple is both an anchor and a target.
        penalty = 2 * kgscore.n3(self.rows, local, complex="interleaved", sparse_grad=True)
        penalty += kgscore.n3(self.relations, self.both_ways(triples[:, 1]), complex="interleaved", sparse_grad=True)
        return loss + N3_WEIGHT / len(targets) * penalty


def state_of(model: Model, optimizer: torch.optim.Optimizer, epochs: Tensor) -> dict[str, Any]:
    """Views of the live tensors, so that loading fills them in place."""
    mesh = init_device_mesh(model.rows.device.type, (dist.get_world_size(),))

    def sharded(rows: Tensor) -> DTensor:
        return DTensor.from_local(rows.detach(), mesh, [Shard(0)], shape=(len(model.table), DIM), stride=(DIM, 1))

    return {
        "entities": sharded(model.rows),
        "entity_sums": sharded(optimizer.state[model.rows]["sum"]),
        "relations": model.relations.detach(),
        "relation_sums": optimizer.state[model.relations]["sum"],
        "epochs": epochs,
    }


@torch.no_grad()
def evaluate(model: Model, data: Dataset) -> kgscore.Metrics:
    ranks, known = [], data.known.to(model.rows.device)
    for batch in data.test.to(model.rows.device).split(BATCH):
        (queries, targets), (heads, kinds, tails) = model.queries(batch), batch.unbind(1)
        filters = known.tails(heads, kinds), known.heads(kinds, tails)
        for side, target, exclude in zip(queries.chunk(2), targets.chunk(2), filters, strict=True):
            ranks.append(rank(side, model.table, target, exclude=exclude))
    return kgscore.Metrics.from_ranks(torch.cat(ranks))


def main(folder: str, checkpoints: str, epochs: str = "10") -> None:
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if torch.cuda.is_available() else torch.device("cpu")
    if device.type == "cuda":
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    data = load_dataset(folder)
    with device:
        model = Model(len(data.entities), len(data.relations))
    shares = data.train[:, ::2].flatten().bincount(minlength=len(data.entities)) / (2 * len(data.train))
    negatives = kgscore.SharedNegatives(shares.to(device), NEGATIVES, 2 * BATCH)
    optimizer, done = kgscore.optim.Adagrad(model.parameters(), lr=0.1), torch.tensor(0)
    state = state_of(model, optimizer, done)
    # A save writes its .metadata last, and each has its own folder, so a crash cannot spoil the one before.
    if finished := sorted(Path(checkpoints).glob("epoch-*/.metadata")):
        checkpoint.load(state, checkpoint_id=finished[-1].parent)
    for epoch in range(int(done), int(epochs)):
        # Every process takes the same batches and the same negatives.
        generator = torch.Generator(device).manual_seed(epoch)
        order = torch.randperm(len(data.train), generator=generator, device=device)
        for batch in data.train.to(device)[order].split(BATCH):
            optimizer.zero_grad()
            model.loss(batch, negatives, generator).backward()
            optimizer.step()
        done += 1
        checkpoint.save(state, checkpoint_id=Path(checkpoints, f"epoch-{epoch + 1:05}"))
    metrics = evaluate(model, data)
    if dist.get_rank() == 0:
        print(f"after {int(done)} epochs: {metrics}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
