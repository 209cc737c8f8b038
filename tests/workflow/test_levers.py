"""The moving average, relation prediction, the start of a distance under BCE, and the baseline of frequencies."""

import pytest
import torch
from torch.nn.functional import cross_entropy

import kgscore
from kgscore.workflow import Dataset, Recipe, TrainedModel, Trainer, load_model, reserve
from kgscore.workflow.training.recipe import LOSSES, MODELS
from kgscore.workflow.training.trainer import MovingAverage

from ..support import assert_near
from .test_training import plain_loss, random_graph


def test_the_average_is_what_is_validated_and_saved(tmp_path):
    data = random_graph(50)
    trainer, expected, steps = Trainer(data, Recipe.of(dim=6, batch_size=16, average=0.5)), 0, 0

    def following(batches):
        nonlocal expected, steps
        for batch in batches:
            yield batch
            steps += 1
            expected += (trainer.model.entities.weight.detach() - expected) * min(1 / (0.5 * steps), 1)

    for _ in range(2):
        trainer.run_epoch(following)
    latest, metrics = trainer.model.entities.weight.detach().clone(), trainer.validate()
    with reserve(tmp_path / "m.pt") as destination:
        destination.save(trainer)
    saved = load_model(tmp_path / "m.pt").model
    assert_near(saved.entities.weight.detach(), expected)
    assert saved.evaluate(data.valid, known=data.known).mrr == metrics.mrr
    assert torch.equal(trainer.model.entities.weight, latest) and (latest - expected).abs().max() > 0.01


@pytest.mark.parametrize("negatives", ["all", 7])
@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("model", MODELS)
def test_relation_prediction_scores_each_relation_as_the_model_does(model, loss, negatives):
    ring = torch.tensor([[i, i % 3, (i + 1) % 50] for i in range(50)])  # every query has one answer
    data = Dataset([f"e{i}" for i in range(50)], ["a", "b", "c"], ring, ring[:0], ring[:0])
    options = Recipe.of(model, loss=loss, negatives=negatives, dim=6, batch_size=16, relation_weight=3.0, p=2)
    weights = {name: torch.randn(shape) / 2 for name, shape in options.weight_shapes(data).items()}
    trainer = Trainer(data, options, "cpu", weights)
    for trainer.epoch in (0, 1):
        batch = trainer.batches()[0]
        (entities, relations), (heads, kinds) = trainer.model.tables(), batch[:, :2].long().T
        tails = (heads + torch.where(kinds < 3, 1, -1)) % 50
        scores = trainer.model.decoder.score_triples(entities[heads, None], relations[None], entities[tails, None])
        scores = -scores.square() / 2 if model == "rotate" else scores
        torch.manual_seed(0)
        expected = plain_loss(trainer, batch.long()) + trainer.epoch * 3 * cross_entropy(scores, kinds)
        torch.manual_seed(0)
        assert_near(trainer.step(batch), expected.detach())


@pytest.mark.parametrize(("model", "p"), [("transe", 1), ("transe", 2), ("rotate", 1), ("rotate", 2)])
def test_under_bce_the_wrong_answers_do_not_swamp_the_first_step(model, p):
    trainer = Trainer(random_graph(20_000), Recipe.of(model, p=p, loss="bce", dim=128, negatives="all"))
    assert trainer.step(trainer.batches()[0]) < 20


@pytest.mark.parametrize("count", [1, 40, 400])
def test_the_baseline_ranks_by_each_relations_counts(count):
    drawn = torch.stack([torch.randint(size, (count + 60,)) for size in (12, 3, 12)], 1)
    data = Dataset([f"e{i}" for i in range(15)], ["a", "b", "c"], drawn[60:], drawn[:30], drawn[30:60])
    true, expected = set(map(tuple, drawn.tolist())), []
    for column in (0, 2):
        for triple in data.test.tolist():
            counts = data.train[data.train[:, 1] == triple[1], column].bincount(minlength=15)
            rivals = counts[[e for e in range(15) if (*triple[:column], e, *triple[column + 1 :]) not in true]]
            own = counts[triple[column]]
            expected.append(1 + int((rivals > own).sum()) + int((rivals == own).sum()) / 2)
    model = kgscore.LinkPredictor(kgscore.DistMult(), 15, 3, 4, reciprocal=True)
    assert sorted(TrainedModel(model, data).evaluate().baseline.ranks.tolist()) == sorted(expected)


@pytest.mark.parametrize("stage", ["evaluate", "copy"])
def test_a_last_validation_that_is_interrupted_still_leaves_the_average(run, graph, tmp_path, monkeypatch, stage):
    arguments = ("train", graph, "--dim", 4, "--epochs", 1, "--batch-size", 4, "--average", 0.9, "--out")
    run(*arguments, tmp_path / "whole.pt")
    entries, swap = iter(range(2)), MovingAverage.in_place_of_weights

    def interrupted(average):
        if next(entries) == (stage == "copy"):
            raise KeyboardInterrupt
        return swap(average)

    with monkeypatch.context() as patch:
        patch.setattr(MovingAverage, "in_place_of_weights", interrupted)
        run(*arguments, tmp_path / "m.pt", status=130)
    run(*arguments, tmp_path / "m.pt", "--resume")
    resumed, whole = (torch.load(tmp_path / name) for name in ("m.pt", "whole.pt"))
    for key in ("weights", "training"):
        torch.testing.assert_close(resumed[key], whole[key], rtol=0, atol=0)
