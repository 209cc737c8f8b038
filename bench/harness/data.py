"""The benchmark graphs, from the folder that KGSCORE_DATA names (or `make bench DATA=folder`), and a generated one."""

import os
from functools import lru_cache
from pathlib import Path

import torch

from kgscore.workflow import Dataset, load_dataset
from kgscore.workflow.data.dataset import distinct

from .job import Unavailable


@lru_cache(maxsize=2)
def dataset(name: str) -> Dataset:
    folder = Path(os.environ.get("KGSCORE_DATA", ""), name)
    if not folder.is_dir():
        raise Unavailable(f"needs DATA/{name}")
    return load_dataset(folder)


def generated_graph(side: int = 100, num_relations: int = 12) -> Dataset:
    """Entities are the cells of a grid that wraps round, and each relation is a fixed step across it.

    A held-out triple follows from the others, because steps compose.
    """
    generator = torch.Generator().manual_seed(0)
    steps = torch.randperm(24, generator=generator)[:num_relations]
    steps += steps >= 12  # of the 5 x 5 cells round a cell, all but the middle one
    heads, relations = torch.cartesian_prod(torch.arange(side * side), torch.arange(num_relations)).unbind(1)
    rows, columns = heads // side + steps[relations] // 5 - 2, heads % side + steps[relations] % 5 - 2
    triples = torch.stack([heads, relations, rows % side * side + columns % side], 1)
    triples = triples[torch.randperm(len(triples), generator=generator)]
    held_out = len(triples) // 30
    names = [f"cell {i // side},{i % side}" for i in range(side * side)]
    return Dataset(
        names,
        [f"step {i}" for i in range(num_relations)],
        triples[held_out : 16 * held_out],
        *triples[:held_out].chunk(2),
    )


def large_graph(num_entities: int, num_triples: int, num_relations: int = 50, group: int = 20) -> Dataset:
    """Entities fall into groups. A tail is drawn from its head's group by Zipf's law, in an order that the relation
    sets. So a model has to find each entity's group, among all the others, from its few triples."""
    generator = torch.Generator().manual_seed(0)
    heads = torch.randperm(num_triples, generator=generator) % num_entities
    relations = torch.randint(num_relations, (num_triples,), generator=generator)
    places = torch.multinomial(1 / torch.arange(1.0, group + 1), num_triples, True, generator=generator)
    places += relations % 4
    places += places % group == heads % group  # a self-loop would be guessed with nothing learnt
    tails = (heads // group * group + places % group) % num_entities
    triples = distinct(torch.stack([heads, relations, tails], 1))
    triples, held_out = triples[torch.randperm(len(triples), generator=generator)], min(len(triples) // 20, 5000)
    names = [f"e{i}" for i in range(num_entities)], [f"r{i}" for i in range(num_relations)]
    return Dataset(*names, triples[2 * held_out :], *triples[: 2 * held_out].chunk(2))


def write_graph(data: Dataset, folder: str) -> str:
    for name, triples in zip(("train", "valid", "test"), data.splits, strict=True):
        rows = (f"{data.entities[h]}\t{data.relations[r]}\t{data.entities[t]}\n" for h, r, t in triples.tolist())
        Path(folder, f"{name}.txt").write_text("".join(rows))
    return folder
