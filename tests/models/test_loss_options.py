"""`ignore_index`, `weights`, `exclude` and leading dimensions, through the decoders and `LinkPredictor`."""

import itertools

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional

import kgscore
from kgscore import Answers, ComplEx, DistMult, LinkPredictor, RotatE, SharedNegatives, TransE
from kgscore.distributed import ShardedEntities

from ..distributed.processes import Processes
from ..support import assert_near, value_and_gradients

N, LEADING = 13, (2, 3)
REAL = [DistMult(), TransE(1, margin=2.0), TransE(2, margin=torch.tensor([1.5]))]
COMPLEX = [ComplEx(), ComplEx("halves"), RotatE(1, 3.0), RotatE(1, 0.0, "halves"), RotatE(2, 3.0, "halves")]
FORMS = {
    "real": lambda decoder, x: x,
    "complex": lambda decoder, x: torch.complex(*decoder.parts(x)),
    "pair": lambda decoder, x: decoder.parts(x),
}
CASES = [*itertools.product(REAL, ["real"]), *itertools.product(COMPLEX, FORMS)]


def labels(ignore_index=-100):
    """Targets of which two are ignored, weights, and a mask [..., N] that covers some targets."""
    target = torch.randint(1, N, LEADING)
    target[0, 1] = target[1, 2] = ignore_index
    return target, torch.rand(LEADING) + 0.5, torch.rand(*LEADING, N) < 0.4


def sets_of(mask):
    return Answers.from_dense(mask.flatten(0, -2))


def torch_loss(scores, target, weights, mask, reduction="mean", ignore_index=-100):
    scores = scores.masked_fill(mask & (torch.arange(N) != target[..., None]), -torch.inf)
    losses = functional.cross_entropy(scores.movedim(-1, 1), target, reduction="none", ignore_index=ignore_index)
    total = weights[target != ignore_index].sum() if reduction == "mean" else 1
    return weights * losses if reduction == "none" else (weights * losses).sum() / total


def all_scores(decoder, anchor, relation, table, side="tail"):
    ends = (anchor[..., None, :], table)[:: 1 if side == "tail" else -1]
    return decoder.score_triples(ends[0], relation[..., None, :], ends[1], side)


def vectors(decoder):
    return [torch.randn(*LEADING, 8), torch.randn(*LEADING, decoder.relation_width(8)), torch.randn(N, 8)]


def assert_all_near(actual, expected):
    for ours, theirs in zip(actual, expected, strict=True):
        assert ours.shape == theirs.shape
        assert_near(ours.to_dense(), theirs)


@pytest.mark.parametrize(
    ("side", "reduction", "ignore_index"), [("tail", "mean", -100), ("head", "sum", 0), ("tail", "none", N)]
)
@pytest.mark.parametrize(("decoder", "form"), CASES, ids=str)
def test_a_decoders_cross_entropy_is_torchs(one_per_device, decoder, form, side, reduction, ignore_index):
    (target, weights, mask), inputs = labels(ignore_index), vectors(decoder)
    options = {"reduction": reduction, "ignore_index": ignore_index}

    def fused(anchor, relation, table):
        anchor, table = FORMS[form](decoder, anchor), FORMS[form](decoder, table)
        return decoder.cross_entropy(
            anchor, relation, table, target, side, weights=weights, exclude=sets_of(mask), **options
        )

    def plain(*vectors):
        return torch_loss(all_scores(decoder, *vectors, side), target, weights, mask, **options)

    upstream = torch.randn(LEADING if reduction == "none" else ())
    assert_all_near(value_and_gradients(fused, inputs, upstream), value_and_gradients(plain, inputs, upstream))


@pytest.mark.parametrize(("decoder", "form"), CASES, ids=str)
def test_the_other_methods_take_leading_dimensions(one_per_device, decoder, form):
    (anchor, relation, table), (_, weights, mask) = vectors(decoder), labels()
    scores, ids = all_scores(decoder, anchor, relation, table), torch.randint(N, (*LEADING, 4))
    given = FORMS[form](decoder, anchor), relation, FORMS[form](decoder, table)
    assert_all_near([decoder(*given), decoder.score_candidates(*given, ids)], [scores, scores.gather(-1, ids)])
    for entities in (given[2], decoder.prepare(given[2])):
        assert torch.equal(decoder.topk(*given[:2], entities, 3)[1], scores.topk(3).indices)
        ranks = ((scores > scores.gather(-1, ids[..., :1])) & ~mask).sum(-1) + 1
        assert torch.equal(decoder.rank(*given[:2], entities, ids[..., 0], exclude=sets_of(mask)).long(), ranks)
    truth = torch.rand(*LEADING, N) < 0.3
    factors = weights[..., None] * (truth | ~mask) / weights.mean()
    expected = functional.binary_cross_entropy_with_logits(scores, truth.float(), factors)
    assert_near(decoder.bce_loss(*given, sets_of(truth), weights=weights, exclude=sets_of(mask)), expected)


def check_shards():
    for decoder, cuts in itertools.product([*REAL, *COMPLEX], [(0, 5, N), (0, 0, N)]):
        span, (target, weights, mask) = slice(*cuts[dist.get_rank() :][:2]), labels()
        anchor, relation, table = (tensor.requires_grad_() for tensor in vectors(decoder))
        given = anchor, relation, ShardedEntities(rows := table[span].detach().requires_grad_())
        actual = decoder.cross_entropy(*given, target, weights=weights, exclude=sets_of(mask))
        expected = torch_loss(scores := all_scores(decoder, anchor, relation, table), target, weights, mask)
        *of_queries, of_table = torch.autograd.grad(expected, [anchor, relation, table])
        results = actual, *torch.autograd.grad(actual, [anchor, relation, rows]), decoder(*given)
        torch.testing.assert_close(results, (expected, *of_queries, of_table[span], scores), atol=1e-4, rtol=1e-4)
        assert torch.equal(decoder.topk(*given, 3)[1], scores.topk(3).indices)
        assert torch.equal(decoder.rank(*given, scores.argmin(-1)), torch.full(LEADING, float(N)).double())


def test_a_sharded_table():
    with Processes(2) as processes:
        assert processes.run(check_shards) == [None, None]


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize(("side", "reciprocal"), [("tail", False), ("head", False), ("head", True)])
@pytest.mark.parametrize("decoder", [ComplEx("halves"), RotatE(1, 3.0), TransE(2)], ids=str)
def test_a_link_predictor_on_padded_sequences(one_per_device, decoder, side, reciprocal, sparse):
    model, (target, weights, mask) = LinkPredictor(decoder, N, 3, 8, reciprocal=reciprocal), labels()
    anchors, relations, leaves = torch.randint(N, LEADING), torch.randint(3, LEADING), list(model.parameters())
    options = {"among": torch.arange(N), "sparse_grad": True} if sparse else {}
    actual = model.cross_entropy(anchors, relations, target, side, weights=weights, exclude=sets_of(mask), **options)
    scores = model(anchors.flatten(), relations.flatten(), side).unflatten(0, LEADING)
    expected = torch_loss(scores, target, weights, mask)
    assert_all_near(*([loss, *torch.autograd.grad(loss, leaves)] for loss in (actual, expected)))

    best = scores.topk(2)
    assert torch.equal(model.topk(anchors, relations, 2, side)[1], best.indices)
    assert model.rank(anchors, relations, best.indices[..., 1], side).tolist() == [[2] * 3] * 2
    ends = (anchors, best.indices[..., 0])[:: 1 if side == "tail" else -1]
    triples = model.score_triples(ends[0], relations, ends[1], side)
    results = model(anchors, relations, side), model.score_candidates(anchors, relations, best.indices, side), triples
    assert_all_near(results, [scores, best.values, best.values[..., 0]])
    assert_all_near([model(anchors[1, 2], relations[1, 2], side)], [scores[1, 2]])


def test_ids_of_different_shapes_are_refused():
    model, ids = LinkPredictor(DistMult(), N, 3, 8), torch.zeros(LEADING, dtype=torch.int64)
    with pytest.raises(ValueError, match=r"relations need the anchors' shape \[2, 3\], got \[3\]"):
        model(ids, ids[0])
    with pytest.raises(ValueError, match=r"target must have the queries' leading"):
        model.cross_entropy(ids, ids, ids.T)
    with pytest.raises(ValueError, match=r"relation_ids need the anchors' shape \[2, 3\], got \[3, 2\]"):
        model.decoder.query_ids(*model.tables(), ids, ids.T)


def test_a_query_map_that_was_written_for_matrices_takes_leading_dimensions():
    class Joined(kgscore.Decoder):
        def __init__(self):
            super().__init__()
            self.network = nn.Sequential(nn.BatchNorm1d(16), nn.Linear(16, 8))

        def tail_query(self, head, relation):
            return self.network(torch.cat([head, relation], 1).view(-1, 16))

    model, anchors, relations = LinkPredictor(Joined(), N, 3, 8), torch.randint(N, LEADING), torch.randint(3, LEADING)
    expected = model(anchors.flatten(), relations.flatten()).unflatten(0, LEADING)
    by_ids = model.decoder.query_ids(*model.tables(), anchors, relations) @ model.entities.weight.T
    assert_all_near([model(anchors, relations), by_ids], [expected] * 2)


@pytest.mark.parametrize("ignore_index", [-100, 0])
def test_a_sampled_step_on_padded_sequences(one_per_device, ignore_index):
    decoder, (target, weights, mask), negatives = (
        ComplEx(),
        labels(ignore_index),
        SharedNegatives(torch.rand(N) / 9, 3, 4),
    )
    anchors, kinds, tables = torch.randint(N, LEADING), torch.randint(3, LEADING), list(torch.randn(2, N, 8))
    seed = torch.Generator(target.device).manual_seed
    ids, places, bias = negatives.draw(target, seed(1), ignore_index=ignore_index)
    assert torch.equal(ids.unique(), negatives.draw(target[target != ignore_index], seed(1))[0].unique())

    def on_candidates(entities, relations):
        queries = decoder.query_ids(entities, relations, anchors, kinds, sparse_grad=True)
        return kgscore.cross_entropy(queries, functional.embedding(ids, entities), places, weights=weights, bias=bias)

    def with_exclusions(entities, relations):
        options = {"among": ids, "bias": negatives.corrections, "exclude": sets_of(mask), "ignore_index": ignore_index}
        return decoder.cross_entropy(entities[anchors], relations[kinds], entities, target, weights=weights, **options)

    undrawn = ~torch.isin(torch.arange(N), ids)
    for fused, excluded in ((on_candidates, undrawn), (with_exclusions, undrawn | mask)):

        def plain(entities, relations, excluded=excluded):
            scores = all_scores(decoder, entities[anchors], relations[kinds], entities) + negatives.corrections
            return torch_loss(scores, target, weights, excluded, ignore_index=ignore_index)

        assert_all_near(value_and_gradients(fused, tables), value_and_gradients(plain, tables))
    with pytest.raises(ValueError, match="ignore_index needs one target id"):
        negatives.draw(sets_of(mask), ignore_index=ignore_index)


@pytest.mark.tracing
def test_a_compiled_model():
    model, (target, weights, mask) = LinkPredictor(RotatE(margin=1.0), N, 3, 8), labels()
    anchors, relations, exclude = torch.randint(N, LEADING), torch.randint(3, LEADING), sets_of(mask)

    def loss():
        queries = model.decoder.query_ids(*model.tables(), anchors, relations)
        return model.cross_entropy(anchors, relations, target, weights=weights, exclude=exclude) + queries.sin().sum()

    compiled = torch.compile(loss, fullgraph=True, backend="aot_eager")
    assert_all_near(*(torch.autograd.grad(run(), list(model.parameters())) for run in (compiled, loss)))
