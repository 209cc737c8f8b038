"""The decoder layers, and the wrappers that write their results into a graph's attributes."""

from typing import Any, Literal

import torch
from torch import Tensor, nn

from ... import models
from ...answers import Answers
from ...models.lookups import tensors_of
from ..unmodified import CALL_HOOKS

# An embedding module, or its weight or an encoder's output as a plain tensor.
Table = Any
Labels = Tensor | Answers
Prediction = Tensor | tuple[Tensor, Tensor, Tensor]

# With fewer multiply-adds than this, a plain product is done before a kernel call has been checked.
_MIN_WORK = 20_000_000


class _Layer(nn.Module):
    def __init__(self, decoder: models.Decoder, input_dropout: float, loss_name: str) -> None:
        super().__init__()
        self.decoder, self.inp_drop, self.loss_name = decoder, nn.Dropout(input_dropout), loss_name

    def _plain_logits(self, anchor: Any, relation: Any, table: Tensor, follow_autocast: bool = False) -> Tensor | None:
        """The original's product, if it is too small for a kernel to be faster, or autocast is to choose its dtype."""
        anchors = tensors_of(anchor)[0]
        is_small = len(anchors) * table.numel() < _MIN_WORK and anchors.dtype == table.dtype
        plain = follow_autocast if torch.is_autocast_enabled(table.device.type) else is_small
        return self.decoder.query(anchor, relation).mm(table.T) if plain and self.decoder.metric == "dot" else None

    def _predict(self, vectors: tuple[Any, Any, Any], multi_label: Tensor | None) -> Prediction:
        vectors = (*vectors[:2], self.decoder.as_real(vectors[2]))
        activation: Literal["sigmoid", "tanh"] = "tanh" if self.loss_name == "SoftMarginLoss" else "sigmoid"
        logits = self._plain_logits(*vectors, follow_autocast=True)
        pred = self.decoder(*vectors, activation=activation) if logits is None else getattr(torch, activation)(logits)
        return pred if multi_label is None else (pred, pred[multi_label == 1], pred[multi_label == 0])

    def _loss(self: Any, inputs: tuple[Any, ...], labels: Labels, label_smoothing: float) -> Tensor:
        def smoothed(like: Tensor) -> Tensor:
            dense = labels if isinstance(labels, Tensor) else labels.to_dense(like.shape[1])
            return (1 - label_smoothing) * dense.to(like.dtype) + (1 / max(like.shape[1], 1) if label_smoothing else 0)

        if _changes_forward(self):
            pred = self(*inputs)
            return nn.functional.binary_cross_entropy(pred, smoothed(pred))
        *queries, table = self._vectors(*inputs)
        table = self.decoder.as_real(table)
        if isinstance(labels, Tensor):
            if labels.shape[-1] != len(table):
                raise ValueError(f"multi_label must have one column per entity ({len(table)}), got {labels.shape[-1]}")
            # Labels other than 0 and 1 go on, to be refused.
            logits = self._plain_logits(*queries, table) if table.dtype == torch.float32 else None
            if logits is not None and 0 <= label_smoothing <= 1 and torch.equal(labels, labels * labels):
                return nn.functional.binary_cross_entropy_with_logits(logits, smoothed(logits))
            labels = Answers.from_dense(labels)
        return self.decoder.bce_loss(*queries, table, labels, label_smoothing=label_smoothing, smoothing_rule="conve")


def _changes_forward(layer: _Layer) -> bool:
    """Whether a hook or an override may change the layer's output. The compiler can trace this test."""
    overridden = type(layer).forward not in (_RealLayer.forward, ComplExLayer.forward) or "forward" in vars(layer)
    return overridden or any(getattr(layer, f"_{name}") for name in CALL_HOOKS)


class _RealLayer(_Layer):
    def forward(
        self, e1_emb: Tensor, rel_emb: Tensor, all_node_emb: Table, multi_label: Tensor | None = None
    ) -> Prediction:
        """Scores every entity as the tail, as `DistMultLayer` describes."""
        return self._predict(self._vectors(e1_emb, rel_emb, all_node_emb), multi_label)

    def loss(
        self, e1_emb: Tensor, rel_emb: Tensor, all_node_emb: Table, multi_label: Labels, label_smoothing: float = 0.0
    ) -> Tensor:
        """`forward` and the mean binary cross-entropy in one fused step, as `DistMultLayer` describes."""
        return self._loss((e1_emb, rel_emb, all_node_emb), multi_label, label_smoothing)

    def _vectors(self, head: Tensor, relation: Tensor, table: Table) -> tuple[Any, Any, Any]:
        return self.inp_drop(head), self.inp_drop(relation), getattr(table, "weight", table)


class DistMultLayer(_RealLayer):
    """Scores a triple as ``sum(head * relation * tail)``.

    `forward` takes the heads `e1_emb` [B, d], the relations `rel_emb` [B, d] and the entities `all_node_emb`, as an
    embedding module or a table [N, d]. It returns the scores [B, N] of every tail, after a sigmoid or tanh. Given the
    labels `multi_label` [B, N] of 0 and 1, it also returns the scores at the ones and at the zeros.

    `loss` takes the same, or `Answers` as the labels, and returns the mean binary cross-entropy from one fused step.
    Its `label_smoothing`, e, turns a label y into (1 - e) y + 1/N.

    Args:
        input_dropout: the dropout on the heads and the relations.
        loss_name: ``"SoftMarginLoss"`` passes the scores through tanh, and any other name through a sigmoid.

    Examples:
        >>> heads, relations, table = torch.zeros(3, 2, 4)
        >>> round(DistMultLayer().loss(heads, relations, table, torch.eye(2)).item(), 3)
        0.693
    """

    def __init__(self, input_dropout: float = 0.0, loss_name: str = "BCELoss") -> None:
        super().__init__(models.DistMult(), input_dropout, loss_name)


class TransELayer(_RealLayer):
    """Like `DistMultLayer`, with the score ``margin - ||head + relation - tail||_p``. `p_norm` is 1 or 2."""

    def __init__(
        self, input_dropout: float = 0.0, loss_name: str = "BCELoss", p_norm: Literal[1, 2] = 1, margin: float = 9.0
    ) -> None:
        super().__init__(models.TransE(p_norm, margin), input_dropout, loss_name)


class ComplExLayer(_Layer):
    """Like `DistMultLayer`, with the score ``Re sum(head * relation * conj(tail))``."""

    def __init__(self, input_dropout: float = 0.0, loss_name: str = "BCELoss") -> None:
        super().__init__(models.ComplEx("halves"), input_dropout, loss_name)

    def forward(
        self,
        e1_embedded_real: Tensor,
        e1_embedded_img: Tensor,
        rel_embedded_real: Tensor,
        rel_embedded_img: Tensor,
        all_node_emb_real: Table,
        all_node_emb_img: Table,
        multi_label: Tensor | None = None,
    ) -> Prediction:
        """`DistMultLayer.forward`, with the heads, the relations and the entities as real and imaginary parts."""
        queries = (e1_embedded_real, e1_embedded_img, rel_embedded_real, rel_embedded_img)
        return self._predict(self._vectors(*queries, all_node_emb_real, all_node_emb_img), multi_label)

    def loss(
        self,
        e1_embedded_real: Tensor,
        e1_embedded_img: Tensor,
        rel_embedded_real: Tensor,
        rel_embedded_img: Tensor,
        all_node_emb_real: Table,
        all_node_emb_img: Table,
        multi_label: Labels,
        label_smoothing: float = 0.0,
    ) -> Tensor:
        """`DistMultLayer.loss`, on the arguments of `forward`."""
        queries = (e1_embedded_real, e1_embedded_img, rel_embedded_real, rel_embedded_img)
        return self._loss((*queries, all_node_emb_real, all_node_emb_img), multi_label, label_smoothing)

    def _vectors(self, h_re: Tensor, h_im: Tensor, r_re: Tensor, r_im: Tensor, *table: Table) -> tuple[Any, Any, Any]:
        # The masks are drawn in the original's order, so that a seeded run gives the same numbers.
        h_re, r_re, h_im, r_im = (self.inp_drop(part) for part in (h_re, r_re, h_im, r_im))
        return (h_re, h_im), (r_re, r_im), tuple(getattr(part, "weight", part) for part in table)


class _Wrapper(nn.Module):
    def __init__(self, classifier: _Layer) -> None:
        super().__init__()
        self.classifier, self.loss_name = classifier, classifier.loss_name

    def _annotate(self, graph: Any, *inputs: Any) -> Any:
        for name, value in zip(("logits", "p_score", "n_score"), tensors_of(self.classifier(*inputs)), strict=False):
            graph.graph_attributes[name] = value
        return graph


class _RealWrapper(_Wrapper):
    def forward(
        self, input_graph: Any, e1_emb: Tensor, rel_emb: Tensor, all_node_emb: Table, multi_label: Tensor | None = None
    ) -> Any:
        """Calls the layer on the other arguments, and returns `input_graph` with the results as its attributes."""
        return self._annotate(input_graph, e1_emb, rel_emb, all_node_emb, multi_label)


class DistMult(_RealWrapper):
    """A `DistMultLayer`, as `classifier`, with the same arguments. Its `forward` takes a `GraphData` first, and returns
    that graph with the layer's results as the attributes "logits", "p_score" and "n_score"."""

    def __init__(self, input_dropout: float = 0.0, loss_name: str = "BCELoss") -> None:
        super().__init__(DistMultLayer(input_dropout, loss_name))


class TransE(_RealWrapper):
    """Like `DistMult`, around a `TransELayer`."""

    def __init__(
        self, input_dropout: float = 0.0, loss_name: str = "BCELoss", p_norm: Literal[1, 2] = 1, margin: float = 9.0
    ) -> None:
        super().__init__(TransELayer(input_dropout, loss_name, p_norm, margin))


class ComplEx(_Wrapper):
    """Like `DistMult`, around a `ComplExLayer`."""

    def __init__(self, input_dropout: float = 0.0, loss_name: str = "BCELoss") -> None:
        super().__init__(ComplExLayer(input_dropout, loss_name))

    def forward(
        self,
        input_graph: Any,
        e1_embedded_real: Tensor,
        rel_embedded_real: Tensor,
        e1_embedded_img: Tensor,
        rel_embedded_img: Tensor,
        all_node_emb_real: Table,
        all_node_emb_img: Table,
        multi_label: Tensor | None = None,
    ) -> Any:
        """Like `DistMult.forward`. As in the original, the queries' parts come in another order than in the layer."""
        queries = (e1_embedded_real, e1_embedded_img, rel_embedded_real, rel_embedded_img)
        return self._annotate(input_graph, *queries, all_node_emb_real, all_node_emb_img, multi_label)
