"""Calls that mypy must accept, and mistakes that it must catch. This file is checked by mypy, and never run.

Each mistake silences its error by code. Under `warn_unused_ignores`, mypy fails if one of those errors goes missing.
"""

from torch import Tensor

import kgscore
from kgscore import GCN, Answers, CompGCN, ComplEx, Decoder, GCNLayer, Graph, LinkPredictor, RotatE, TransE


def decoder_methods(decoder: Decoder, x: Tensor, answers: Answers) -> None:
    decoder(x, x, x, "head", activation="tanh", bias=1.0, among=x, sparse_grad=True)
    decoder.bce_loss(x, x, x, answers, label_smoothing=0.1, smoothing_rule="conve", reduction="sum")
    decoder.cross_entropy((x, x), x, (x, x), answers, label_smoothing=0.1, reduction="none", bias=x)
    decoder.rank(x, x, decoder.prepare(x), x, exclude=answers, ties="bounds")
    decoder.topk(x, x, x, 3, side="head", exclude=None, among=x)
    decoder.score_candidates(x, x, x, x, bias=x, sparse_grad=True)
    decoder.score_ids((x, x), x, x, "head", sparse_grad=True)

    decoder(x, x, x, activation="relu")  # type: ignore[arg-type]
    decoder(x, x, x, metric="l1")  # type: ignore[call-arg]
    decoder.bce_loss(x, x, x, answers, smoothing_rule="libkge")  # type: ignore[arg-type]
    decoder.bce_loss(x, x, x, answers, smoothing=0.1)  # type: ignore[call-arg]
    decoder.cross_entropy(x, x, x, x, reduction="average")  # type: ignore[arg-type]
    decoder.cross_entropy(x, x, x, x, smoothing_rule="conve")  # type: ignore[call-arg]
    decoder.rank(x, x, x, x, ties="average")  # type: ignore[arg-type]
    decoder.rank(x, x, x, x, filter=answers)  # type: ignore[call-arg]
    decoder.topk(x, x, x, 3, side="left")  # type: ignore[arg-type]
    decoder.topk(x, x, x, 3, exlude=answers)  # type: ignore[call-arg]
    decoder.score_candidates(x, x, x, x, side="left")  # type: ignore[arg-type]
    decoder.score_candidates(x, x, x, x, among=x)  # type: ignore[call-arg]
    decoder.score_triples(x, x, x, side="left")  # type: ignore[arg-type]
    decoder.score_ids(x, x, x, side="left")  # type: ignore[arg-type]
    decoder.score_ids(x, x, x, sparse=True)  # type: ignore[call-arg]
    decoder.query(x, x, side="left")  # type: ignore[arg-type]


def model_methods(model: LinkPredictor, x: Tensor, answers: Answers) -> None:
    model(x, x, "head", activation="sigmoid")
    model.bce_loss(x, x, answers, smoothing_rule="pykeen", among=x, sparse_grad=True)
    model.cross_entropy(x, x, x, reduction="sum")
    model.rank(x, x, x, ties="optimistic")
    model.topk(x, x, 3, exclude=answers)
    model.score_candidates(x, x, x, sparse_grad=True)
    model.evaluate(x, known=None, sides="tail", among={"tail": x}, ties="pessimistic")
    kgscore.evaluate(model.decoder, x, x, x, known=None, sides=["head"], candidates={"head": x})

    model(x, x, activation="relu")  # type: ignore[arg-type]
    model(x, x, biases=x)  # type: ignore[call-arg]
    model.bce_loss(x, x, answers, smoothing_rule="libkge")  # type: ignore[arg-type]
    model.bce_loss(x, x, answers, smoothing=0.1)  # type: ignore[call-arg]
    model.cross_entropy(x, x, x, reduction="average")  # type: ignore[arg-type]
    model.cross_entropy(x, x, x, smoothing=0.1)  # type: ignore[call-arg]
    model.rank(x, x, x, ties="average")  # type: ignore[arg-type]
    model.rank(x, x, x, filter=answers)  # type: ignore[call-arg]
    model.topk(x, x, 3, side="left")  # type: ignore[arg-type]
    model.topk(x, x, 3, exlude=answers)  # type: ignore[call-arg]
    model.score_candidates(x, x, x, side="left")  # type: ignore[arg-type]
    model.score_candidates(x, x, x, sparse=True)  # type: ignore[call-arg]
    model.score_triples(x, x, x, side="left")  # type: ignore[arg-type]
    model.evaluate(x, known=None, ties="bounds")  # type: ignore[arg-type]
    model.evaluate(x, known=None, side="tail")  # type: ignore[call-arg]
    kgscore.evaluate(model.decoder, x, x, x, known=None, sides="left")  # type: ignore[arg-type]


def constructors(x: Tensor) -> None:
    graph = Graph(x, 3, norm="right")
    LinkPredictor(RotatE(2, x, "halves"), 3, 2, 8, GCN([8, 8], direction="fused", activation=abs), graph=graph)
    CompGCN([8, 8], 2, composition="corr", activation="relu")(x, x, graph)

    ComplEx(layout="split")  # type: ignore[arg-type]
    TransE(p=3)  # type: ignore[arg-type]
    RotatE(p=3)  # type: ignore[arg-type]
    RotatE(layout="split")  # type: ignore[arg-type]
    RotatE(gamma=9.0)  # type: ignore[call-arg]
    Graph(x, 3, norm="left")  # type: ignore[arg-type]
    GCNLayer(8, 8, direction="both")  # type: ignore[arg-type]
    GCN([8, 8], activation="tanh")  # type: ignore[arg-type]
    GCN([8, 8])(x, graph, edge_weights=x)  # type: ignore[call-arg]
    CompGCN([8, 8], 2, composition="mul")  # type: ignore[arg-type]
    LinkPredictor(ComplEx(), 3, 2, 8, inverse=True)  # type: ignore[call-arg]


class Euclidean(Decoder):
    metric = "l2"


class Cosine(Decoder):
    metric = "cosine"  # type: ignore[assignment]
