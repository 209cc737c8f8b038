"""A whole model: the two tables, an optional encoder and a decoder."""

from typing import Any

import torch
from torch import Tensor, nn

from ..answer_index import AnswerIndex
from ..answers import Answers
from ..graph import Graph
from ..runtime.checks import as_ids, check_choice, check_count, ids_in_range
from .compgcn import CompGCN
from .decoder import SIDES, Decoder
from .evaluation import evaluate, evaluation_mode
from .metrics import Metrics
from .triple_scores import gather


class LinkPredictor(nn.Module):
    """Owns the entity and relation tables, and offers the decoder's methods on ids.

    Args:
        dim: the number of reals in a row, so twice the complex dimensions of ComplEx or RotatE.
        encoder: a module that maps the entity table [N, dim] to the one the decoder sees. A `CompGCN` maps the
            relations too, and needs `reciprocal`.
        graph: the encoder's second argument, if it takes one, as `GCN` does. It follows the model's device.
        reciprocal: give relation r an inverse, row ``num_relations + r``, and ask head queries through it.
    """

    def __init__(
        self,
        decoder: Decoder,
        num_entities: int,
        num_relations: int,
        dim: int,
        encoder: nn.Module | None = None,
        *,
        graph: Graph | None = None,
        reciprocal: bool = False,
    ) -> None:
        super().__init__()
        if not isinstance(decoder, Decoder):
            raise TypeError(f"decoder must be an instance of kgscore.Decoder, such as DistMult(), got {decoder!r}")
        for name, value in (("num_entities", num_entities), ("num_relations", num_relations), ("dim", dim)):
            check_count(name, value, least=1)
        if isinstance(encoder, CompGCN) and not (reciprocal and graph is not None):
            raise ValueError("a CompGCN encoder needs a graph, and reciprocal=True for the inverse relations")
        if isinstance(encoder, CompGCN) and decoder.relation_width(dim) != dim:
            raise ValueError(f"CompGCN needs relations as wide as entities, and {type(decoder).__name__}'s are not")
        self.decoder, self.encoder, self.graph = decoder, encoder, graph
        self.num_entities, self.num_relations, self.reciprocal = num_entities, num_relations, reciprocal
        self.entities = nn.Embedding(num_entities, dim)
        self.relations = nn.Embedding(num_relations * (2 if reciprocal else 1), decoder.relation_width(dim))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.xavier_normal_(self.entities.weight)
        self.decoder.reset_relations(self.relations.weight)

    def tables(self) -> tuple[Tensor, Tensor]:
        """The entity and the relation vectors that the decoder sees."""
        table, relations = self.entities.weight, self.relations.weight
        if self.encoder is None:
            return table, relations
        if self.graph is None:
            return self.encoder(table), relations
        if self.graph.device != table.device:
            self.graph = self.graph.to(table.device)
        if isinstance(self.encoder, CompGCN):
            return self.encoder(table, relations, self.graph)
        return self.encoder(table, self.graph), relations

    def entity_table(self) -> Tensor:
        return self.tables()[0]

    def forward(self, anchors: Tensor, relations: Tensor, side: str = "tail", **options: Any) -> Tensor:
        """The scores [B, N] of all entities. `anchors` are the heads when ``side="tail"``, and else the tails."""
        return self.decoder(**self._vectors(anchors, relations, side, options), **options)

    def bce_loss(
        self, anchors: Tensor, relations: Tensor, answers: Answers, side: str = "tail", **options: Any
    ) -> Tensor:
        return self.decoder.bce_loss(**self._vectors(anchors, relations, side, options), answers=answers, **options)

    def cross_entropy(
        self, anchors: Tensor, relations: Tensor, target: Tensor | Answers, side: str = "tail", **options: Any
    ) -> Tensor:
        return self.decoder.cross_entropy(**self._vectors(anchors, relations, side, options), target=target, **options)

    @torch.no_grad()
    def rank(self, anchors: Tensor, relations: Tensor, target: Tensor, side: str = "tail", **options: Any) -> Tensor:
        return self.decoder.rank(**self._vectors(anchors, relations, side, options), target=target, **options)

    @torch.no_grad()
    def topk(
        self, anchors: Tensor, relations: Tensor, k: int, side: str = "tail", **options: Any
    ) -> tuple[Tensor, Tensor]:
        return self.decoder.topk(**self._vectors(anchors, relations, side, options), k=k, **options)

    def score_candidates(
        self, anchors: Tensor, relations: Tensor, candidates: Tensor, side: str = "tail", **options: Any
    ) -> Tensor:
        return self.decoder.score_candidates(
            **self._vectors(anchors, relations, side, options), candidates=candidates, **options
        )

    def score_triples(self, heads: Tensor, relations: Tensor, tails: Tensor, side: str = "tail") -> Tensor:
        """Each triple's score as `forward` gives it for that side. With `reciprocal`, the two sides differ."""
        table, relation_table, decoder_side = self._tables_for(side)
        named = {"heads": heads, "relations": relations, "tails": tails}
        limits = table.shape[0], relation_table.shape[0], table.shape[0]
        ids = [
            ids_in_range(name, as_ids(name, own, ("B",)), n)
            for (name, own), n in zip(named.items(), limits, strict=True)
        ]
        triples = torch.stack(torch.broadcast_tensors(*(ids if side == decoder_side else ids[::-1])), 1)
        return self.decoder.score_ids(table, relation_table, triples, decoder_side)

    def evaluate(self, triples: Tensor, *, known: AnswerIndex | None, **options: Any) -> Metrics:
        """`kgscore.evaluate` on this model, in evaluation mode."""
        if self.reciprocal:
            options.setdefault("inverse", torch.arange(self.num_relations) + self.num_relations)
        with evaluation_mode(self):
            return evaluate(self.decoder, *self.tables(), triples, known=known, **options)

    def _tables_for(self, side: str) -> tuple[Tensor, Tensor, str]:
        """The entities, the relation rows that ask for this side, and the side that the decoder is then asked for."""
        check_choice("side", side, SIDES)
        table, relations = self.tables()
        if side == "head" and self.reciprocal:
            return table, relations[self.num_relations :], "tail"
        return table, relations, side

    def _vectors(self, anchors: Tensor, relations: Tensor, side: str, options: dict[str, Any]) -> dict[str, Any]:
        table, relation_table, side = self._tables_for(side)
        anchor = _rows("anchors", anchors, table, sparse=options.get("sparse_grad", False))
        relation = _rows("relations", relations, relation_table)
        if anchor.shape[0] != relation.shape[0]:
            raise ValueError(f"there are {anchor.shape[0]} anchors but {relation.shape[0]} relations")
        return {"anchor": anchor, "relation": relation, "entities": table, "side": side}


def _rows(name: str, ids: Tensor, table: Tensor, sparse: bool = False) -> Tensor:
    return gather(table, ids_in_range(name, as_ids(name, ids, ("B",)), table.shape[0]), sparse)
