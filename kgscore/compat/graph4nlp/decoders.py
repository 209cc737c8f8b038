"""The decoder layers, and the wrappers that write their results into a graph's attributes."""

from typing import Any, Literal

import torch
from torch import Tensor, nn

from ... import models
from ...answers import Answers
from ..unmodified import CALL_HOOKS

# An embedding module, or its weight or an encoder's output as a plain tensor.
Table = Any
Labels = Tensor | Answers
Prediction = Tensor | tuple[Tensor, Tensor, Tensor]

# With fewer multiply-adds than this, a plain product is done before a kernel call has been checked.
_MIN_WORK = 20_000_000


def _weight(table: Table) -> Tensor:
    return table if isinstance(table, Tensor) else table.weight


class _Layer(nn.Module):
    def __init__(self, decoder: models.Decoder, input_dropout: float, loss_name: str) -> None:
        super().__init__()
        self.decoder, self.inp_drop, self.loss_name = decoder, nn.Dropout(input_dropout), loss_name

    def _plain_logits(self, anchor: Any, relation: Any, table: Tensor, follow_autocast: bool = False) -> Tensor | None:
        """The original's product, if it is too small for a kernel to be faster, or autocast is to choose its dtype."""
        anchors = anchor if isinstance(anchor, Tensor) else anchor[0]
        if torch.is_autocast_enabled(table.device.type):
            plain = follow_autocast
        else:
            plain = len(anchors) * table.numel() < _MIN_WORK and anchors.dtype == table.dtype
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
        """Scores every entity as the tail.

        Args:
            e1_emb: the heads [B, d].
            rel_emb: the relations [B, d].
            all_node_emb: an embedding module, or a table [N, d].
            multi_label: labels [B, N] of 0 and 1.

        Returns:
            The scores [B, N] after a sigmoid or tanh. With labels, also the scores at the ones and at the zeros.
        """
        return self._predict(self._vectors(e1_emb, rel_emb, all_node_emb), multi_label)

    def loss(
        self, e1_emb: Tensor, rel_emb: Tensor, all_node_emb: Table, multi_label: Labels, label_smoothing: float = 0.0
    ) -> Tensor:
        """`forward` and the mean binary cross-entropy, in one fused step.

        Args:
            e1_emb: the heads [B, d].
            rel_emb: the relations [B, d].
            all_node_emb: an embedding module, or a table [N, d].
            multi_label: labels [B, N] of 0 and 1, or `Answers`.
            label_smoothing: e, which turns a label y into (1 - e) y + 1/N.

        Returns:
            A scalar.
        """
        return self._loss((e1_emb, rel_emb, all_node_emb), multi_label, label_smoothing)

    def _vectors(self, head: Tensor, relation: Tensor, table: Table) -> tuple[Tensor, Tensor, Tensor]:
        return self.inp_drop(head), self.inp_drop(relation), _weight(table)


class DistMultLayer(_RealLayer):
    """Scores a triple as ``sum(head * relation * tail)``.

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
    """Scores a triple as ``margin - ||head + relation - tail||_p``, so that a true triple scores high.

    Args:
        input_dropout: the dropout on the heads and the relations.
        loss_name: ``"SoftMarginLoss"`` passes the scores through tanh, and any other name through a sigmoid.
        p_norm: 1 or 2.
        margin: the score at a distance of 0.
    """

    def __init__(
        self, input_dropout: float = 0.0, loss_name: str = "BCELoss", p_norm: Literal[1, 2] = 1, margin: float = 9.0
    ) -> None:
        super().__init__(models.TransE(p_norm, margin), input_dropout, loss_name)


class ComplExLayer(_Layer):
    """Scores a triple as ``Re sum(head * relation * conj(tail))``.

    Args:
        input_dropout: the dropout on the heads and the relations.
        loss_name: ``"SoftMarginLoss"`` passes the scores through tanh, and any other name through a sigmoid.
    """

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
        """Scores every entity as the tail.

        Args:
            e1_embedded_real: the heads' real parts [B, d].
            e1_embedded_img: their imaginary parts.
            rel_embedded_real: the relations' real parts [B, d].
            rel_embedded_img: their imaginary parts.
            all_node_emb_real: an embedding module, or a table [N, d], of the entities' real parts.
            all_node_emb_img: the same for their imaginary parts.
            multi_label: labels [B, N] of 0 and 1.

        Returns:
            The scores [B, N] after a sigmoid or tanh. With labels, also the scores at the ones and at the zeros.
        """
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
        """`forward` and the mean binary cross-entropy, in one fused step.

        Args:
            e1_embedded_real: the heads' real parts [B, d].
            e1_embedded_img: their imaginary parts.
            rel_embedded_real: the relations' real parts [B, d].
            rel_embedded_img: their imaginary parts.
            all_node_emb_real: an embedding module, or a table [N, d], of the entities' real parts.
            all_node_emb_img: the same for their imaginary parts.
            multi_label: labels [B, N] of 0 and 1, or `Answers`.
            label_smoothing: e, which turns a label y into (1 - e) y + 1/N.

        Returns:
            A scalar.
        """
        queries = (e1_embedded_real, e1_embedded_img, rel_embedded_real, rel_embedded_img)
        return self._loss((*queries, all_node_emb_real, all_node_emb_img), multi_label, label_smoothing)

    def _vectors(self, h_re: Tensor, h_im: Tensor, r_re: Tensor, r_im: Tensor, *table: Table) -> tuple[Any, Any, Any]:
        # The masks are drawn in the original's order, so that a seeded run gives the same numbers.
        h_re, r_re, h_im, r_im = (self.inp_drop(part) for part in (h_re, r_re, h_im, r_im))
        return (h_re, h_im), (r_re, r_im), (_weight(table[0]), _weight(table[1]))


class _Wrapper(nn.Module):
    def __init__(self, classifier: _Layer) -> None:
        super().__init__()
        self.classifier, self.loss_name = classifier, classifier.loss_name

    def _annotate(self, graph: Any, *inputs: Any) -> Any:
        outputs = self.classifier(*inputs)
        outputs = [outputs] if isinstance(outputs, Tensor) else outputs
        for name, value in zip(("logits", "p_score", "n_score"), outputs, strict=False):
            graph.graph_attributes[name] = value
        return graph


class _RealWrapper(_Wrapper):
    def forward(
        self, input_graph: Any, e1_emb: Tensor, rel_emb: Tensor, all_node_emb: Table, multi_label: Tensor | None = None
    ) -> Any:
        """Scores every entity as the tail.

        Args:
            input_graph: the `GraphData` that receives the results.
            e1_emb: the heads [B, d].
            rel_emb: the relations [B, d].
            all_node_emb: an embedding module, or a table [N, d].
            multi_label: labels [B, N] of 0 and 1.

        Returns:
            The same graph, with the layer's results as the attributes "logits", "p_score" and "n_score".
        """
        return self._annotate(input_graph, e1_emb, rel_emb, all_node_emb, multi_label)


class DistMult(_RealWrapper):
    """A `DistMultLayer`, as `classifier`, that writes its results into a graph.

    Args:
        input_dropout: the dropout on the heads and the relations.
        loss_name: ``"SoftMarginLoss"`` passes the scores through tanh, and any other name through a sigmoid.
    """

    def __init__(self, input_dropout: float = 0.0, loss_name: str = "BCELoss") -> None:
        super().__init__(DistMultLayer(input_dropout, loss_name))


class TransE(_RealWrapper):
    """A `TransELayer`, as `classifier`, that writes its results into a graph.

    Args:
        input_dropout: the dropout on the heads and the relations.
        loss_name: ``"SoftMarginLoss"`` passes the scores through tanh, and any other name through a sigmoid.
        p_norm: 1 or 2.
        margin: the score at a distance of 0.
    """

    def __init__(
        self, input_dropout: float = 0.0, loss_name: str = "BCELoss", p_norm: Literal[1, 2] = 1, margin: float = 9.0
    ) -> None:
        super().__init__(TransELayer(input_dropout, loss_name, p_norm, margin))


class ComplEx(_Wrapper):
    """A `ComplExLayer`, as `classifier`, that writes its results into a graph.

    Args:
        input_dropout: the dropout on the heads and the relations.
        loss_name: ``"SoftMarginLoss"`` passes the scores through tanh, and any other name through a sigmoid.
    """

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
        """Scores every entity as the tail. As in the original, the queries' order differs from `ComplExLayer`'s.

        Args:
            input_graph: the `GraphData` that receives the results.
            e1_embedded_real: the heads' real parts [B, d].
            rel_embedded_real: the relations' real parts [B, d].
            e1_embedded_img: the heads' imaginary parts.
            rel_embedded_img: the relations' imaginary parts.
            all_node_emb_real: an embedding module, or a table [N, d], of the entities' real parts.
            all_node_emb_img: the same for their imaginary parts.
            multi_label: labels [B, N] of 0 and 1.

        Returns:
            The same graph, with the layer's results as the attributes "logits", "p_score" and "n_score".
        """
        queries = (e1_embedded_real, e1_embedded_img, rel_embedded_real, rel_embedded_img)
        return self._annotate(input_graph, *queries, all_node_emb_real, all_node_emb_img, multi_label)
