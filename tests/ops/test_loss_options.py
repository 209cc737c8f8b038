"""`ignore_index`, `weights`, `exclude` and leading axes, against torch's own losses."""

from itertools import product

import pytest
import torch
import torch.nn.functional as F

import kgscore
from kgscore import Answers

from ..marks import on_cpu
from ..support import (
    METRICS,
    PLAIN_SCORES,
    answers_of,
    assert_near,
    random_answers,
    random_operands,
    threads,
    value_and_gradients,
    workspace,
)

pytestmark = pytest.mark.usefixtures("backend")
REDUCTIONS = ["mean", "sum", "none"]


def reduce(losses, weights, reduction, terms=1):
    losses = torch.where(weights == 0, 0, weights * losses)
    return {"none": losses, "sum": losses.sum(), "mean": losses.sum() / weights.sum() / terms}[reduction]


def torch_cross_entropy(logits, target, ignore_index=-100, weights=None, exclude=None, **options):
    """Torch's loss, a query at a time on the columns that are not masked for it."""
    if weights is None and exclude is None and logits.isfinite().all():
        return F.cross_entropy(logits, target, ignore_index=ignore_index, **options)
    counts, reduction = target != ignore_index, options.pop("reduction", "mean")
    is_target = torch.arange(logits.shape[1]) == target[:, None]
    kept = logits.isfinite() & (True if exclude is None else is_target | ~exclude.to_dense(logits.shape[1]))
    losses = [
        F.cross_entropy(row[keep], hit[keep].nonzero()[0, 0], reduction="sum", label_smoothing=0)
        if count
        else row[keep].sum() * 0
        for row, keep, hit, count in zip(logits, kept, is_target, counts, strict=True)
    ]
    # Each entity's share of the smoothing is e / N, and a masked one's is dropped.
    smoothing = options.get("label_smoothing", 0)
    spread = -logits.masked_fill(~kept, -torch.inf).log_softmax(1).masked_fill(~kept, 0).mean(1)
    losses = (1 - smoothing) * torch.stack(losses) + smoothing * spread
    return reduce(losses, counts * (1.0 if weights is None else weights.double()), reduction)


def assert_same_step(ours, theirs, inputs, tolerance=2e-5):
    with torch.no_grad():
        plain = ours(*inputs)
    upstream = torch.randn(plain.shape)
    expected = value_and_gradients(theirs, [tensor.double() for tensor in inputs], upstream)
    actual = value_and_gradients(ours, inputs, upstream)
    for result, exact in zip((plain, *actual), (expected[0], *expected), strict=True):
        assert_near(result, exact, tolerance)


def random_weights(count):
    return torch.rand(count).mul(30).masked_fill(torch.arange(count) % 5 == 3, 0)


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("precision", [None, torch.bfloat16, torch.float16, torch.float64])
def test_every_combination_gives_the_cross_entropy_of_torch(reduction, precision):
    inputs = random_operands(19, 70, 12, torch.float64 if precision == torch.float64 else torch.float32)
    casts = precision in (torch.bfloat16, torch.float16)
    choices = [None, -100, 7], [None, random_weights(19)], [None, random_answers(19, 70)], [0, 0.2], [False, True]
    for ignored, weights, exclude, smoothing, masks in product(*choices):
        target, bias = torch.randint(0, 35, (19,)) * 2, inputs[2].clone()
        options = {"weights": weights, "exclude": exclude, "label_smoothing": smoothing, "reduction": reduction}
        if ignored is not None:
            target[torch.rand(19) < 0.4], options["ignore_index"] = ignored, ignored
        if masks:
            bias[1::6] = -torch.inf

        def ours(q, e, b, target=target, options=options):
            with torch.autocast(q.device.type, precision if casts else torch.bfloat16, enabled=casts):
                return kgscore.cross_entropy(q, e, target, bias=b, **options)

        def theirs(q, e, b, target=target, options=options):
            return torch_cross_entropy(q @ e.T + b, target, **options)

        assert_same_step(ours, theirs, [*inputs[:2], bias], 2 * torch.finfo(precision).eps if casts else 2e-5)


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("limit", [None, 60_000])
@pytest.mark.parametrize("shape", [(3, 600), (150, 300), (700, 9)])
def test_the_options_hold_across_tiles_threads_and_chunks(shape, limit, metric):
    inputs, answers = random_operands(*shape, 6), random_answers(*shape)
    target = torch.randint(shape[1], shape[:1]).masked_fill(torch.arange(shape[0]) % 3 == 1, -100)
    weights, exclude = random_weights(shape[0]), Answers.from_dense(torch.rand(shape) < 0.3)
    labels = answers.to_dense(shape[1])
    hidden = exclude.to_dense(shape[1]) & ~labels

    def logits(q, e, b):
        return PLAIN_SCORES[metric](q[:, None], e) + b

    def bce(q, e, b):
        terms = F.binary_cross_entropy_with_logits(logits(q, e, b), labels.double(), reduction="none")
        return reduce(terms.masked_fill(hidden, 0).sum(1), weights.double(), "mean", shape[1])

    def soft(q, e, b):
        shares = labels / labels.sum(1, keepdim=True).clamp(min=1)
        logarithms = logits(q, e, b).masked_fill(hidden, -1e9).log_softmax(1)
        return reduce(-(shares * logarithms).sum(1), weights.double(), "mean")

    both = {"weights": weights, "exclude": exclude}
    cases = [
        (kgscore.cross_entropy, target, {}, lambda *x: F.cross_entropy(logits(*x), target)),
        (kgscore.cross_entropy, target, both, lambda *x: torch_cross_entropy(logits(*x), target, **both)),
        (kgscore.cross_entropy, answers, both, soft),
        (kgscore.bce_loss, answers, both, bce),
    ]
    with workspace(limit), threads(3):
        for op, ids, options, theirs in cases:
            ours = lambda q, e, b: op(q, e, ids, bias=b, metric=metric, **options)  # noqa: B023, E731
            assert_same_step(ours, theirs, inputs, 5e-5)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_16_bit_table_gets_the_mean_over_the_queries_that_count(dtype):
    inputs, target = random_operands(40, 90, 16, dtype)[:2], torch.randint(90, (40,))
    target[::3] = -100
    for limit in (None, 8000):  # the smaller leaves the gradients to the backward pass
        with workspace(limit):
            ours, theirs = (
                (lambda q, e: kgscore.cross_entropy(q, e, target)),
                lambda q, e: F.cross_entropy(q @ e.T, target),
            )
            assert_same_step(ours, theirs, inputs, torch.finfo(dtype).eps)


def test_class_weights_are_the_weights_of_the_targets():
    inputs, target, classes = random_operands(9, 20, 4)[:2], torch.randint(20, (9,)), torch.rand(20)
    assert_same_step(
        lambda q, e: kgscore.cross_entropy(q, e, target, weights=classes[target]),
        lambda q, e: F.cross_entropy(q @ e.T, target, weight=classes.double()),
        inputs,
    )


@pytest.mark.parametrize("weights", [False, True])
@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_when_every_query_is_ignored_the_mean_is_nan_and_the_gradients_are_zero(reduction, weights):
    target = torch.full((6,), -100)
    assert_same_step(
        lambda q, e: kgscore.cross_entropy(
            q, e, target, reduction=reduction, weights=torch.rand(6) if weights else None
        ),
        lambda q, e: F.cross_entropy(q @ e.T, target, reduction=reduction),
        random_operands(6, 20, 4)[:2],
    )


def test_a_weight_of_zero_silences_a_masked_target_and_weights_get_no_gradient():
    (queries, entities, bias), weights = random_operands(2, 5, 4), torch.tensor([0.0, 2.0], requires_grad=True)
    bias[1] = -torch.inf
    loss = kgscore.cross_entropy(queries.requires_grad_(), entities, torch.tensor([1, 2]), bias=bias, weights=weights)
    loss.backward()
    assert_near(loss.detach(), F.cross_entropy(entities @ queries[1].detach() + bias, torch.tensor(2)))
    assert weights.grad is None
    assert not queries.grad[0].any()


@on_cpu
@pytest.mark.usefixtures("native")
def test_an_ignored_query_takes_part_in_no_product():
    (queries, entities, _), target = random_operands(30, 50, 8), torch.randint(50, (30,))
    queries[::2], target[::2] = torch.nan, -100
    loss, d_queries, d_entities = value_and_gradients(
        lambda q, e: kgscore.cross_entropy(q, e, target), [queries, entities]
    )
    alone = value_and_gradients(lambda q, e: kgscore.cross_entropy(q, e, target[1::2]), [queries[1::2], entities])
    for actual, expected in zip((loss, d_queries[1::2], d_entities), alone, strict=True):
        assert_near(actual, expected)
    assert not d_queries[::2].any()


@pytest.mark.parametrize("ignored", [-100, -1, 0, 5])
def test_among_keeps_the_ids_of_the_whole_table(ignored):
    among, target = torch.tensor([2, 5, 8, 11, 13, 17, 19]), torch.tensor([2, ignored, 17, 11])
    places = torch.searchsorted(among, target).masked_fill(target == ignored, -100)
    options = {"among": among, "ignore_index": ignored, "exclude": answers_of([3, 8], [], [17, 19], [])}
    assert_same_step(
        lambda q, e: kgscore.cross_entropy(q, e, target, **options),
        lambda q, e: torch_cross_entropy(q @ e[among].T, places, exclude=answers_of([2], [], [5, 6], [])),
        random_operands(4, 20, 4)[:2],
    )


def test_second_derivatives_see_the_options():
    (queries, entities, _), target = random_operands(6, 20, 4), torch.tensor([1, -100, 3, 3, -100, 0])
    options = {"weights": random_weights(6), "exclude": random_answers(6, 20)}

    def penalty(loss):
        return lambda q, e: torch.autograd.grad(loss(q, e), q, create_graph=True)[0].square().sum()

    ours = value_and_gradients(
        penalty(lambda q, e: kgscore.cross_entropy(q, e, target, **options)), [queries, entities]
    )
    theirs = penalty(lambda q, e: torch_cross_entropy(q @ e.T, target, **options))
    for actual, expected in zip(ours, value_and_gradients(theirs, [queries.double(), entities.double()]), strict=True):
        assert_near(actual, expected)


@pytest.mark.tracing
@pytest.mark.usefixtures("one_per_device")
@pytest.mark.parametrize("uses_all", [False, True])
def test_a_compiled_loss_on_sequences_is_one_graph(uses_all):
    (queries, entities, _), target = random_operands(12, 20, 4), torch.randint(20, (3, 4))
    target[:, 2:] = -100
    weights, exclude = (random_weights(12), random_answers(12, 20)) if uses_all else (None, None)

    def ours(q, e):
        return kgscore.cross_entropy(q, e, target, weights=weights.view(3, 4) if uses_all else None, exclude=exclude)

    assert_same_step(
        torch.compile(ours, fullgraph=True, backend="aot_eager"),
        lambda q, e: torch_cross_entropy(q.flatten(0, 1) @ e.T, target.flatten(), weights=weights, exclude=exclude),
        [queries.view(3, 4, 4), entities],
    )


@pytest.mark.parametrize("leading", [(), (2, 3), (2, 1, 3), (0, 4)])
def test_leading_axes_give_the_results_of_the_flattened_queries(leading):
    count = torch.Size(leading).numel()
    (queries, entities, _), answers = random_operands(count, 20, 4), random_answers(count, 20)
    target, candidates, weights = torch.randint(20, (count,)), torch.randint(20, (count, 5)), torch.rand(count)

    def results(shaped):
        q, options = shaped(queries), {"weights": shaped(weights), "reduction": "none"}
        return [
            kgscore.score(q, entities),
            kgscore.score_candidates(q, entities, shaped(candidates), bias=0.5),
            kgscore.cross_entropy(q, entities, shaped(target), exclude=answers, **options),
            kgscore.bce_loss(q, entities, answers, **options),
            kgscore.rank(q, entities, shaped(target), exclude=answers),
            kgscore.rank(q, entities, shaped(target), ties="bounds").movedim(0, -1),
            *kgscore.topk(q, entities, 3, exclude=answers),
        ]

    def unflatten(tensor):
        return tensor.reshape(leading + tensor.shape[1:])

    for actual, flat in zip(results(unflatten), results(lambda tensor: tensor), strict=True):
        assert torch.equal(actual, unflatten(flat))


@pytest.mark.usefixtures("id_errors")
@pytest.mark.parametrize(
    ("options", "error", "text"),
    [
        ({"target": torch.zeros(3, 2).long()}, ValueError, r"target must have .* \[2, 3\], got \[3, 2\]"),
        ({"target": torch.full((2, 3), -1)}, IndexError, "target holds the id -1"),
        ({"target": torch.full((2, 3), -100), "ignore_index": 0}, IndexError, "target holds the id -100"),
        ({"target": torch.full((2, 3), -1), "among": torch.arange(3)}, IndexError, "target holds the id -1"),
        ({"target": answers_of(*[[0]] * 6), "ignore_index": 0}, ValueError, "ignore_index needs one target id"),
        ({"ignore_index": None}, TypeError, "ignore_index must be an integer"),
        ({"weights": torch.ones(6)}, ValueError, "weights must have the queries' leading axes"),
        ({"weights": 2.0}, TypeError, "weights must be a tensor"),
        ({"exclude": torch.ones(6, 5)}, TypeError, "exclude must be Answers"),
        ({"exclude": answers_of([0], [1])}, ValueError, "exclude must have one entry per query"),
        ({"exclude": answers_of(*[[5]] * 6)}, IndexError, "exclude holds the id 5"),
    ],
)
def test_bad_options_are_named(options, error, text):
    with pytest.raises(error, match=text):
        kgscore.cross_entropy(torch.ones(2, 3, 4), torch.ones(5, 4), **{"target": torch.zeros(2, 3).long(), **options})
