"""Filtered link-prediction metrics for a decoder and its tables."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Literal, TypedDict, get_args

import torch
from torch import Tensor, nn

from ..answer_index import AnswerIndex
from ..answers import Answers, first_from
from ..distributed import ShardedEntities
from ..distributed.agreement import agreeing
from ..formulas.piecewise import spans
from ..formulas.ranking import count_candidates, rank_from_counts
from ..options import Bias, Side
from ..prepared import Prepared
from ..runtime.checks import as_ids, as_triples, check_choice, check_length, check_range
from ..runtime.workspace import workspace_limit
from .decoder import SIDES, Decoder, Table
from .lookups import Vectors, map_vectors, tensors_of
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
        entities: the entity table [N, d], in any form that the decoder takes, as is the table `relations`.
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
        The metrics of all the ranks together. Their `head` and `tail` give one side's. A NaN rank raises.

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
    if not (candidates is None or isinstance(candidates, Mapping)):
        raise TypeError(f'candidates must map "head" and "tail" to ids [T, K], got {type(candidates).__name__}')
    subsets = among if isinstance(among, Mapping) else dict.fromkeys(SIDES, among)
    for name, named in (("of sides", sides), ("key of among", subsets), ("key of candidates", candidates or ())):
        for side in named:
            check_choice(f"each {name}", side, SIDES)
    if candidates is not None and among is not None:
        raise ValueError("give among, which all triples share, or candidates, which differ for each triple; not both")
    with evaluation_mode(decoder):
        # A tensor is left in the form that it came in, so that the ranks are those that `decoder.rank` gives on it.
        entities = entities if isinstance(entities, (Tensor, ShardedEntities)) else decoder.as_real(entities)
        relations, device, size = decoder._relation(relations), entities.device, len(entities)
        # On shards, a process with other triples would make more or fewer calls, and leave its peers waiting.
        with nullcontext() if isinstance(entities, Tensor) else agreeing(entities.peers, "evaluate") as call:
            triples, num_relations = as_triples("triples", triples).to(device), len(tensors_of(relations)[0])
            if len(triples) == 0:
                raise ValueError("triples must hold at least one triple, got none")
            if inverse is not None:
                check_range("inverse", inverse := as_ids("inverse", inverse, ("R",)).to(device), num_relations)
                num_relations = min(len(inverse), num_relations)
            check_range("the head column of triples", triples[:, 0], size)
            check_range("the relation column of triples", triples[:, 1], num_relations)
            check_range("the tail column of triples", triples[:, 2], size)
            lists = {side: _listed(candidates, side, triples, size) for side in sides if candidates is not None}
            if call is not None:
                call.same(triples=triples, sides=sides, candidates=bool(lists))
        known = known and known.to(device)
        # Nothing changes the table during this call, so it needs no copy.
        table: Table | Prepared = entities
        # A large table's 8-bit codes are made again for each batch instead, so that memory does not grow with it.
        worth_preparing = len(triples) >= _MIN_TRIPLES_TO_PREPARE and not lists
        if worth_preparing and isinstance(entities, Tensor) and entities.numel() <= workspace_limit() // 2:
            table = decoder._prepare_with(Prepared, entities)

        def ranks(span: slice, side: Side) -> Tensor:
            heads, kinds, tails = triples[span].unbind(1)
            anchors, targets = (heads, tails) if side == "tail" else (tails, heads)
            asked, exclude = side, None
            if known is not None:
                exclude = known.tails(heads, kinds) if side == "tail" else known.heads(kinds, tails)
            if side == "head" and inverse is not None:
                asked, kinds = "tail", inverse[kinds]
            rows = entities.index_select(0, anchors) if isinstance(entities, Tensor) else entities.lookup(anchors)
            vectors = rows, map_vectors(lambda part: part.index_select(0, kinds), relations)
            if lists:
                listed = torch.column_stack([targets, lists[side][span].to(device)])
                queries = decoder.query(*vectors, asked)
                # The scores have the queries' dtype at least. In 16 bits, candidates would tie that `rank` tells apart.
                queries = queries.to(torch.promote_types(queries.dtype, torch.float32))
                scores = decoder._run("score_candidates", queries, table, {"bias": bias}, listed)
                return _ranks_among_candidates(scores, listed, exclude, ties)
            ids = None if subsets.get(side) is None else as_ids("among", subsets[side], ("M",)).to(device)
            return decoder.rank(*vectors, table, targets, side=asked, exclude=exclude, bias=bias, among=ids, ties=ties)

        widest = max((ids.shape[1] for ids in lists.values()), default=0)
        batches = spans(len(triples), max(min(_QUERIES_AT_ONCE, _CANDIDATES_AT_ONCE // (widest + 1)), 1))
        by_side: dict[str, Metrics] = {
            side: Metrics.from_ranks(torch.cat([ranks(span, side) for span in batches])) for side in sides
        }
    return Metrics(torch.cat([metrics.ranks for metrics in by_side.values()]), by_side)


def _listed(candidates: Mapping[Side, Tensor], side: Side, triples: Tensor, num_entities: int) -> Tensor:
    """One side's candidates, checked."""
    if side not in candidates:
        raise ValueError(f"candidates has no {side!r}; to rank only one side, name it in sides")
    ids = as_ids(name := f"candidates[{side!r}]", candidates[side], ("T", "K"))
    check_length(name, len(ids), len(triples), "triple")
    check_range(name, ids, num_entities, least=-1)
    return ids


def _ranks_among_candidates(scores: Tensor, ids: Tensor, exclude: Answers | None, ties: TieRule) -> Tensor:
    """The first column of `ids` [B, 1 + K] and of their `scores` is the target, and the rest are its candidates."""
    candidates = ids[:, 1:]
    competes = (candidates >= 0) & (candidates != ids[:, :1])
    if exclude is not None and len(exclude.ids):
        starts, ends = (bounds.repeat_interleave(candidates.shape[1]) for bounds in (exclude.starts, exclude.ends))
        places = first_from(candidates.flatten(), starts, ends, exclude.ids)
        is_known = (places < ends) & (exclude.ids[places.clamp(max=len(exclude.ids) - 1)] == candidates.flatten())
        competes &= ~is_known.view(candidates.shape)
    return rank_from_counts(count_candidates(scores[:, 1:], scores[:, 0], competes), scores[:, 0], ties)
