"""Relational aggregation, on training graphs with their inverse edges, and layers of CompGCN and R-GCN.

A shape is a graph, the items of a batch and each item's width. The limit is plain `aggregate` on the same edges and the
same total width, so a share of 77% means 1.3 times its time.
"""

from collections.abc import Callable
from functools import lru_cache, partial
from itertools import cycle
from typing import Any

import torch
from torch import Tensor

import kgscore

from ..harness.data import dataset
from ..harness.job import OURS, Call, Job, Setting, Unavailable, compiled, optional
from ..harness.memory import require_bytes
from .graphs import power_law_edges

SHAPES = [
    *((name, *sizes) for name in ("FB15k-237", "WN18RR") for sizes in ((1, 32), (1, 200), (8, 64), (64, 64))),
    ("power-law", 1, 32),
    ("power-law", 2, 64),
]
# Beyond this many bytes of messages, eager PyTorch takes ten seconds or more.
MOST_EAGER_BYTES = 5e8


@lru_cache(maxsize=1)
def typed_graph(name: str, device: str, inverses: bool = True) -> kgscore.Graph:
    if name == "power-law":  # whose first relation has half the edges
        edges, nodes, count = power_law_edges(200_000, 2_000_000), 200_000, 256
        types = (torch.rand(edges.shape[1], generator=torch.Generator().manual_seed(0)) ** 8 * count).long()
    else:
        data = dataset(name)
        edges, types, nodes, count = data.train[:, ::2].T, data.train[:, 1], len(data.entities), len(data.relations)
        if inverses:
            edges, types, count = torch.cat([edges, edges.flip(0)], 1), torch.cat([types, types + count]), 2 * count
    norm = "none" if inverses else "both"
    return kgscore.Graph(edges, nodes, norm=norm, edge_type=types, num_relations=count).to(device)


class Inputs:
    def __init__(self, setting: Setting) -> None:
        (name, items, width), dtype, self.device = setting
        self.graph = typed_graph(name, self.device)
        torch.manual_seed(0)
        self.x, self.relations, self.upstream = (
            torch.randn(items, rows, width, device=self.device, dtype=dtype)
            for rows in (self.graph.num_nodes, self.graph.num_relations, self.graph.num_nodes)
        )


Layer = Callable[[Tensor, Tensor], Tensor]


def scattering(inputs: Inputs, wrap: Callable[..., Any] = lambda f: f) -> Layer:
    """On edges that are sorted by their target, which is PyTorch's best case."""
    graph = inputs.graph
    sources, targets, types = (
        graph.incoming.arranged(ids).long() for ids in (graph.sources, graph.targets, graph.types.of_edges)
    )
    return wrap(
        lambda x, r: torch.zeros_like(x).index_add_(1, targets, x.index_select(1, sources) * r.index_select(1, types))
    )


def eager(inputs: Inputs) -> Layer:
    needed = inputs.graph.num_edges * inputs.x[:, 0].nbytes
    require_bytes(5 * needed, inputs.device)
    if inputs.device == "cpu" and needed > MOST_EAGER_BYTES:
        raise Unavailable("too slow")
    return scattering(inputs)


def ours(inputs: Inputs) -> Layer:
    return lambda x, relations: kgscore.aggregate(inputs.graph, x, relations=relations)


def calling(make: Callable[[Inputs], Layer], backward: bool) -> Callable[[Inputs], Call]:
    def contender(inputs: Inputs) -> Call:
        layer, leaves = make(inputs), [rows.detach().requires_grad_(backward) for rows in (inputs.x, inputs.relations)]

        def call() -> tuple[Tensor, ...]:
            out = layer(*leaves)
            return (out.detach(), *torch.autograd.grad(out, leaves, inputs.upstream)) if backward else (out,)

        return call

    return contender


def on_one_thread(contender: Callable[[Inputs], Call]) -> Callable[[Inputs], Call]:
    """On several threads the compiler adds atomically, which costs far more than the threads gain."""

    def alone(inputs: Inputs) -> Call:
        call, threads = contender(inputs), torch.get_num_threads()

        def call_alone() -> Any:
            torch.set_num_threads(1)
            try:
                return call()
            finally:
                torch.set_num_threads(threads)

        return call_alone

    return alone


def plain(backward: bool) -> Callable[[Inputs], Call]:
    def limit(inputs: Inputs) -> Call:
        x, upstream = (rows.transpose(0, 1).flatten(1).detach() for rows in (inputs.x, inputs.upstream))
        x.requires_grad_(backward)
        if backward:
            return lambda: torch.autograd.grad(kgscore.aggregate(inputs.graph, x), x, upstream)
        return lambda: kgscore.aggregate(inputs.graph, x)

    return limit


def relational_job(name: str, backward: bool) -> Job:
    def compiled_peer(inputs: Inputs) -> Layer:
        return scattering(inputs, compiled)

    def on_all_threads(inputs: Inputs) -> Layer:
        if inputs.device == "cpu" and inputs.x[:, 0].numel() > 32:
            raise Unavailable("too slow")
        return compiled_peer(inputs)

    contenders = {
        "compiled, one thread": on_one_thread(calling(compiled_peer, backward)),
        "compiled": calling(on_all_threads, backward),
        "eager": calling(eager, backward),
        OURS: calling(ours, backward),
    }
    return Job(name, "graph,B,d", SHAPES, Inputs, contenders, plain(backward))


def pykeen_layer(model: kgscore.CompGCN, graph: kgscore.Graph) -> tuple[Callable[..., Any], list[Tensor]]:
    """PyKEEN's layer with the model's first weights, as a function of kgscore's two tables; and its own weights."""
    ours = model.layers[0]
    names = {"mult": "multiplication", "sub": "subtraction", "corr": "circularcorrelation"}
    layer = optional("pykeen.nn.representation").CompGCNLayer(
        *ours.weights[0].shape, composition=names[ours.composition], activation="tanh"
    )
    layer = layer.to(ours.loop.device).train(model.training)
    weights = [layer.w_loop, layer.w_fwd, layer.w_bwd, layer.self_loop, layer.w_rel.weight]
    with torch.no_grad():
        for theirs, own in zip(
            [*weights, layer.bias.bias], [*ours.weights, ours.loop, ours.relation_map.weight, ours.bias], strict=True
        ):
            theirs.copy_(own)
    edges, types = torch.stack([graph.sources, graph.targets]).long(), graph.types.of_edges.long()

    def function(x: Tensor, relations: Tensor) -> tuple[Tensor, Tensor]:
        # PyKEEN keeps each inverse right after its relation.
        x, relations = layer(x, relations.unflatten(0, (2, -1)).transpose(0, 1).flatten(0, 1), edges, types)
        return x, relations.unflatten(0, (-1, 2)).transpose(0, 1).flatten(0, 1)

    return function, weights


class LayerInputs:
    def __init__(self, setting: Setting) -> None:
        (name, composition, width), _, device = setting
        self.graph = typed_graph(name, device, False)
        torch.manual_seed(0)
        self.model = kgscore.CompGCN([width, width], self.graph.num_relations, composition=composition).to(device)
        sizes = self.graph.num_nodes, 2 * self.graph.num_relations
        self.leaves = [torch.randn(rows, width, device=device, requires_grad=True) for rows in sizes]
        self.upstream = [torch.randn_like(leaf) for leaf in self.leaves]

    def step(self, function: Callable[..., Any], weights: list[Tensor]) -> Call:
        """The loop's gradient is not checked. Under "sub" the batch norm makes it 0, and what is left is rounding."""

        def call() -> list[Tensor]:
            gradients = torch.autograd.grad(function(*self.leaves), [*self.leaves, *weights], self.upstream)
            return [gradient for gradient in gradients if len(gradient) > 1]

        return call


def own_layer_step(x: LayerInputs) -> Call:
    layer = x.model.layers[0]
    return x.step(lambda *rows: x.model(*rows, x.graph), [*layer.weights, layer.loop, layer.relation_map.weight])


def rgcn_step(layer: torch.nn.Module, x: Tensor, edges: Tensor, types: Tensor) -> tuple[Tensor, ...]:
    out = layer(x, edges, types)
    return out.detach(), *torch.autograd.grad(out, [x, *layer.parameters()], x.detach())


def rgcn_layer(module: str, name: str, width: int, relations: int, form: str, count: int) -> torch.nn.Module:
    torch.manual_seed(1)
    return getattr(optional(module), name)(width, width, relations, **({f"num_{form}": count} if count else {}))


def rgcn_on_a_graph(module: str, name: str, setting: Setting) -> Call:
    (graph_name, form, count, width), _, device = setting
    graph = typed_graph(graph_name, device)
    if module == PYG:  # it keeps a matrix and its gradient for each edge, or the features once for each relation
        matrix = width * width // (count if form == "blocks" else 1)
        per_edge, per_relation = 9 * (matrix + graph.num_relations), 4 * (graph.num_nodes * width + 3 * matrix)
        is_fast = name == "FastRGCNConv"
        require_bytes(graph.num_edges * per_edge if is_fast else 1.2 * graph.num_relations * per_relation, device)
    layer = rgcn_layer(module, name, width, graph.num_relations, form, count).to(device)
    x = torch.randn(graph.num_nodes, width, device=device, requires_grad=True)
    return partial(rgcn_step, layer, x, torch.stack([graph.sources, graph.targets]).long(), graph.types.of_edges.long())


def rgcn_on_new_edges(module: str, setting: Setting) -> Call:
    """A step with other edges at every call, as under neighbour sampling or edge dropout."""
    (name, nodes, edges, relations, width, blocks), _, device = setting
    layer = rgcn_layer(module, name, width, relations, "blocks", blocks if blocks > 1 else 0).to(device)
    x = torch.randn(nodes, width, device=device, requires_grad=True)
    ends, types = (
        torch.randint(nodes, (4, 2, edges), device=device),
        torch.randint(relations, (4, edges), device=device),
    )
    graphs = cycle(zip(ends, types, strict=True))
    layer(x, ends[0].flip(0), types[0])  # a layer always sorts its first graph
    return lambda: rgcn_step(layer, x, *next(graphs))


PYG, DROP_IN = "torch_geometric.nn", "kgscore.compat.pyg"
RGCN_SHAPES = [
    (graph, *weights, width)
    for graph in ("FB15k-237", "WN18RR")
    for width in (100, 500)
    for weights in (("bases", 30), ("blocks", width // 5))
]
NEW_EDGE_SHAPES = [
    (30, 100, 4, 16, 1),
    (2000, 30_000, 4, 16, 1),
    (2000, 10_000, 40, 32, 1),
    (2000, 10_000, 40, 100, 20),
]
JOBS = [
    Job(
        "rgcn_layer_step",
        "graph,form,count,d",
        RGCN_SHAPES,
        lambda setting: setting,
        {name: partial(rgcn_on_a_graph, PYG, name) for name in ("FastRGCNConv", "RGCNConv")}
        | {OURS: partial(rgcn_on_a_graph, DROP_IN, "RGCNConv")},
        slow_shapes=tuple(RGCN_SHAPES),
    ),
    Job(
        "rgcn_new_edges",
        "layer,V,E,R,d,blocks",
        [(name, *shape) for name in ("RGCNConv", "FastRGCNConv") for shape in NEW_EDGE_SHAPES],
        lambda setting: setting,
        {"PyG": partial(rgcn_on_new_edges, PYG), OURS: partial(rgcn_on_new_edges, DROP_IN)},
    ),
    relational_job("relational", False),
    relational_job("relational_step", True),
    Job(
        "compgcn_layer_step",
        "graph,composition,d",
        [("FB15k-237", composition, 200) for composition in ("mult", "sub", "corr")],
        LayerInputs,
        {"PyKEEN": lambda x: x.step(*pykeen_layer(x.model, x.graph)), OURS: own_layer_step},
    ),
]
