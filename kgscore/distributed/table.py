"""One process's part of an entity table."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields
from numbers import Real

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import embedding

from ..arguments import LossCall, Slice, check_operands
from ..arguments.calls import SliceWithIds
from ..arguments.subsets import Subset
from ..options import Bias
from ..runtime.backends import chosen_backend
from ..runtime.checks import as_ids, check_floats, check_range, check_same_device
from .agreement import Agreement, agreeing, content_of, exchange
from .peers import Peers

# The fields of an op's record that may differ between processes, or whose content is compared in another way.
_LOCAL_FIELDS = ("queries", "entities", "bias", "first_id", "backend", "starts", "ends", "ids")


class ShardedEntities:
    """This process's consecutive rows of the table. The shards follow in rank order, and may be uneven or empty.

    It holds `local_rows` itself, so an optimiser's updates show. All the group's processes must make it together.

    Args:
        local_rows: [rows of this process, d], of one width and dtype on every process.
        group: the process group; by default, the global one.
    """

    def __init__(self, local_rows: Tensor, group: "dist.ProcessGroup | None" = None) -> None:
        self.local_rows, self.group = local_rows, group
        self.peers = Peers(group, getattr(local_rows, "device", torch.device("cpu")))
        with agreeing(self.peers, "ShardedEntities"):
            check_floats("local_rows", local_rows, ("N", "d"))
        rows, width = local_rows.shape
        sizes, kinds = zip(*exchange(self.peers, [rows, f"{width} {local_rows.dtype}"]), strict=True)
        if len(set(kinds)) > 1:
            raise ValueError(f"local_rows must have one width and dtype on every process, got {', '.join(kinds)}")
        self.first_id, self.num_entities = sum(sizes[: self.peers.rank]), sum(sizes)

    def __len__(self) -> int:
        return self.num_entities

    @property
    def device(self) -> torch.device:
        """The device of this process's rows."""
        return self.local_rows.device

    def _checked_ids(self, name: str, ids: Tensor, axes: tuple[str, ...], least: int = 0) -> Tensor:
        """It waits for the device, because an op's check is an assertion there, and would end only one process."""
        check_same_device(name, ids := as_ids(name, ids, axes), "local_rows", self.local_rows)
        check_range(name, ids, self.num_entities, least)
        return ids

    def _local_ids(self, ids: Tensor) -> Tensor:
        """The row of `local_rows` that each of these global ids has, or -1 if it is another process's."""
        rows = ids - self.first_id
        return torch.where((rows >= 0) & (rows < len(self.local_rows)), rows, -1)

    def lookup(self, ids: Tensor, *, sparse: bool = False) -> Tensor:
        """Gathers rows of the whole table, on every process. Each row's gradient goes to its owner, once.

        Args:
            ids: global ids of any shape [...], the same on every process.
            sparse: pass the gradient on as a sparse tensor. Autograd adds that into a loss's dense gradient, which
                saves a buffer of the shard's size.

        Returns:
            The rows [..., d].
        """
        with agreeing(self.peers, "lookup") as agreement:
            ids = self._checked_ids("ids", ids, ("B",) * getattr(ids, "ndim", 1))
            agreement.same(ids=ids)
        rows = self._local_ids(ids.flatten())
        (places,) = (rows >= 0).nonzero(as_tuple=True)
        # Adding -0 leaves every bit of the owner's row as it was.
        blank = self.local_rows.new_full((len(rows), self.local_rows.shape[1]), -0.0)
        part = blank.index_copy(0, places, embedding(rows[places], self.local_rows, sparse=sparse))
        return self.peers.sum(part).view(*ids.shape, self.local_rows.shape[1])


@contextmanager
def checking_shard(
    name: str,
    call: Slice,
    entities: ShardedEntities,
    bias: Bias,
    among: Tensor | None = None,
    sparse_grad: bool = False,
    follows_autocast: bool = False,
) -> Iterator[tuple[Agreement, Subset | None]]:
    """Completes the record of an op on this process's shard. Check the op's other arguments inside the block, and put
    them into the record, which is then compared with the other processes'."""
    peers = entities.peers
    with agreeing(peers, name) as agreement:
        # Each shard has its own vector, or none. A number is the same everywhere, and so is whether it is trained.
        number = None
        if isinstance(bias, Tensor) and bias.dim() == 0:
            bias = peers.shared(bias.to(peers.device))
            number = bias.item(), bias.requires_grad
        call.first_id, call.whole_table, call.backend = entities.first_id, entities.num_entities, chosen_backend()
        among = None if among is None else entities._checked_ids("among", among, ("M",))
        subset = check_operands(call, bias, among, sparse_grad, follows_autocast=follows_autocast)
        agreement.same(bias=(float(bias), False) if isinstance(bias, Real) else number)
        queries, agreement.queries = call.queries, call.queries.detach()
        agreement.same(queries=(queries.shape, queries.dtype, queries.requires_grad and torch.is_grad_enabled()))
        agreement.same(table=len(entities), among=subset and subset.ids)
        yield agreement, subset
        if isinstance(call, LossCall):
            agreement.same(**{call.ids_name: _ids_of(call, call.ids_name)}, exclude=_ids_of(call.exclusions, "exclude"))
        elif isinstance(call, SliceWithIds):
            agreement.same(exclude=_ids_of(call, "exclude"))
        names = [field.name for field in fields(call) if field.name.removeprefix("exclude_") not in _LOCAL_FIELDS]
        agreement.same(**{name: getattr(call, name) for name in names})
    call.queries = peers.shared(call.queries, agreement.queries)


def _ids_of(call: SliceWithIds, name: str) -> Tensor | None:
    call.check_ids(name)  # on the host, as in `_checked_ids`
    return call.ids if (answers := call.answers) is None else content_of(answers)


def local_rows(entities: ShardedEntities) -> Tensor:
    if not isinstance(entities, ShardedEntities):
        raise TypeError(f"entities must be ShardedEntities, got {type(entities).__name__}")
    return entities.local_rows
