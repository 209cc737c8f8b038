"""docs/porting.md: its code runs, and its warning about saturation, on which the PyKEEN adapter relies, holds."""

import re
from pathlib import Path

import pytest
import torch

import kgscore
from kgscore.compat.pykeen.losses import saturates

from ..support import answers_of


def test_the_code_runs():
    page, names = (Path(__file__).parents[2] / "docs" / "porting.md").read_text(), {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), names)
    (names["loss"] + names["sampled_loss"]).backward()
    assert names["bias"].grad.any() and names["entities"].weight.grad.isfinite().all()
    logits, target = names["states"] @ names["items"].weight.T, names["history"][:, 1:]
    expected = torch.nn.functional.cross_entropy(logits.flatten(0, 1), target.flatten(), ignore_index=0)
    torch.testing.assert_close(names["next_item_loss"], expected)
    assert not (names["recommended"][:, :, None] == names["history"][:, None]).any() and names["recommended"].all()
    assert len(names["ranks"]) == 2 * len(names["test"])


@pytest.mark.parametrize(
    ("logit", "label", "cost", "slope"),
    [(15.9, 0, 15.9, 1), (16.7, 0, 100, 0), (-26.9, 1, 26.9, -1), (-28.63, 1, 28.63, -0.368), (-89, 1, 100, 0)],
)
def test_where_a_sigmoid_saturates(logit, label, cost, slope):
    x = torch.tensor([[float(logit)]], requires_grad=True)
    original = torch.nn.BCELoss()(x.sigmoid(), torch.full_like(x, label))
    assert (original.item(), torch.autograd.grad(original, x)[0].item()) == pytest.approx((cost, slope), rel=0.01)
    ours = kgscore.bce_loss(x, torch.ones(1, 1), answers_of([0] * label))
    assert (ours.item(), torch.autograd.grad(ours, x)[0].item()) == pytest.approx((abs(logit), 1 - 2 * label), rel=1e-5)
    assert saturates(x) == (abs(slope) != 1)
