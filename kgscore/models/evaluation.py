"""Filtered link-prediction metrics for a decoder and its tables."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from ..answer_index import AnswerIndex
from ..answers import Answers, _first_from
from ..distributed import ShardedEntities
from ..distributed.agreement import agreeing
from ..formulas.piecewise import spans
from ..formulas.ranking import TIE_SHARES, rank_from_counts
from ..options import Bias
from ..prepared import Prepared
from ..runtime.checks import as_ids, as_triples, check_choice, check_length, check_range
from ..runtime.workspace import workspace_limit
from .decoder import SIDES, Decoder, Table, Vectors, _ops_for
from .metrics import Metrics

# Enough to repay each pass over the table, and few enough for a convolutional query map.
_QUERIES_AT_ONCE = 2048
# Filtering takes a few int64 arrays with an entry for each rival.
_RIVALS_AT_ONCE = 1 << 20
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
    candidates: Mapping[str, Tensor] | None = None,
    ties: str = "realistic",
) -> Metrics:
    """Ranks the head and the tail of each triple [T, 3] among all entities, and pools the ranks.

    Args:
        known: an index of all true triples, whose other answers are not counted as rivals; None for unfiltered ranks.
        inverse: for each relation, the row of `relations` that holds its inverse. Head queries are then asked as tail
            queries.
        among: the ids of the only candidates, or a mapping from "head" and "tail" to such ids. Targets must be in it.
        candidates: for each of `sides`, the ids [T, K] of each triple's own rivals, as in OGB. A repeat counts again,
            and -1 is an empty slot. The target is never its own rival, and `known` filters these too.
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
    if candidates is not None and among is not None:
        raise ValueError("give among, which all the triples share, or candidates, which are each one's own; not both")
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
            rivals = {} if candidates is None else _checked_rivals(candidates, sides, triples, len(entities))
            if call is not None:
                call.same(triples=triples, sides=sides, own_rivals=bool(rivals))
        known = known and known.to(entities.device)
        # Nothing changes the table during this call, so it needs no copy.
        table: Table | Prepared = entities
        # A large table's codes are made afresh for each batch instead, so that memory does not grow with it.
        repays = len(triples) >= _LEAST_TO_PREPARE and not rivals
        if repays and isinstance(entities, Tensor) and entities.numel() <= workspace_limit() // 2:
            table = decoder._prepare_with(Prepared, entities)

        def ranks(span: slice, side: str) -> Tensor:
            batch, own = triples[span], rivals[side][span].to(entities.device) if rivals else None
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
            if own is not None:
                return _ranks_among_own(decoder, (*vectors, table, side), targets, own, exclude, bias, ties)
            return decoder.rank(
                *vectors, table, targets, side=side, exclude=exclude, bias=bias, among=subset, ties=ties
            )

        widest = max((own.shape[1] for own in rivals.values()), default=0)
        batches = spans(len(triples), max(min(_QUERIES_AT_ONCE, _RIVALS_AT_ONCE // (widest + 1)), 1))
        by_side = {side: Metrics.from_ranks(torch.cat([ranks(span, side) for span in batches])) for side in sides}
    return Metrics(torch.cat([metrics.ranks for metrics in by_side.values()]), by_side)


def _checked_rivals(
    candidates: Mapping[str, Tensor], sides: Sequence[str], triples: Tensor, num_entities: int
) -> dict[str, Tensor]:
    if not isinstance(candidates, Mapping):
        raise TypeError(f'candidates must map "head" and "tail" to ids [T, K], got {type(candidates).__name__}')
    for side in candidates:
        check_choice("each key of candidates", side, SIDES)
    rivals = {}
    for side in sides:
        if side not in candidates:
            raise ValueError(f"candidates has no {side!r}; to rank only one side, name it in sides")
        rivals[side] = as_ids(name := f"candidates[{side!r}]", candidates[side], ("T", "K"))
        check_length(name, len(rivals[side]), len(triples), "triple")
        check_range(name, rivals[side], num_entities, least=-1)
    return rivals


def _ranks_among_own(
    decoder: Decoder,
    question: tuple[Any, ...],
    targets: Tensor,
    rivals: Tensor,
    exclude: Answers | None,
    bias: Bias,
    ties: str,
) -> Tensor:
    queries, table = decoder._operands(*question)
    # The scores have the queries' dtype at least. In 16 bits, rivals would tie that `rank` tells apart.
    queries = queries.to(torch.promote_types(queries.dtype, torch.float32))
    ids = torch.cat([targets[:, None], rivals], 1)
    scores = _ops_for(table).score_candidates(queries, table, ids, **decoder._options({"bias": bias}, table))
    counts = (rivals >= 0) & (rivals != targets[:, None])
    if exclude is not None and len(exclude.ids):
        starts, ends = (bounds.repeat_interleave(rivals.shape[1]) for bounds in (exclude.starts, exclude.ends))
        places = _first_from(rivals.flatten(), starts, ends, exclude.ids)  # type: ignore[arg-type]
        is_known = (places < ends) & (exclude.ids[places.clamp(max=len(exclude.ids) - 1)] == rivals.flatten())
        counts &= ~is_known.view(rivals.shape)
    own, others = scores[:, :1], scores[:, 1:]
    tallies = torch.stack([(test & counts).sum(1) for test in (others > own, others == own, others.isnan())])
    return rank_from_counts(tallies, own[:, 0], ties)


def _check_triples(triples: Tensor, num_entities: int, num_relations: int) -> None:
    if len(triples) == 0:
        raise ValueError("triples must hold at least one triple, got none")
    check_range("the head column of triples", triples[:, 0], num_entities)
    check_range("the relation column of triples", triples[:, 1], num_relations)
    check_range("the tail column of triples", triples[:, 2], num_entities)
