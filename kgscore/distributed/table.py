"""One process's part of an entity table."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import embedding

from ..arguments import Slice, check_operands
from ..arguments.calls import SliceWithIds
from ..arguments.subsets import Subset
from ..options import Bias
from ..runtime.backends import chosen_backend
from ..runtime.checks import FLOAT_DTYPES, as_ids, check_floats, check_range, check_same_device
from .agreement import Agreement, agreeing, content_of
from .peers import Peers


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
        shape = torch.tensor([*local_rows.shape, FLOAT_DTYPES.index(local_rows.dtype)], device=local_rows.device)
        sizes, widths, dtypes = self.peers.gather(shape).T.tolist()
        if len(set(zip(widths, dtypes, strict=True))) > 1:
            kinds = ", ".join(f"{width} {FLOAT_DTYPES[dtype]}" for width, dtype in zip(widths, dtypes, strict=True))
            raise ValueError(f"local_rows must have one width and dtype on every process, got {kinds}")
        self.first_id, self.num_entities = sum(sizes[: self.peers.rank]), sum(sizes)

    def __len__(self) -> int:
        return self.num_entities

    @property
    def device(self) -> torch.device:
        """The device of this process's rows."""
        return self.local_rows.device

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
            ids = as_ids("ids", ids, ("B",) * getattr(ids, "ndim", 1))
            check_same_device("ids", ids, "local_rows", self.local_rows)
            check_range("ids", ids, self.num_entities)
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
    """Completes the record of an op on this process's shard. Check the op's other arguments inside the block."""
    peers = entities.peers
    with agreeing(peers, name) as agreement:
        is_number = isinstance(bias, Tensor) and bias.dim() == 0
        if isinstance(bias, Tensor) and is_number:
            bias = peers.shared(bias.to(peers.device))
        call.first_id, call.whole_table, call.backend = entities.first_id, entities.num_entities, chosen_backend()
        subset = check_operands(call, bias, among, sparse_grad, follows_autocast=follows_autocast)
        agreement.same_to_rounding(call.queries)
        # Each shard has its own vector, or none. A number is the same everywhere, and so is whether it is trained.
        if isinstance(bias, Tensor):
            agreement.same(bias=(bias.item(), bias.requires_grad) if is_number else None)
        else:
            agreement.same(bias=bias if bias is None else (float(bias), False))
        agreement.same(metric=call.metric, table=(len(entities), call.dtype), among=subset and subset.ids)
        yield agreement, subset
    call.queries = peers.shared(call.queries, agreement.rounded)


def local_rows(entities: ShardedEntities) -> Tensor:
    if not isinstance(entities, ShardedEntities):
        raise TypeError(f"entities must be ShardedEntities, got {type(entities).__name__}")
    return entities.local_rows


def agree_on_ids(agreement: Agreement, call: SliceWithIds, name: str) -> None:
    """A device assertion would end only one process, so ids are checked here, on any device."""
    call.check_ids(name)
    agreement.same(**{name: call.ids if (answers := call.answers) is None else content_of(answers)})
