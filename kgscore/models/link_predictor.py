"""A whole model: the two tables, an optional encoder and a decoder."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from typing_extensions import Unpack

from ..answer_index import AnswerIndex
from ..answers import Answers
from ..graph import Graph
from ..options import (
    BceLossOptions,
    CrossEntropyOptions,
    RankOptions,
    ScoreCandidatesOptions,
    ScoreOptions,
    Side,
    TopkOptions,
)
from ..runtime.checks import check_choice, check_count, ids_in_range
from .compgcn import CompGCN
from .decoder import SIDES, Decoder
from .evaluation import EvaluateOptions, evaluate, evaluation_mode
from .lookups import as_any_ids, gather
from .metrics import Metrics


class LinkPredictor(nn.Module):
    """A whole model: an entity table, a relation table, an optional encoder and a decoder.

    It offers the methods of [`Decoder`][kgscore.Decoder], with the same `side` and `**options`, on ids in place of
    vectors. `anchors` are the known entities' ids [...], and `relations` are the relations' ids in the same shape. Both
    must be rows of the tables, even where the target is ignored. With `sparse_grad`, the anchors' rows get sparse
    gradients too.

    Args:
        decoder: the scoring function, such as `ComplEx()`.
        num_entities: the rows of the entity table, N.
        num_relations: the number of relations, without their inverses.
        dim: the number of reals in an entity's row, so twice the complex dimensions of ComplEx or RotatE.
        encoder: a module that maps the entity table [N, dim] to the table that the decoder sees. It is called as
            `encoder(table, graph)`, or as `encoder(table)` if there is no graph. A `CompGCN` maps the relations too,
            and needs `reciprocal`. An encoder rules out `sparse_grad`.
        graph: the graph for the encoder. It follows the model's device.
        reciprocal: gives relation r an inverse, in row `num_relations + r`, and asks head queries through it.

    Attributes:
        entities (nn.Embedding): the entity table, before the encoder.
        relations (nn.Embedding): the relation table, before the encoder.

    Examples:
        >>> triples = torch.tensor([[0, 0, 1], [1, 0, 2], [2, 1, 0]])
        >>> heads, relations, tails = triples.T
        >>> model = kgscore.LinkPredictor(kgscore.ComplEx(), num_entities=3, num_relations=2, dim=16)
        >>> optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
        >>> for _ in range(30):
        ...     optimizer.zero_grad()
        ...     model.cross_entropy(heads, relations, tails).backward()
        ...     optimizer.step()
        >>> model.evaluate(triples, known=kgscore.AnswerIndex(triples)).tail.mrr
        1.0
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
        """Initialises both tables again. The encoder and the decoder keep their weights."""
        nn.init.xavier_normal_(self.entities.weight)
        self.decoder.reset_relations(self.relations.weight)

    def tables(self) -> tuple[Tensor, Tensor]:
        """Runs any encoder, and returns the entity table [N, d] and the relation table as the decoder sees them."""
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
        """Returns the entity table [N, d] of `tables`."""
        return self.tables()[0]

    def forward(
        self, anchors: Tensor, relations: Tensor, side: Side = "tail", **options: Unpack[ScoreOptions]
    ) -> Tensor:
        """[`score`][kgscore.score]: the scores [..., N] of every entity as the answer. Call the model for this."""
        return self._ask(self.decoder, anchors, relations, side, options)

    if TYPE_CHECKING:  # torch declares that a module takes any arguments
        __call__ = forward

    def bce_loss(
        self,
        anchors: Tensor,
        relations: Tensor,
        answers: Answers,
        side: Side = "tail",
        **options: Unpack[BceLossOptions],
    ) -> Tensor:
        """[`bce_loss`][kgscore.bce_loss] on the scores of all entities, with the label 1 for each query's `answers`."""
        return self._ask(self.decoder.bce_loss, anchors, relations, side, options, answers)

    def cross_entropy(
        self,
        anchors: Tensor,
        relations: Tensor,
        target: Tensor | Answers,
        side: Side = "tail",
        **options: Unpack[CrossEntropyOptions],
    ) -> Tensor:
        """[`cross_entropy`][kgscore.cross_entropy] over all entities, for the right answers' ids [...] or `Answers`."""
        return self._ask(self.decoder.cross_entropy, anchors, relations, side, options, target)

    @torch.no_grad()
    def rank(
        self, anchors: Tensor, relations: Tensor, target: Tensor, side: Side = "tail", **options: Unpack[RankOptions]
    ) -> Tensor:
        """[`rank`][kgscore.rank]: the ranks [...] of the ids `target` [...] among all entities, starting at 1."""
        return self._ask(self.decoder.rank, anchors, relations, side, options, target)

    @torch.no_grad()
    def topk(
        self, anchors: Tensor, relations: Tensor, k: int, side: Side = "tail", **options: Unpack[TopkOptions]
    ) -> tuple[Tensor, Tensor]:
        """[`topk`][kgscore.topk]: the scores [..., k] and the ids [..., k] of each query's best answers, best first."""
        return self._ask(self.decoder.topk, anchors, relations, side, options, k)

    def score_candidates(
        self,
        anchors: Tensor,
        relations: Tensor,
        candidates: Tensor,
        side: Side = "tail",
        **options: Unpack[ScoreCandidatesOptions],
    ) -> Tensor:
        """[`score_candidates`][kgscore.score_candidates]: the scores of each query's `candidates` [..., K]."""
        return self._ask(self.decoder.score_candidates, anchors, relations, side, options, candidates)

    def score_triples(self, heads: Tensor, relations: Tensor, tails: Tensor, side: Side = "tail") -> Tensor:
        """Returns the scores [...] that `forward` gives single triples of ids [...], whose shapes broadcast.

        `side` is the end that is scored as the answer to the other two. With `reciprocal`, the two sides differ.
        """
        table, relation_table, decoder_side = self._tables_for(side)
        columns = ("heads", heads, table), ("relations", relations, relation_table), ("tails", tails, table)
        ids = [_checked_ids(*column) for column in columns]
        triples = torch.stack(torch.broadcast_tensors(*(ids if side == decoder_side else ids[::-1])), -1)
        return self.decoder.score_ids(table, relation_table, triples.view(-1, 3), decoder_side).view(triples.shape[:-1])

    def evaluate(self, triples: Tensor, *, known: AnswerIndex | None, **options: Unpack[EvaluateOptions]) -> Metrics:
        """[`evaluate`][kgscore.evaluate] on this model, in evaluation mode. With `reciprocal` it supplies `inverse`."""
        if self.reciprocal:
            options.setdefault("inverse", torch.arange(self.num_relations) + self.num_relations)
        with evaluation_mode(self):
            return evaluate(self.decoder, *self.tables(), triples, known=known, **options)

    def _tables_for(self, side: Side) -> tuple[Tensor, Tensor, Side]:
        """The entities, the relation rows that ask for this side, and the side that the decoder is then asked for."""
        check_choice("side", side, SIDES)
        table, relations = self.tables()
        if side == "head" and self.reciprocal:
            return table, relations[self.num_relations :], "tail"
        return table, relations, side

    def _ask(self, method: Any, anchors: Tensor, relations: Tensor, side: Side, options: Any, *arguments: Any) -> Any:
        """Calls one of the decoder's methods on the vectors of these ids."""
        table, relation_table, side = self._tables_for(side)
        anchor = gather(table, _checked_ids("anchors", anchors, table), options.get("sparse_grad", False))
        relation = gather(relation_table, _checked_ids("relations", relations, relation_table, anchors))
        return method(anchor, relation, table, *arguments, side=side, **options)


def _checked_ids(name: str, ids: Tensor, table: Tensor, anchors: Tensor | None = None) -> Tensor:
    return ids_in_range(name, as_any_ids(name, ids, anchors), table.shape[0])
