import copy
import io
import itertools

import pytest
import torch

import kgscore
from kgscore.runtime.backends import INSTRUCTION_SETS
from kgscore.runtime.screening import screening

from ..marks import has_screen, only_if
from ..support import METRICS, random_operands

pytestmark = pytest.mark.usefixtures("backend")


def assert_same_lists(actual, expected):
    assert torch.equal(actual[0], expected[0]) and torch.equal(actual[1], expected[1])


@pytest.mark.parametrize("metric", METRICS)
def test_it_is_a_snapshot_that_knows_its_metric(metric):
    queries, entities, bias = random_operands(2, 3000, 40)
    target = torch.tensor([5, 2999])
    expected = kgscore.topk(queries, entities, 4, metric=metric, bias=bias)
    ranks = kgscore.rank(queries, entities, target, metric=metric)
    prepared = kgscore.prepare(entities.requires_grad_(), metric=metric)
    entities.detach().neg_()
    assert_same_lists(kgscore.topk(queries, prepared, 4, bias=bias), expected)
    assert torch.equal(kgscore.rank(queries, prepared, target), ranks)
    assert len(prepared) == 3000 and not prepared.entities.requires_grad


@pytest.mark.parametrize(
    ("shape", "dtype"), [((0, 4), torch.float32), ((5, 0), torch.float32), ((9, 4), torch.float64)]
)
def test_tables_that_have_no_codes(shape, dtype):
    queries, entities, _ = random_operands(2, *shape, dtype)
    assert_same_lists(kgscore.topk(queries, kgscore.prepare(entities), 3), kgscore.topk(queries, entities, 3))


def test_among():
    queries, entities, _ = random_operands(2, 3000, 40)
    among = torch.arange(100, 3000, 2)
    expected = kgscore.topk(queries, entities, 4, among=among)
    assert_same_lists(kgscore.topk(queries, kgscore.prepare(entities), 4, among=among), expected)


def test_it_can_be_saved_copied_and_used_under_another_backend():
    queries, entities, _ = random_operands(1, 20000, 40)
    prepared, file = kgscore.prepare(entities, metric="l2"), io.BytesIO()
    torch.save(prepared, file)
    assert file.tell() < 1.01 * entities.nbytes
    file.seek(0)
    tables = [prepared, torch.load(file, weights_only=True), copy.deepcopy(prepared), prepared.to(entities.device)]
    for name in kgscore.available_backends()[:2]:
        with kgscore.use_backend(name):
            for table in tables:
                assert_same_lists(kgscore.topk(queries, table, 3), kgscore.topk(queries, entities, 3, metric="l2"))


def test_a_decoder_prepares_in_its_own_metric_and_layout():
    anchors, relations, entities = (torch.randn(rows, 16, dtype=torch.complex64) for rows in (2, 2, 500))
    decoder = kgscore.ComplEx()
    expected = decoder.topk(anchors, relations, entities, 3, side="head")
    assert_same_lists(decoder.topk(anchors, relations, decoder.prepare(entities), 3, side="head"), expected)
    assert kgscore.TransE(p=2).prepare(entities.real).metric == "l2"


@pytest.mark.tracing
def test_compiled():
    queries, entities, _ = random_operands(2, 3000, 40)
    prepared = kgscore.prepare(entities)
    compiled = torch.compile(lambda q: kgscore.topk(q, prepared, 3), fullgraph=True, backend="aot_eager")
    assert_same_lists(compiled(queries), kgscore.topk(queries, entities, 3))


def test_errors():
    queries, entities, _ = random_operands(2, 30, 4)
    with pytest.raises(ValueError, match="prepared for the metric 'l1', got metric 'dot'"):
        kgscore.topk(queries, kgscore.prepare(entities, metric="l1"), 3, metric="dot")
    with pytest.raises(ValueError, match="metric must be one of"):
        kgscore.prepare(entities, metric="cosine")
    with pytest.raises(ValueError, match=r"entities must have shape \[N, d\]"):
        kgscore.prepare(entities[0])
    with pytest.raises(TypeError, match="entities must be a tensor, got Prepared"):
        kgscore.score(queries, kgscore.prepare(entities))


@pytest.mark.tracing
def test_an_exported_table_is_right_on_every_backend(native):
    queries, entities, _ = random_operands(1, 20000, 40)
    with screening("always"):
        prepared = kgscore.prepare(entities)

        class Best(torch.nn.Module):
            def forward(self, queries):
                return kgscore.topk(queries, prepared, 5)

        file = io.BytesIO()
        torch.export.save(torch.export.export(Best(), (queries,)), file)
        file.seek(0)
        loaded = torch.export.load(file).module()
        for name in kgscore.available_backends()[:-1]:
            with kgscore.use_backend(name):
                assert_same_lists(loaded(queries), kgscore.topk(queries, entities, 5))


@pytest.mark.parametrize("change", ["backend", "version", "metric", "shape"])
@only_if(lambda backend: has_screen(backend))
def test_codes_of_another_maker_are_not_read(backend, change):
    queries, entities, _ = random_operands(1, 5000, 40)
    with screening("always"):
        prepared, expected = kgscore.prepare(entities), kgscore.topk(queries, entities, 5)
        wrong = kgscore.prepare(-entities).codes[backend]
        prepared.codes[backend] = wrong
        assert not torch.equal(kgscore.topk(queries, prepared, 5)[1], expected[1])
        words = wrong.maker.split()
        words[["backend", "version", "metric", "shape"].index(change)] = "other"
        prepared.codes[backend] = wrong._replace(maker=" ".join(words))
        assert_same_lists(kgscore.topk(queries, prepared, 5), expected)


@only_if(lambda backend: backend in INSTRUCTION_SETS)
def test_a_backend_that_changes_in_the_middle_of_a_call(backend, monkeypatch):
    """As another thread's `use_backend` would make it: each time that the choice is read, it is the next one."""
    names = [name for name in kgscore.available_backends() if name in INSTRUCTION_SETS]
    queries, entities, _ = random_operands(3, 20000, 40)
    entities[100:110], target = entities[5], torch.full((3,), 5)
    prepared, expected = kgscore.prepare(entities), kgscore.topk(queries, entities, 5)[1]
    choices = itertools.cycle(names)
    changing = type("Choice", (), {"backend": property(lambda _: next(choices))})
    monkeypatch.setattr(kgscore.runtime.backends, "thread_choice", changing())
    for _ in range(2 * len(names) + 1):
        assert torch.equal(kgscore.topk(queries, prepared, 5)[1], expected)
        assert (kgscore.rank(queries, prepared, target, ties="bounds").diff(dim=0) == 10).all()
        prepared = kgscore.prepare(entities)
