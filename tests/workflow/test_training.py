"""The trainer's step against the plain formula, and training on sampled negatives."""

import itertools
import re

import pytest
import torch
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy

import kgscore
from kgscore.cli import train
from kgscore.workflow import Dataset, Recipe, Trainer
from kgscore.workflow.training import rules, trainer
from kgscore.workflow.training.recipe import LOSSES, MODELS

from ..allocations import NewTensors
from ..support import PLAIN_SCORES, assert_near


def random_graph(num_entities, count=60):
    triples = torch.stack([torch.randint(size, (count,)) for size in (num_entities, 3, num_entities)], 1)
    return Dataset([f"e{i}" for i in range(num_entities)], ["a", "b", "c"], triples, triples[:9], triples[:9])


def plain_loss(run, batch):
    """With dense scores, dense labels and autograd."""
    (entities, relations), decoder, options = run.model.tables(), run.model.decoder, run.recipe
    among, truth, bias = run.candidates(batch)
    candidates, kinds = entities if among is None else entities[among], relations[batch[:, 1]]
    scores = PLAIN_SCORES[decoder.metric](decoder.query(entities[batch[:, 0]], kinds)[:, None], candidates)
    scores, ids = scores + (0 if bias is None else bias), torch.arange(len(entities)) if among is None else among
    if options.loss == "ce":
        assert torch.equal(ids[truth], batch[:, 2])
        ends = decoder.score_triples(entities[batch[:, :1]], kinds[:, None], entities[batch[:, [2, 0]]])
        loss = cross_entropy(scores, truth) - (run.epoch > 0) * options.anchor_weight * ends.log_softmax(1)[:, 0].mean()
    else:
        labels = run.answers.tails(batch[:, 0], batch[:, 1]).to_dense(len(entities))
        assert labels[:, ids].sum() == labels.sum()
        loss = binary_cross_entropy_with_logits(scores, labels[:, ids].float(), reduction="sum") / len(batch)
    penalised = batch[:, ::2] if options.n3_power == 1 else run.penalised(batch)
    for rows in [entities[penalised]] + [kinds] * (options.model != "rotate"):
        sizes = torch.hypot(*decoder.parts(rows)) if hasattr(decoder, "parts") else rows.abs()
        loss = loss + options.n3 / len(batch) * sizes.pow(3).sum()
    return loss


@pytest.mark.parametrize("negatives", ["all", 7])
@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize(
    ("model", "encoder"), [*itertools.product(MODELS, ["none"]), ("complex", "gcn"), ("distmult", "compgcn")]
)
def test_steps_equal_autograd_and_torchs_adagrad(model, encoder, loss, negatives):
    terms = {"n3": 0.1} | ({} if negatives == "all" else {"anchor_weight": 0.5, "n3_power": 0.5})
    options = Recipe.of(model, encoder=encoder, loss=loss, negatives=negatives, dim=6, batch_size=16, **terms)
    data = random_graph(50)
    weights = {name: torch.randn(shape) / 2 for name, shape in options.weight_shapes(data).items()}
    ours, plain = (Trainer(data, options, "cpu", {k: v.clone() for k, v in weights.items()}) for _ in range(2))
    layers = [weight for name, weight in plain.model.named_parameters() if name.startswith("encoder")]
    groups = [{"params": [plain.model.entities.weight, plain.model.relations.weight]}]
    groups.append({"params": layers, "lr": options.lr / 100})
    # From sums of 0, the rounding of a gradient near 0 would decide the direction of a whole step.
    optimizer = torch.optim.Adagrad(groups, options.lr, initial_accumulator_value=0.01)
    for state in ours.optimizer.state.values():
        state["sum"].fill_(0.01)
    for seed, batch in enumerate(ours.batches()[:3]):
        ours.epoch = plain.epoch = seed
        torch.manual_seed(seed)
        actual = ours.step(batch)
        torch.manual_seed(seed)
        optimizer.zero_grad()
        (expected := plain_loss(plain, batch.long())).backward()
        optimizer.step()
        assert_near(actual, expected.detach())
    for name, weight in plain.model.state_dict().items():
        assert_near(ours.model.state_dict()[name] - weights[name], weight - weights[name], 1e-3)


@pytest.mark.parametrize("power", [0.0, 0.5, 1.5])
def test_an_entitys_share_of_n3_is_a_power_of_its_examples(power):
    data = random_graph(50)
    data.train[:30, 0] = 7
    run = Trainer(data, Recipe(dim=2, n3_power=power))
    uses = data.train[:, ::2].flatten().bincount(minlength=50).double()
    shares = uses**power * (uses > 0)
    (batch,) = run.batches()
    drawn = torch.stack([run.penalised(batch.long()).bincount(minlength=50) for _ in range(2000)]).double()
    assert (drawn.sum(1) == 4 * len(data.train)).all()
    torch.testing.assert_close(drawn.mean(0), 4 * len(data.train) * shares / shares.sum(), atol=0.3, rtol=0)


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("model", MODELS)
def test_a_sampled_step_makes_nothing_as_long_as_the_table(model, loss):
    run = Trainer(random_graph(5000), Recipe.of(model, loss=loss, negatives=20, dim=4, batch_size=16, n3=0.1))
    batch = run.batches()[0]
    with NewTensors() as made:
        run.step(batch)
    assert 0 < max(made.sizes) < 500


def test_a_dense_step_updates_from_the_kernels_own_gradient(monkeypatch):
    run, seen = Trainer(random_graph(500), Recipe.of(dim=4)), []
    allocate = kgscore.kernels.buffers.Gradients.allocate

    def recorded(*arguments):
        seen.append((gradients := allocate(*arguments)).entities.data_ptr())
        return gradients

    monkeypatch.setattr(kgscore.kernels.buffers.Gradients, "allocate", recorded)
    monkeypatch.setattr(run.optimizer, "step", lambda: seen.append(run.model.entities.weight.grad.data_ptr()))
    run.step(run.batches()[0])
    assert seen[1] == seen[0]


@pytest.mark.parametrize("options", [("--loss", "ce"), ("--loss", "bce"), ("--precision", "bfloat16")], ids=str)
@pytest.mark.parametrize("model", MODELS)
def test_every_model_learns_from_sampled_negatives(run, umls, model, options):
    sizes = ("--dim", 64, "--epochs", 3, "--batch-size", 100, "--negatives", 10)
    assert float(re.search(r"test MRR (\S+)", run("train", umls, "--model", model, *sizes, *options).out)[1]) > 0.35


def test_a_large_graph_is_sampled_by_default_and_validated_on_a_sample(run, umls, tmp_path, monkeypatch):
    arguments = ("train", umls, "--dim", 4, "--epochs", 1, "--out", tmp_path / "m.pt", "--force")
    monkeypatch.setattr(trainer, "_LEAST_VALIDATED", 50)
    monkeypatch.setattr(trainer, "_VALIDATION_SHARE", 0)
    monkeypatch.setattr(rules, "_LEAST_NEGATIVES", 1)
    monkeypatch.setattr(rules, "_MOST_FOR_ALL", 134)
    small_batches = ("--batch-size", 50)
    for options, negatives in ((), "all"), (small_batches, 1), ((*small_batches, "--negatives", "all"), "all"):
        output = run(*arguments, *options).out
        assert torch.load(tmp_path / "m.pt")["recipe"]["negatives"] == negatives
        assert f"--negatives {negatives}" in output and ("sample of 50 triples" in output) == (negatives == 1)


@pytest.mark.parametrize("stop", [3, 10], ids=["in the first epoch", "in the second"])
@pytest.mark.parametrize("options", [(), ("--negatives", 5), ("--negatives", 5, "--loss", "bce")], ids=str)
def test_a_run_resumes_inside_an_epoch_to_the_same_bits(run, graph, tmp_path, monkeypatch, options, stop):
    arguments = ("train", graph, "--dim", 4, "--epochs", 3, "--batch-size", 10, *options, "--out")
    run(*arguments, tmp_path / "whole.pt")
    step, count = Trainer.step, itertools.count()

    def interrupted(self, batch):
        loss = step(self, batch)
        if next(count) == stop:
            raise KeyboardInterrupt
        return loss

    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "step", interrupted)
        patch.setattr(train, "SECONDS_BETWEEN_SAVES", 0)
        patch.setattr(train.time, "monotonic", lambda: 0)
        run(*arguments, tmp_path / "broken.pt", status=130)
    assert torch.load(tmp_path / "broken.pt")["training"]["steps"] == 3
    assert run("predict", tmp_path / "broken.pt", "--head", "e0", "--relation", "next").out
    run("train", graph, "--resume", "--out", tmp_path / "broken.pt")
    whole, resumed = (torch.load(tmp_path / name) for name in ("whole.pt", "broken.pt"))
    for key in ("weights", "training"):
        torch.testing.assert_close(resumed[key], whole[key], rtol=0, atol=0)
