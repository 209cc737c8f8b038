"""Filtered link-prediction metrics for a decoder and its tables."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from ..answer_index import AnswerIndex
from ..answers import Answers
from ..arguments import TIE_SHARES, Bias
from ..distributed import ShardedEntities
from ..distributed.agreement import agreeing
from ..prepared import Prepared
from ..runtime.checks import as_ids, as_triples, check_choice, check_range
from .decoder import SIDES, Decoder, Table, Vectors
from .metrics import Metrics

# Enough to repay each pass over the table, and few enough for a convolutional query map.
_QUERIES_AT_ONCE = 2048
# Fewer triples would not repay quantising the table.
_LEAST_TO_PREPARE = 32


@contextmanager
def evaluation_mode(module: nn.Module) -> Iterator[None]:
    """No gradients, dropout or batch statistics inside; afterwards each submodule is in the mode it was in."""
    modes = [(part, part.training) for part in module.modules()]
    module.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for part, training in modes:
            part.training = training


def answers_for(known: AnswerIndex | None, triples: Tensor, side: str) -> Answers | None:
    """The filter for ranking one side of the triples."""
    if known is None:
        return None
    heads, relations, tails = triples.unbind(1)
    return known.tails(heads, relations) if side == "tail" else known.heads(relations, tails)


def evaluate(
    decoder: Decoder,
    entities: Table,
    relations: Vectors,
    triples: Tensor,
    *,
    known: AnswerIndex | None,
    inverse: Tensor | None = None,
    sides: Sequence[str] = ("head", "tail"),
    bias: Bias = None,
    among: Tensor | Mapping[str, Tensor | None] | None = None,
    ties: str = "realistic",
) -> Metrics:
    """Ranks the head and the tail of each triple [T, 3] among all entities, and pools the ranks.

    Args:
        known: an index of all true triples, whose other answers are not counted as rivals; None for unfiltered ranks.
        inverse: for each relation, the row of `relations` that holds its inverse. Head queries are then asked as tail
            queries.
        among: the ids of the only candidates, or a mapping from "head" and "tail" to such ids. Targets must be in it.
    """
    if known is not None and not isinstance(known, AnswerIndex):
        raise TypeError(f"known must be an AnswerIndex or None, got {type(known).__name__}")
    check_choice("ties", ties, tuple(TIE_SHARES))
    sides = [sides] if isinstance(sides, str) else list(dict.fromkeys(sides))
    for side in sides or [""]:
        check_choice("each of sides", side, SIDES)
    subsets = among if isinstance(among, Mapping) else dict.fromkeys(SIDES, among)
    for side in subsets:
        check_choice("each key of among", side, SIDES)
    with evaluation_mode(decoder):
        # A tensor is left in its own form, so that the ranks are those that `decoder.rank` gives on it.
        entities = entities if isinstance(entities, (Tensor, ShardedEntities)) else decoder.as_real(entities)
        relations = decoder._relation(relations)
        parts = [relations] if isinstance(relations, Tensor) else list(relations)  # real and imaginary
        # On shards, a process with other triples would make more or fewer calls, and leave its peers waiting.
        with nullcontext() if isinstance(entities, Tensor) else agreeing(entities.peers, "evaluate") as call:
            triples = as_triples("triples", triples).to(entities.device)
            if inverse is not None:
                inverse = as_ids("inverse", inverse, ("R",)).to(entities.device)
                check_range("inverse", inverse, len(parts[0]))
            _check_triples(
                triples, len(entities), len(parts[0]) if inverse is None else min(len(inverse), len(parts[0]))
            )
            if call is not None:
                call.same(triples=triples, sides=sides)
        known = known and known.to(entities.device)
        # Nothing changes the table during this call, so it needs no copy.
        table: Table | Prepared = entities
        if isinstance(entities, Tensor) and len(triples) >= _LEAST_TO_PREPARE:
            table = decoder._prepare_with(Prepared, entities)

        def ranks(batch: Tensor, side: str) -> Tensor:
            heads, kinds, tails = batch.unbind(1)
            anchors, targets = (heads, tails) if side == "tail" else (tails, heads)
            exclude = answers_for(known, batch, side)
            subset = subsets.get(side)
            subset = None if subset is None else as_ids("among", subset, ("M",)).to(entities.device)
            if side == "head" and inverse is not None:
                kinds, side = inverse[kinds], "tail"
            rows = entities.index_select(0, anchors) if isinstance(entities, Tensor) else entities.lookup(anchors)
            chosen = tuple(part.index_select(0, kinds) for part in parts)
            vectors: tuple[Tensor, Any] = rows, chosen[0] if len(chosen) == 1 else chosen
            return decoder.rank(
                *vectors, table, targets, side=side, exclude=exclude, bias=bias, among=subset, ties=ties
            )

        batches = triples.split(_QUERIES_AT_ONCE)
        by_side = {side: Metrics.from_ranks(torch.cat([ranks(batch, side) for batch in batches])) for side in sides}
    return Metrics(torch.cat([metrics.ranks for metrics in by_side.values()]), by_side)


def _check_triples(triples: Tensor, num_entities: int, num_relations: int) -> None:
    if len(triples) == 0:
        raise ValueError("triples must hold at least one triple, got none")
    check_range("the head column of triples", triples[:, 0], num_entities)
    check_range("the relation column of triples", triples[:, 1], num_relations)
    check_range("the tail column of triples", triples[:, 2], num_entities)
