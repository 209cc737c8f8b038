"""The graph that docs/relational.md gives for the weights of CompGCN's original code."""

import re
from pathlib import Path

import pytest
import torch
from torch.fft import irfft, rfft

import kgscore

from ..support import assert_near

COMPOSITIONS = {"mult": torch.mul, "sub": torch.sub, "corr": lambda x, z: irfft(rfft(x).conj() * rfft(z))}


@pytest.mark.parametrize("composition", COMPOSITIONS)
def test_the_documented_graph_gives_the_original_layer(composition):
    x, relations = torch.randn(12, 6), torch.randn(2 * 3, 6)
    edge_index, types = torch.randint(12, (2, 20)), torch.arange(20) % 3
    model = kgscore.CompGCN([6, 4], 3, composition=composition, bias=False, batch_norm=False, activation=None)
    layer, compose = model.layers[0], COMPOSITIONS[composition]

    def term(receivers, senders, rows, weight):
        scales = receivers.bincount(minlength=12).float().rsqrt().nan_to_num(posinf=0)
        messages = (scales[receivers] * scales[senders])[:, None] * (compose(x[senders], relations[rows]) @ weight)
        return torch.zeros(12, 4).index_add(0, receivers, messages)

    (heads, tails), (w_loop, w_in, w_out) = edge_index, layer.weights
    total = compose(x, layer.loop) @ w_loop + term(heads, tails, types, w_in) + term(tails, heads, types + 3, w_out)
    page = (Path(__file__).parents[2] / "docs" / "relational.md").read_text(encoding="utf-8")
    code = re.search(r"malllabiisc/CompGCN \| `(.*?)`", page)[1]
    graph = eval(code, {"Graph": kgscore.Graph, "edge_index": edge_index, "V": 12, "types": types})
    assert_near(model(x, relations, graph)[0], total / 3)
