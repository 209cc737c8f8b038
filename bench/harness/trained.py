"""Trained embeddings, on which the screen's gain depends. A model is trained on first use and kept in build/models."""

from pathlib import Path

import torch
from torch import Tensor

import kgscore
from kgscore.workflow import Recipe, Trainer

from .data import dataset

FOLDER = Path(__file__).resolve().parents[2] / "build/models"
MODELS = {
    "FB15k-237-ComplEx": ("FB15k-237", Recipe.of(epochs=5)),
    "WN18RR-ComplEx": ("WN18RR", Recipe.of(dim=200, n3=0.1, batch_size=200, epochs=14)),
    "FB15k-237-TransE-L2": ("FB15k-237", Recipe.of("transe", dim=200, epochs=3)),
    "FB15k-237-TransE-L1": ("FB15k-237", Recipe.of("transe", dim=200, epochs=3, p=1)),
}


@torch.no_grad()
def test_queries(name: str, count: int) -> tuple[Tensor, Tensor, Tensor, kgscore.Answers]:
    """The queries, the table, the targets and the filter, for a random sample of the test set's two sides."""
    (graph, recipe), path = MODELS[name], FOLDER / f"{name}.pt"
    data = dataset(graph)
    if not path.exists():
        trainer = Trainer(data, recipe)
        with torch.enable_grad():
            while not trainer.finished:
                trainer.run_epoch()
                trainer.validate()
        FOLDER.mkdir(parents=True, exist_ok=True)
        torch.save(trainer.best_weights, path)
    weights = torch.load(path)
    entities, relations = weights["entities.weight"], weights["relations.weight"]

    def both_ways(triples: Tensor) -> Tensor:
        return torch.cat([triples, triples.flip(1) + torch.tensor([0, len(data.relations), 0])])

    test = both_ways(data.test)
    anchors, kinds, targets = test[torch.randperm(len(test), generator=torch.Generator().manual_seed(0))[:count]].T
    answers = kgscore.AnswerIndex(both_ways(torch.cat(data.splits))).tails(anchors, kinds)
    return recipe.decoder().query(entities[anchors], relations[kinds]), entities, targets.contiguous(), answers
