"""Filtered link-prediction metrics for a decoder and its tables."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, Literal, TypedDict, get_args

import torch
from torch import Tensor, nn

from ..answer_index import AnswerIndex
from ..answers import Answers, _first_from
from ..distributed import ShardedEntities
from ..distributed.agreement import agreeing
from ..formulas.piecewise import spans
from ..formulas.ranking import rank_from_counts
from ..options import Bias, Side
from ..prepared import Prepared
from ..runtime.checks import as_ids, as_triples, check_choice, check_length, check_range
from ..runtime.workspace import workspace_limit
from .decoder import SIDES, Decoder, Table, Vectors
from .metrics import Metrics

# Enough queries to amortise a pass over the table, and few enough for the activations of a convolutional query map.
_QUERIES_AT_ONCE = 2048
# Filtering takes a few int64 arrays with an entry for each candidate.
_CANDIDATES_AT_ONCE = 1 << 20
# For fewer triples, quantising the table takes longer than it saves.
_MIN_TRIPLES_TO_PREPARE = 32

TieRule = Literal["optimistic", "realistic", "pessimistic"]


class EvaluateOptions(TypedDict, total=False):
    """The optional keywords of `evaluate`."""

    inverse: Tensor | None
    sides: Side | Sequence[Side]
    bias: Bias
    among: Tensor | Mapping[Side, Tensor | None] | None
    candidates: Mapping[Side, Tensor] | None
    ties: TieRule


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


def evaluate(
    decoder: Decoder,
    entities: Table,
    relations: Vectors,
    triples: Tensor,
    *,
    known: AnswerIndex | None,
    inverse: Tensor | None = None,
    sides: Side | Sequence[Side] = ("head", "tail"),
    bias: Bias = None,
    among: Tensor | Mapping[Side, Tensor | None] | None = None,
    candidates: Mapping[Side, Tensor] | None = None,
    ties: TieRule = "realistic",
) -> Metrics:
    """Ranks the head and the tail of each triple among all entities, and summarises the ranks.

    The decoder runs in evaluation mode, without gradients. The call keeps the table's 8-bit codes, about d + 20 bytes
    an entity, if they fit half the workspace.

    Args:
        decoder: the scoring function.
        entities: the entity table [N, d], in any form that the decoder takes.
        relations: the relation table.
        triples: ids [T, 3], as head, relation, tail.
        known: an index of all the true triples, whose other answers do not count against a target. None gives
            unfiltered ranks.
        inverse: ids [R]: for each relation, the row of `relations` that holds its inverse. Head queries are then asked
            as tail queries.
        sides: the ends of the triples to rank.
        bias: a number or a tensor [N], added to the scores.
        among: the ids of the only entities to consider, or a mapping from `"head"` and `"tail"` to such ids. They must
            include the targets.
        candidates: for each of `sides`, the ids [T, K] that each triple's target is ranked against, as in OGB. A repeat
            counts again, and -1 is an empty slot. The target never counts against itself, and `known` filters these
            ids too.
        ties: as in [`rank`][kgscore.rank].

    Returns:
        The metrics of all the ranks together. Their `head` and `tail` give one side's.

    Raises:
        ValueError: if a rank is NaN.

    Examples:
        >>> entities, relations = torch.tensor([[0.0], [1.0], [1.2], [5.0]]), torch.tensor([[1.0]])
        >>> triples = torch.tensor([[0, 0, 1], [0, 0, 2]])
        >>> kgscore.evaluate(kgscore.TransE(), entities, relations, triples, known=None).tail.mrr
        0.75
        >>> kgscore.evaluate(kgscore.TransE(), entities, relations, triples, known=kgscore.AnswerIndex(triples)).mrr
        1.0
    """
    if known is not None and not isinstance(known, AnswerIndex):
        raise TypeError(f"known must be an AnswerIndex or None, got {type(known).__name__}")
    check_choice("ties", ties, get_args(TieRule))
    sides = [sides] if isinstance(sides, str) else list(dict.fromkeys(sides))
    if not sides:
        raise ValueError('sides must name "head", "tail" or both, got none')
    for side in sides:
        check_choice("each of sides", side, SIDES)
    subsets = among if isinstance(among, Mapping) else dict.fromkeys(SIDES, among)
    for side in subsets:
        check_choice("each key of among", side, SIDES)
    if candidates is not None and among is not None:
        raise ValueError(
            "give among, which all the triples share, or candidates, which differ for each triple; not both"
        )
    with evaluation_mode(decoder):
        # A tensor is left in the form that it came in, so that the ranks are those that `decoder.rank` gives on it.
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
            lists = {} if candidates is None else _checked_candidates(candidates, sides, triples, len(entities))
            if call is not None:
                call.same(triples=triples, sides=sides, candidates=bool(lists))
        known = known and known.to(entities.device)
        # Nothing changes the table during this call, so it needs no copy.
        table: Table | Prepared = entities
        # A large table's 8-bit codes are made again for each batch instead, so that memory does not grow with it.
        worth_preparing = len(triples) >= _MIN_TRIPLES_TO_PREPARE and not lists
        if worth_preparing and isinstance(entities, Tensor) and entities.numel() <= workspace_limit() // 2:
            table = decoder._prepare_with(Prepared, entities)

        def ranks(span: slice, side: Side) -> Tensor:
            batch, listed = triples[span], lists[side][span].to(entities.device) if lists else None
            heads, kinds, tails = batch.unbind(1)
            anchors, targets = (heads, tails) if side == "tail" else (tails, heads)
            exclude = None
            if known is not None:
                exclude = known.tails(heads, kinds) if side == "tail" else known.heads(kinds, tails)
            subset = subsets.get(side)
            subset = None if subset is None else as_ids("among", subset, ("M",)).to(entities.device)
            if side == "head" and inverse is not None:
                kinds, side = inverse[kinds], "tail"
            rows = entities.index_select(0, anchors) if isinstance(entities, Tensor) else entities.lookup(anchors)
            chosen = tuple(part.index_select(0, kinds) for part in parts)
            vectors: tuple[Tensor, Any] = rows, chosen[0] if len(chosen) == 1 else chosen
            if listed is not None:
                return _ranks_among_candidates(
                    decoder, decoder.query(*vectors, side), table, targets, listed, exclude, bias, ties
                )
            return decoder.rank(
                *vectors, table, targets, side=side, exclude=exclude, bias=bias, among=subset, ties=ties
            )

        widest = max((ids.shape[1] for ids in lists.values()), default=0)
        batches = spans(len(triples), max(min(_QUERIES_AT_ONCE, _CANDIDATES_AT_ONCE // (widest + 1)), 1))
        by_side: dict[str, Metrics] = {
            side: Metrics.from_ranks(torch.cat([ranks(span, side) for span in batches])) for side in sides
        }
    return Metrics(torch.cat([metrics.ranks for metrics in by_side.values()]), by_side)


def _checked_candidates(
    candidates: Mapping[Side, Tensor], sides: Sequence[Side], triples: Tensor, num_entities: int
) -> dict[Side, Tensor]:
    if not isinstance(candidates, Mapping):
        raise TypeError(f'candidates must map "head" and "tail" to ids [T, K], got {type(candidates).__name__}')
    for side in candidates:
        check_choice("each key of candidates", side, SIDES)
    checked = {}
    for side in sides:
        if side not in candidates:
            raise ValueError(f"candidates has no {side!r}; to rank only one side, name it in sides")
        checked[side] = as_ids(name := f"candidates[{side!r}]", candidates[side], ("T", "K"))
        check_length(name, len(checked[side]), len(triples), "triple")
        check_range(name, checked[side], num_entities, least=-1)
    return checked


def _ranks_among_candidates(
    decoder: Decoder,
    queries: Tensor,
    table: Table | Prepared,
    targets: Tensor,
    candidates: Tensor,
    exclude: Answers | None,
    bias: Bias,
    ties: TieRule,
) -> Tensor:
    # The scores have the queries' dtype at least. In 16 bits, candidates would tie that `rank` tells apart.
    queries = queries.to(torch.promote_types(queries.dtype, torch.float32))
    ids = torch.cat([targets[:, None], candidates], 1)
    scores = decoder._run("score_candidates", queries, table, {"bias": bias}, ids)
    competes = (candidates >= 0) & (candidates != targets[:, None])
    if exclude is not None and len(exclude.ids):
        starts, ends = (bounds.repeat_interleave(candidates.shape[1]) for bounds in (exclude.starts, exclude.ends))
        places = _first_from(candidates.flatten(), starts, ends, exclude.ids)  # type: ignore[arg-type]
        is_known = (places < ends) & (exclude.ids[places.clamp(max=len(exclude.ids) - 1)] == candidates.flatten())
        competes &= ~is_known.view(candidates.shape)
    target, others = scores[:, :1], scores[:, 1:]
    counts = torch.stack([(test & competes).sum(1) for test in (others > target, others == target, others.isnan())])
    return rank_from_counts(counts, target[:, 0], ties)


def _check_triples(triples: Tensor, num_entities: int, num_relations: int) -> None:
    if len(triples) == 0:
        raise ValueError("triples must hold at least one triple, got none")
    check_range("the head column of triples", triples[:, 0], num_entities)
    check_range("the relation column of triples", triples[:, 1], num_relations)
    check_range("the tail column of triples", triples[:, 2], num_entities)
