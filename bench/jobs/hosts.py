"""The drop-ins, each through its host's own interface.

The hosts would take hours over a whole graph, so an epoch or an evaluation covers its first `count` pairs or triples,
with the full entity table and the full filter.
"""

from collections.abc import Callable
from functools import partial
from itertools import cycle
from typing import Any

import torch
from torch import Tensor

from kgscore.compat import graph4nlp

from ..harness.data import dataset
from ..harness.job import OURS, Call, Job, Setting, optional

MODELS = ("DistMult", "ComplEx", "TransE")


class Inputs:
    def __init__(self, setting: Setting) -> None:
        (graph, self.model, self.width, self.count), self.device = setting.shape, setting.device
        self.data = dataset(graph)
        self.sizes = len(self.data.entities), len(self.data.relations)


def pykeen_parts(x: Inputs, fused: bool, triples: Tensor) -> tuple[Any, Any]:
    factory = optional("pykeen.triples").CoreTriplesFactory.create(triples, *x.sizes)
    models = optional("kgscore.compat.pykeen" if fused else "pykeen.models")
    model = getattr(models, x.model)(
        triples_factory=factory, embedding_dim=x.width, loss="bcewithlogits", random_seed=1
    )
    return factory, model.to(x.device)


def pykeen_epoch(fused: bool, x: Inputs) -> Call:
    _, pair_of = x.data.train[:, :2].unique(dim=0, return_inverse=True)
    chosen = torch.randperm(int(pair_of.max()) + 1, generator=torch.Generator().manual_seed(0))[: x.count]
    factory, model = pykeen_parts(x, fused, x.data.train[torch.isin(pair_of, chosen)])
    loop_class = optional("kgscore.compat.pykeen" if fused else "pykeen.training").LCWATrainingLoop
    loop = loop_class(model=model, triples_factory=factory, optimizer="adam", automatic_memory_optimization=False)
    # The loop's own steps, without train()'s set-up, which a short epoch would make look large.
    loader = loop._create_training_data_loader(factory, None, batch_size=128, shuffle=False)

    def call() -> tuple[Tensor]:
        model.train()
        total = 0.0
        for batch in loader:
            loop.optimizer.zero_grad()
            size = loop._get_batch_size(batch)
            total += loop._forward_pass(batch, 0, size, size, 0.1, None)
            loop.optimizer.step()
            model.post_parameter_update()
        return (torch.tensor(total),)

    return call


def pykeen_evaluation(fused: bool, x: Inputs) -> Call:
    _, model = pykeen_parts(x, fused, x.data.train)
    evaluator = optional("kgscore.compat.pykeen" if fused else "pykeen.evaluation").RankBasedEvaluator()
    options = {"additional_filter_triples": list(x.data.splits), "use_tqdm": False}
    return lambda: (torch.tensor(evaluator.evaluate(model, x.data.test[: x.count], **options).get_metric("mr")),)


def pyg_test(fused: bool, x: Inputs) -> Call:
    torch.manual_seed(1)
    model = getattr(optional("kgscore.compat.pyg" if fused else "torch_geometric.nn"), x.model)(*x.sizes, x.width)
    model, columns = model.to(x.device), x.data.test[: x.count].T.to(x.device)
    return lambda: (torch.tensor(model.test(*columns, batch_size=20_000, log=False)[0]),)


def random_graphs(setting: Setting) -> tuple[Tensor, list[Tensor]]:
    (nodes, edges, width), device = setting.shape, setting.device
    torch.manual_seed(1)
    return torch.randn(nodes, width, device=device), list(torch.randint(nodes, (4, 2, edges), device=device))


def gcn_conv_new_edges(fused: bool, inputs: tuple[Tensor, list[Tensor]]) -> Call:
    """Inference, with other edges at every call, as under neighbour sampling or batches of small graphs."""
    x, graphs = inputs[0], cycle(inputs[1])
    torch.manual_seed(1)
    layer = (
        optional("kgscore.compat.pyg" if fused else "torch_geometric.nn").GCNConv(x.shape[1], x.shape[1]).to(x.device)
    )
    layer.requires_grad_(False)(x, inputs[1][0].flip(0))  # a layer always sorts its first graph
    return lambda: (layer(x, next(graphs)),)


def graph4nlp_step(how: str, x: Inputs) -> Call:
    """graph4nlp needs DGL, so its layer is written out: a product, a sigmoid and BCELoss on smoothed dense labels."""
    torch.manual_seed(1)
    leaves = [(torch.randn(rows, x.width) / 4).to(x.device).requires_grad_() for rows in (x.count, x.count, x.sizes[0])]
    labels = x.data.known.tails(*x.data.train[: x.count, :2].T).to_dense(x.sizes[0]).float().to(x.device)
    layer, bce = graph4nlp.DistMultLayer(), torch.nn.BCELoss()
    losses: dict[str, Callable[..., Tensor]] = {
        "original": lambda h, r, e: bce(
            torch.mm(layer.inp_drop(h) * layer.inp_drop(r), e.T).sigmoid(), 0.9 * labels + 1 / len(e)
        ),
        "drop-in": lambda h, r, e: bce(layer(h, r, e), 0.9 * labels + 1 / len(e)),
        "fused": lambda h, r, e: layer.loss(h, r, e, labels, 0.1),
    }
    return lambda: torch.autograd.grad(losses[how](*leaves), leaves)


def job(
    name: str, shapes: list[tuple[Any, ...]], host: str, theirs: Callable[..., Call], ours: Callable[..., Call]
) -> Job:
    slow = tuple(shape for shape in shapes if shape[0] == "FB15k-237" and name in ("pykeen_evaluation", "pyg_test"))
    return Job(name, "graph,model,d,count", shapes, Inputs, {host: theirs, OURS: ours}, slow_shapes=slow)


def both(contender: Callable[..., Call]) -> tuple[Callable[..., Call], Callable[..., Call]]:
    return partial(contender, False), partial(contender, True)


def each_model(*cases: tuple[str, int, int]) -> list[tuple[Any, ...]]:
    return [(graph, model, width, count) for graph, width, count in cases for model in MODELS]


STEPS = [("FB15k-237", "DistMult", 200, 128), ("Kinship", "DistMult", 200, 128)]
JOBS = [
    job("pykeen_epoch", each_model(("FB15k-237", 200, 256), ("Kinship", 50, 1536)), "PyKEEN", *both(pykeen_epoch)),
    job(
        "pykeen_evaluation",
        each_model(("FB15k-237", 200, 2048), ("CoDEx-S", 16, 1828), ("Kinship", 50, 1074)),
        "PyKEEN",
        *both(pykeen_evaluation),
    ),
    job("pyg_test", each_model(("FB15k-237", 200, 512), ("Kinship", 50, 1074)), "PyG", *both(pyg_test)),
    Job(
        "gcn_conv_new_edges",
        "V,E,d",
        [
            (*graph, width)
            for graph in ((300, 2000), (2700, 10_000), (5000, 40_000), (50_000, 300_000))
            for width in (16, 64, 200)
        ],
        random_graphs,
        dict(zip(("PyG", OURS), both(gcn_conv_new_edges), strict=True)),
    ),
    job(
        "graph4nlp_fused_step",
        STEPS,
        "graph4nlp",
        partial(graph4nlp_step, "original"),
        partial(graph4nlp_step, "fused"),
    ),
    job(
        "graph4nlp_drop_in_step",
        STEPS,
        "graph4nlp",
        partial(graph4nlp_step, "original"),
        partial(graph4nlp_step, "drop-in"),
    ),
]
