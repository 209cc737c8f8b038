"""The embedding models, against the real package."""

import re
from functools import wraps

import pytest
import torch
from torch import nn
from torch_geometric import nn as host

import kgscore
from kgscore.compat import pyg


def fused_and_host(name, *arguments, **options):
    ours, theirs = getattr(pyg, name)(*arguments, **options), getattr(host, name)(*arguments, **options)
    for parameter in theirs.parameters():
        torch.nn.init.normal_(parameter)
    ours.load_state_dict(theirs.state_dict(), strict=True)
    theirs.load_state_dict(ours.state_dict(), strict=True)
    return ours, theirs


MODELS = [
    ("RotatE", {"margin": 3.0}),
    ("DistMult", {}),
    ("ComplEx", {}),
    ("TransE", {}),
    ("TransE", {"p_norm": 2.0}),
    ("TransE", {"p_norm": 3.0}),
]


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize(("name", "options"), MODELS)
def test_test_gives_pygs_own_numbers(name, options, tied, calls):
    ours, theirs = fused_and_host(name, 48, 4, 8, **options)
    if tied:
        for model in (ours, theirs):
            for label, parameter in model.named_parameters():
                parameter.data = parameter.data[:16].repeat(3, 1) if "node" in label else parameter.data
    triples = torch.randint(48, (90,)), torch.randint(4, (90,)), torch.randint(48, (90,))
    assert ours.test(*triples, 16, k=5, log=False) == pytest.approx(theirs.test(*triples, 16, k=5, log=False), rel=1e-6)
    assert ("rank" in calls) == (options.get("p_norm") != 3)


@pytest.mark.parametrize(("name", "options"), MODELS[:5])
def test_evaluate_gives_filtered_metrics(name, options, calls):
    model, _ = fused_and_host(name, 20, 2, 8, **options)
    triples = torch.stack([torch.randint(size, (80,)) for size in (20, 2, 20)], 1)
    true, ranks = set(map(tuple, triples.tolist())), []
    for h, r, t in triples.tolist():
        for candidates in ([(e, r, t) for e in range(20)], [(h, r, e) for e in range(20)]):
            scores = model(*torch.tensor([(h, r, t), *(triple for triple in candidates if triple not in true)]).T)
            ranks.append((scores >= scores[0]).sum())
    metrics = model.evaluate(*triples.T, known=kgscore.AnswerIndex(triples))
    assert metrics.mrr == pytest.approx(torch.stack(ranks).reciprocal().mean().item())
    assert "rank" in calls


def test_training_follows_the_same_curve():
    triples, curves = (torch.randint(30, (50,)), torch.randint(3, (50,)), torch.randint(30, (50,))), []
    for model in fused_and_host("TransE", 30, 3, 8):
        torch.manual_seed(1)
        optimizer = torch.optim.SGD(model.parameters(), 0.5)
        for _ in range(3):
            curves.append(model.loss(*triples))
            curves[-1].backward()
            optimizer.step()
    assert curves[:3] == curves[3:]


def doubled(module, inputs, output):
    return 2 * output + 1


def seeded(make):
    torch.manual_seed(3)
    return make()


TABLES = {
    "max_norm": lambda: nn.Embedding(48, 8, max_norm=1.0),
    "spare_rows": lambda: nn.Embedding(60, 8),
    "encoder": lambda: nn.Sequential(nn.Embedding(48, 5), nn.Linear(5, 8)),
    "parametrised": lambda: nn.utils.parametrizations.weight_norm(nn.Embedding(48, 8)),
}
CHANGES = {
    **{name: lambda model, make=make: setattr(model, "node_emb", seeded(make)) for name, make in TABLES.items()},
    "hook_on_table": lambda model: model.rel_emb.register_forward_hook(doubled),
    "hook_on_model": lambda model: model.register_forward_hook(lambda module, inputs, output: -output),
    "own_forward": lambda model: setattr(model, "forward", lambda h, r, t: (h + t).sin()),
    "fewer_nodes": lambda model: setattr(model, "num_nodes", 40),
    "bfloat16": lambda model: model.bfloat16(),
}


def some_triples():
    return torch.randint(40, (30,)), torch.randint(4, (30,)), torch.randint(40, (30,))


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("name", ["DistMult", "ComplEx", "TransE", "RotatE"])
def test_test_on_a_changed_model_is_pygs(name, change, calls):
    triples, results = some_triples(), []
    for model in fused_and_host(name, 48, 4, 8):
        CHANGES[change](model)
        results.append(model.test(*triples, 48, log=False))
    assert results[0] == results[1]
    assert not calls


def test_test_sees_a_patched_class_and_a_hook_on_every_module(calls, monkeypatch, cleanup):
    (ours, theirs), triples, forward = fused_and_host("DistMult", 48, 4, 8), some_triples(), host.DistMult.forward
    with monkeypatch.context() as patch:
        patch.setattr(host.DistMult, "forward", wraps(forward)(lambda *arguments: -forward(*arguments)))
        assert ours.test(*triples, 48, log=False) == theirs.test(*triples, 48, log=False)
    cleanup(nn.modules.module.register_module_forward_hook(doubled))
    assert ours.test(*triples, 48, log=False) == theirs.test(*triples, 48, log=False)
    assert not calls


def test_test_stays_fused_under_autocast_and_with_another_loss(calls):
    class Mine(pyg.DistMult):
        def loss(self, *triples):
            return -self(*triples).mean()

    ours, theirs, triples = Mine(48, 4, 8, sparse=True), host.DistMult(48, 4, 8), some_triples()
    theirs.load_state_dict(ours.state_dict())
    with torch.autocast("cpu"):
        assert ours.test(*triples, 48, log=False) == pytest.approx(theirs.test(*triples, 48, log=False))
    assert "rank" in calls


@pytest.mark.parametrize("triple", [(48, 0, 0), (0, -1, 0), (0, 0, 48)])
def test_test_raises_what_pyg_does(triple):
    (ours, theirs), columns = fused_and_host("DistMult", 48, 4, 8), torch.tensor([triple]).T
    with pytest.raises((IndexError, ValueError, RuntimeError)) as expected:
        theirs.test(*columns, 48, log=False)
    with pytest.raises(expected.type, match=re.escape(str(expected.value))):
        ours.test(*columns, 48, log=False)


@pytest.mark.parametrize("change", [*TABLES, "hook_on_table"])
def test_evaluate_reads_the_vectors_that_forward_does(change):
    (ours, theirs), triples = fused_and_host("DistMult", 48, 4, 8), some_triples()
    for model in (ours, theirs):
        CHANGES[change](model)
    metrics = ours.evaluate(*triples, known=None, sides=("tail",))
    assert metrics.mrr == pytest.approx(theirs.test(*triples, 48, log=False)[1])


@pytest.mark.parametrize("change", ["hook_on_model", "own_forward"])
def test_evaluate_refuses_a_model_with_other_scores(change):
    model = pyg.DistMult(48, 4, 8)
    CHANGES[change](model)
    with pytest.raises(ValueError, match="evaluate needs"):
        model.evaluate(*some_triples(), known=None)
