"""One process's part of an entity table."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import embedding

from ..arguments import Bias, IdSets, Operands, Placement
from ..runtime.checks import FLOAT_DTYPES, as_ids, check_floats, check_range, check_same_device
from .agreement import Call, agreeing, content_of
from .peers import Peers


class ShardedEntities:
    """This process's consecutive rows of the table. The shards follow in rank order, and may be uneven or empty.

    It holds `local_rows` itself, so an optimiser's updates show. All the group's processes must make it together.
    """

    def __init__(self, local_rows: Tensor, group: "dist.ProcessGroup | None" = None) -> None:
        self.local_rows, self.group = local_rows, group
        self.peers = Peers(group, getattr(local_rows, "device", torch.device("cpu")))
        with agreeing(self.peers, "ShardedEntities"):
            check_floats("local_rows", local_rows, ("N", "d"))
        own = torch.tensor([*local_rows.shape, FLOAT_DTYPES.index(local_rows.dtype)], device=local_rows.device)
        sizes, widths, dtypes = self.peers.gather(own).T.tolist()
        if len(set(zip(widths, dtypes, strict=True))) > 1:
            kinds = ", ".join(f"{width} {FLOAT_DTYPES[dtype]}" for width, dtype in zip(widths, dtypes, strict=True))
            raise ValueError(f"local_rows must have one width and dtype on every process, got {kinds}")
        self.first_id, self.num_entities = sum(sizes[: self.peers.rank]), sum(sizes)

    def __len__(self) -> int:
        return self.num_entities

    @property
    def device(self) -> torch.device:
        return self.local_rows.device

    def own_rows(self, ids: Tensor) -> Tensor:
        """The row of `local_rows` that each of these global ids has, or -1 if it is another process's."""
        rows = ids - self.first_id
        return torch.where((rows >= 0) & (rows < len(self.local_rows)), rows, -1)

    def lookup(self, ids: Tensor, *, sparse: bool = False) -> Tensor:
        """The rows [..., d] of these global ids, on every process. Each row's gradient goes to its owner, once.

        Args:
            sparse: pass the gradient on as a sparse tensor. Autograd adds that into a loss's dense gradient, which
                saves a buffer of the shard's size.
        """
        with agreeing(self.peers, "lookup") as call:
            ids = as_ids("ids", ids, ("B",) * getattr(ids, "ndim", 1))
            check_same_device("ids", ids, "local_rows", self.local_rows)
            check_range("ids", ids, self.num_entities)
            call.same(ids=ids)
        rows = self.own_rows(ids.flatten())
        (places,) = (rows >= 0).nonzero(as_tuple=True)
        # Adding -0 leaves every bit of the owner's row as it was.
        blank = self.local_rows.new_full((len(rows), self.local_rows.shape[1]), -0.0)
        own = blank.index_copy(0, places, embedding(rows[places], self.local_rows, sparse=sparse))
        return self.peers.sum(own).view(*ids.shape, self.local_rows.shape[1])


class ShardCall:
    """The checked arguments of one op on one shard."""

    def __init__(self, operands: Operands, call: Call) -> None:
        self.operands, self.same = operands, call.same

    def checked(self, name: str, sets: IdSets) -> IdSets:
        """A device assertion would end only one process, so ids are checked here, on any device."""
        sets.check(name, self.operands.slice.total_entities)
        self.same(**{name: content_of(sets)})
        return sets


@contextmanager
def shard_call(
    name: str,
    queries: Tensor,
    entities: ShardedEntities,
    metric: str | None,
    bias: Bias,
    among: Tensor | None = None,
    sparse_grad: bool = False,
) -> Iterator[ShardCall]:
    """Check the op's other arguments inside, and use the operands afterwards."""
    if not isinstance(entities, ShardedEntities):
        raise TypeError(f"entities must be ShardedEntities, got {type(entities).__name__}")
    peers, placement = entities.peers, Placement(entities.first_id, entities.num_entities)
    with agreeing(peers, name) as call:
        metric, is_number = "dot" if metric is None else metric, isinstance(bias, Tensor) and bias.dim() == 0
        if isinstance(bias, Tensor) and is_number:
            bias = peers.shared(bias.to(peers.device))
        operands = Operands(
            queries, entities.local_rows, metric, bias, among, placement=placement, sparse_grad=sparse_grad
        )
        call.same_to_rounding(queries)
        # Each shard has its own vector, or none. A number is the same everywhere, and so is whether it is trained.
        if isinstance(bias, Tensor):
            call.same(bias=(bias.item(), bias.requires_grad) if is_number else None)
        else:
            call.same(bias=bias if bias is None else (float(bias), False))
        call.same(metric=metric, table=(len(entities), operands.dtype), among=operands.among)
        yield ShardCall(operands, call)
    operands.slice = operands.slice._replace(queries=peers.shared(queries, call.rounded))
