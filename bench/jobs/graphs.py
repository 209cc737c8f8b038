"""The graph jobs, on symmetrised training graphs with self-loops, and `score_candidates`."""

import warnings
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import kgscore
from kgscore.workflow.training.recipe import training_graph

from ..harness.data import dataset
from ..harness.job import OURS, Call, Job, Setting, Unavailable, compiled, optional
from ..harness.memory import require_bytes
from . import one_to_n

SHAPES = [
    *((name, width) for name in ("FB15k-237", "WN18RR") for width in (16, 72, 200, 512)),
    *(("power-law", width) for width in (16, 128, 512)),
]


def power_law_edges(num_nodes: int = 500_000, num_edges: int = 10_000_000) -> Tensor:
    """Both ends are drawn from one heavy-tailed distribution, whose largest hub has about 125,000 edges."""
    generator = torch.Generator().manual_seed(0)
    ranks = (torch.rand(2, num_edges, dtype=torch.float64, generator=generator) ** 3 * num_nodes).long()
    return torch.randperm(num_nodes, generator=generator)[ranks]


@lru_cache(maxsize=1)
def graph_named(name: str, device: str) -> kgscore.Graph:
    if name == "power-law":
        return kgscore.Graph(power_law_edges().to(device), 500_000, self_loops=True)
    return training_graph(dataset(name)).to(device)


class Inputs:
    def __init__(self, setting: Setting) -> None:
        (name, self.width), self.dtype, self.device = setting
        self.graph = graph_named(name, self.device)
        torch.manual_seed(0)
        self.x, self.upstream = torch.randn(2, self.graph.num_nodes, self.width, device=self.device).to(self.dtype)


Aggregation = Callable[[Tensor], Tensor]


def torch_csr(inputs: Inputs) -> Aggregation:
    if inputs.device == "cpu" and inputs.dtype != torch.float32:
        raise Unavailable("float32 only")
    offsets, neighbours, _, factors = inputs.graph.incoming
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that the layout is in beta
        matrix = torch.sparse_csr_tensor(offsets.int(), neighbours, factors.to(inputs.dtype), (len(inputs.x),) * 2)
    return lambda x: matrix @ x


def embedding_bag(inputs: Inputs) -> Aggregation:
    offsets, neighbours, _, factors = inputs.graph.incoming
    offsets, factors = offsets.int(), factors.to(inputs.dtype)
    return lambda x: F.embedding_bag(
        neighbours, x, offsets, mode="sum", per_sample_weights=factors, include_last_offset=True
    )


def ours(inputs: Inputs) -> Aggregation:
    return lambda x: kgscore.aggregate(inputs.graph, x)


def forward(make: Callable[[Inputs], Aggregation]) -> Callable[[Inputs], Call]:
    def contender(inputs: Inputs) -> Call:
        function = make(inputs)
        return lambda: (function(inputs.x),)

    return contender


def step(make: Callable[[Inputs], Aggregation]) -> Callable[[Inputs], Call]:
    def contender(inputs: Inputs) -> Call:
        function, x = make(inputs), inputs.x.detach().requires_grad_()
        leaves = [x, *getattr(function, "parameters", ())]

        def call() -> tuple[Tensor, ...]:
            out = function(x)
            return out.detach(), *torch.autograd.grad(out, leaves, inputs.upstream)

        return call

    return contender


def gcn_conv(module: str) -> Callable[[Inputs], Aggregation]:
    def make(inputs: Inputs) -> Aggregation:
        edges = torch.stack([inputs.graph.sources, inputs.graph.targets]).long()
        require_bytes(4 * edges.shape[1] * inputs.x[0].nbytes, inputs.device)
        torch.manual_seed(1)
        layer = optional(module).GCNConv(inputs.width, inputs.width, cached=True).to(inputs.device, inputs.dtype)

        def function(x: Tensor) -> Tensor:
            return layer(x, edges)

        function.parameters = list(layer.parameters())
        return function

    return make


def copy_features(inputs: Inputs) -> Call:
    """Reading x and writing the result once each: the limit if every further read of a row hit the cache."""
    out = torch.empty_like(inputs.x)
    return lambda: out.copy_(inputs.x)


def layer_product(inputs: Inputs) -> Call:
    out, weight = torch.empty_like(inputs.x), inputs.x.new_ones(inputs.width, inputs.width)
    return lambda: torch.mm(inputs.x, weight, out=out)


class CandidateInputs(one_to_n.Inputs):
    def __init__(self, setting: Setting) -> None:
        super().__init__(setting._replace(shape=setting.shape[:3]))
        self.candidates = torch.randint(self.n, (self.b, setting.shape[3]), device=self.device)
        self.first = torch.zeros_like(self.target)


def candidates_job(metric: str) -> Job:
    def gathered(x: Any, q: Tensor, e: Tensor) -> Tensor:
        rows = F.embedding(x.candidates, e)
        scores = torch.bmm(rows, q[..., None])[..., 0] if metric == "dot" else -(q[:, None] - rows).abs().sum(-1)
        return F.cross_entropy(scores, x.first)

    def fused(x: Any, q: Tensor, e: Tensor) -> Tensor:
        return F.cross_entropy(kgscore.score_candidates(q, e, x.candidates, metric=metric), x.first)

    contenders = {
        "eager": one_to_n.step(gathered),
        "compiled": one_to_n.step(gathered, 0, compiled),
        OURS: one_to_n.step(fused),
    }
    shapes = [(128, 14541, 200, 256), (1024, 14541, 200, 256)]
    return Job(
        f"{metric}_candidates_step",
        "B,N,d,K",
        shapes,
        CandidateInputs,
        contenders,
        check=one_to_n.same_loss_and_gradients,
    )


def rotate_job() -> Job:
    """RotatE's usual step: the first candidate is the true tail, and the rest are sampled negatives."""

    def loss(scores: Tensor) -> Tensor:
        return kgscore.self_adversarial_loss(scores[:, 0], scores[:, 1:])

    def gathered(x: Any, q: Tensor, e: Tensor) -> Tensor:
        real, imaginary = (q[:, None] - F.embedding(x.candidates, e)).chunk(2, -1)
        return loss(x.d**0.75 - (real.square() + imaginary.square() + 1e-30).sqrt().sum(-1))

    def fused(x: Any, q: Tensor, e: Tensor) -> Tensor:
        return loss(x.d**0.75 + kgscore.score_candidates(q, e, x.candidates, metric="modulus"))

    contenders = {
        "eager": one_to_n.in_halves(one_to_n.step(gathered)),
        "compiled": one_to_n.in_halves(one_to_n.step(gathered, 0, compiled)),
        OURS: one_to_n.step(fused),
    }
    shapes = [(128, 14541, 200, 257), (1024, 14541, 200, 257), (512, 40943, 500, 257)]
    return Job(
        "modulus_candidates_step", "B,N,d,K", shapes, CandidateInputs, contenders, check=one_to_n.same_in_any_layout
    )


AGGREGATIONS = {"torch CSR": torch_csr, "embedding_bag": embedding_bag, OURS: ours}
LAYERS = {"PyG": gcn_conv("torch_geometric.nn"), OURS: gcn_conv("kgscore.compat.pyg")}
JOBS = [
    Job(
        "aggregate",
        "graph,d",
        SHAPES,
        Inputs,
        {name: forward(make) for name, make in AGGREGATIONS.items()},
        copy_features,
    ),
    Job(
        "aggregate_step",
        "graph,d",
        SHAPES,
        Inputs,
        {name: step(make) for name, make in AGGREGATIONS.items()},
        copy_features,
        2,
    ),
    Job(
        "gcn_layer_step",
        "graph,d",
        [("FB15k-237", 200), ("WN18RR", 72), ("Kinship", 200), ("Kinship", 16)],
        Inputs,
        {name: step(make) for name, make in LAYERS.items()},
        layer_product,
        3,
    ),
    candidates_job("dot"),
    candidates_job("l1"),
    rotate_job(),
]
