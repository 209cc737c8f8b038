"""Trained embeddings, on which the screen's gain depends. A model is trained on first use and kept in build/models."""

import os
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

import kgscore
from kgscore.workflow import Dataset, Recipe, Trainer, load_dataset

from .data import dataset, generated_graph

FOLDER = Path(__file__).resolve().parents[2] / "build/models"
MODELS = {
    "FB15k-237-ComplEx": ("FB15k-237", Recipe.of(dim=256, n3=0.05, batch_size=400, negatives=400, epochs=4)),
    "WN18RR-ComplEx": ("WN18RR", Recipe.of(dim=200, n3=0.1, negatives=2000, epochs=16)),
    "FB15k-237-TransE-L2": ("FB15k-237", Recipe.of("transe", dim=200, negatives=400, epochs=2)),
    "FB15k-237-TransE-L1": ("FB15k-237", Recipe.of("transe", dim=200, negatives=400, epochs=2, p=1)),
}


def _best_weights(data: Dataset, recipe: Recipe, device: str) -> dict[str, Tensor]:
    trainer = Trainer(data, recipe, device)
    while not trainer.finished:
        trainer.run_epoch()
        trainer.validate()
    return trainer.best_weights


@cache
def _model(name: str, device: str) -> tuple[Dataset, Recipe, dict[str, Tensor]]:
    if name == "any":  # for a machine without the benchmark graphs: the folder in KGSCORE_GRAPH, or a generated graph
        folder = os.environ.get("KGSCORE_GRAPH")
        data = load_dataset(folder) if folder else generated_graph(100 if device == "cuda" else 30)
        recipe = Recipe.of(dim=200, n3=0.05 if folder else 0.005, epochs=3)
        return data, recipe, _best_weights(data, recipe, device)
    (graph, recipe), path = MODELS[name], FOLDER / f"{name}.pt"
    if not path.exists():
        weights = _best_weights(dataset(graph), recipe, device)
        FOLDER.mkdir(parents=True, exist_ok=True)
        torch.save(weights, path)
    return dataset(graph), recipe, torch.load(path)


def test_queries(name: str, count: int, device: str) -> tuple[Tensor, Tensor, Tensor, kgscore.Answers]:
    """The queries, the table, the targets and the filter, for a random sample of the test set's two sides."""
    data, recipe, weights = _model(name, device)
    entities, relations = weights["entities.weight"], weights["relations.weight"]

    def both_ways(triples: Tensor) -> Tensor:
        return torch.cat([triples, triples.flip(1) + torch.tensor([0, len(data.relations), 0])])

    test = both_ways(data.test)
    anchors, kinds, targets = test[torch.randperm(len(test), generator=torch.Generator().manual_seed(0))[:count]].T
    answers = kgscore.AnswerIndex(both_ways(torch.cat(data.splits))).tails(anchors, kinds)
    return recipe.decoder().query(entities[anchors], relations[kinds]), entities, targets.contiguous(), answers
