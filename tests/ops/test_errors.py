import pytest
import torch

import kgscore
from kgscore import Answers

from ..marks import only_if
from ..support import answers_of

pytestmark = pytest.mark.usefixtures("backend")

TAKES_IDS = {
    "bce_loss": ("answers", lambda q, e, ids: kgscore.bce_loss(q, e, answers_of(*ids[:, None].tolist()))),
    "cross_entropy": ("target", kgscore.cross_entropy),
    "soft_cross_entropy": ("target", lambda q, e, ids: kgscore.cross_entropy(q, e, answers_of(*ids[:, None].tolist()))),
    "rank": ("target", kgscore.rank),
    "filter": ("exclude", lambda q, e, ids: kgscore.rank(q, e, ids * 0, exclude=answers_of(*ids[:, None].tolist()))),
    "topk": ("exclude", lambda q, e, ids: kgscore.topk(q, e, 1, exclude=answers_of(*ids[:, None].tolist()))),
}


@pytest.mark.parametrize("bad", [5, -1, -99, 2**40])
@pytest.mark.parametrize("op", TAKES_IDS)
def test_an_id_out_of_range(id_errors, op, bad):
    name, call = TAKES_IDS[op]
    with pytest.raises(IndexError, match=rf"{name} holds the id {bad}, outside \[0, 5\)"):
        call(torch.ones(2, 3), torch.ones(5, 3), torch.tensor([1, bad]))


@pytest.mark.parametrize("bad", [5, -1])
@pytest.mark.parametrize("op", TAKES_IDS)
@only_if(lambda backend: backend == "cuda-host")  # a card does not survive one
def test_an_id_out_of_range_is_a_device_assertion(backend, op, bad):
    with pytest.raises(RuntimeError, match="device-side assert"):
        TAKES_IDS[op][1](torch.ones(2, 3), torch.ones(5, 3), torch.tensor([1, bad]))


@pytest.mark.parametrize(
    ("starts", "ends", "ids", "message"),
    [
        ([0], [3], [0, 1], "starts <= ends <= 2"),
        ([-1], [1], [0, 1], "starts <= ends"),
        ([2], [1], [0, 1], "starts <= ends"),
        ([0], [2], [3, 1], "once, ascending"),
        ([0], [2], [1, 1], "once, ascending"),
    ],
)
def test_answers_put_together_wrongly(id_errors, starts, ends, ids, message):
    with pytest.raises(ValueError, match=message):
        kgscore.bce_loss(torch.ones(1, 3), torch.ones(5, 3), Answers(*map(torch.tensor, (starts, ends, ids))))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda q, e, t: kgscore.score(q, e[:, :2]), ValueError, "queries have width 3 but entities have width 2"),
        (lambda q, e, t: kgscore.score(q[0, 0], e), ValueError, r"queries must have shape \[..., d\], got \[\]"),
        (lambda q, e, t: kgscore.score(q, e.long()), TypeError, "entities must be float32.*got torch.int64"),
        (lambda q, e, t: kgscore.score(q, torch.nn.Embedding(5, 3)), TypeError, "entities must be a tensor"),
        (lambda q, e, t: kgscore.score(q, e.to_sparse()), TypeError, "entities must be a dense tensor"),
        (lambda q, e, t: kgscore.score(q, e.to("meta")), ValueError, "entities must be on the device of queries.*meta"),
        (lambda q, e, t: kgscore.score(q, e[:1].expand(2**32, 3)), ValueError, "at most 4294967295 rows"),
        (lambda q, e, t: kgscore.score(q, e, metric="cos"), ValueError, "metric must be one of.*got 'cos'"),
        (lambda q, e, t: kgscore.score(q, e, activation="relu"), ValueError, "activation must be one of"),
        (
            lambda q, e, t: kgscore.score(q, e, bias=q[0]),
            ValueError,
            r"bias must have one entry per entity \(5\), got 3",
        ),
        (lambda q, e, t: kgscore.score(q, e, bias="1"), TypeError, "bias must be None, a number or a tensor"),
        (lambda q, e, t: kgscore.bce_loss(q, e, q @ e.T), TypeError, "answers must be Answers.*from_dense"),
        (lambda q, e, t: kgscore.bce_loss(q, e, answers_of([0])), ValueError, r"one entry per query \(2\), got 1"),
        (lambda q, e, t: kgscore.cross_entropy(q, e, t.float()), TypeError, "target must hold integer ids"),
        (lambda q, e, t: kgscore.cross_entropy(q, e, t, label_smoothing=2), ValueError, "between 0 and 1, got 2"),
        (lambda q, e, t: kgscore.cross_entropy(q, e, t, reduction="avg"), ValueError, "reduction must be one of"),
        (lambda q, e, t: kgscore.rank(q, e, t.to("meta")), ValueError, "target must be on the device of queries"),
        (lambda q, e, t: kgscore.rank(q, e, t, ties="best"), ValueError, "ties must be one of"),
        (lambda q, e, t: kgscore.topk(q, e, -1), ValueError, "k must be at least 0, got -1"),
        (lambda q, e, t: kgscore.topk(q, e, 2.0), TypeError, "k must be an integer, got float"),
    ],
)
def test_a_bad_argument_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call(torch.ones(2, 3), torch.ones(5, 3), torch.tensor([0, 1]))
