"""Whatever goes wrong, every process gets an error and none waits for ever."""

import os
from datetime import timedelta
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from torch.autograd import forward_ad

import kgscore
from kgscore import Answers, distributed
from kgscore.arguments import subsets
from kgscore.distributed import ShardedEntities

from ..marks import only_if
from ..support import answers_of
from .processes import Processes


def check_bad_ids():
    table, queries = ShardedEntities(torch.randn(5, 4)), torch.randn(1, 4)
    for bad in (-1, len(table)):
        for call in (
            lambda ids: table.lookup(ids),
            lambda ids: distributed.cross_entropy(queries, table, ids),
            lambda ids: distributed.rank(queries, table, ids),
            lambda ids: distributed.topk(queries, table, 2, among=ids),
            lambda ids: distributed.topk(queries, table, 2, exclude=answers_of(ids.tolist())),
            lambda ids: distributed.bce_loss(queries, table, answers_of(ids.tolist())),
        ):
            with pytest.raises(IndexError, match=f"holds the id {bad}"):
                call(torch.tensor([bad]))
    # On CUDA the op's check of `among` raises nothing on the host.
    with patch.object(subsets, "ids_in_range", lambda name, ids, limit: ids), pytest.raises(IndexError, match="among"):
        distributed.topk(queries, table, 2, among=torch.tensor([len(table)]))
    with pytest.raises(TypeError, match="entities must be ShardedEntities, got Tensor"):
        distributed.topk(queries, table.local_rows, 2)
    assert torch.equal(table.lookup(torch.tensor([0])), table.local_rows[:1])


def test_a_bad_id_raises_on_every_process_and_leaves_the_group_usable(processes):
    processes.run(check_bad_ids)


def check_one_process_differs():
    odd = dist.get_rank() == 1
    table, queries = ShardedEntities(torch.randn(5, 4)), torch.randn(6, 4)
    with pytest.raises(IndexError if odd else RuntimeError, match="the id 99" if odd else "on process 1"):
        table.lookup(torch.tensor([99 * odd]))
    with pytest.raises(ValueError if odd else RuntimeError, match="bias must have" if odd else "on process 1"):
        distributed.topk(queries, table, 2, bias=torch.zeros(5 + odd))
    with pytest.raises(ValueError, match=r"one width and dtype on every process, got 4 torch\.float32, 5"):
        ShardedEntities(torch.randn(5, 4 + odd))
    for call in (
        lambda: table.lookup(torch.tensor([1, 2]).roll(int(odd))),
        lambda: distributed.topk(queries, table, 2 + odd),
        lambda: distributed.topk(queries[odd:], table, 2),
        lambda: distributed.topk(queries.roll(int(odd), 0), table, 2),
        lambda: distributed.cross_entropy(queries, table, torch.arange(6) + odd),
        lambda: distributed.cross_entropy(queries.clone().requires_grad_(odd), table, torch.arange(6)),
    ):
        with pytest.raises(ValueError, match="those of process 1 differ"):
            call()
    # Queries that differ by rounding are taken from the first process, so that all score the same ones.
    assert all(
        map(torch.equal, distributed.topk(queries * (1 + 1e-6 * odd), table, 2), distributed.topk(queries, table, 2))
    )


def check_the_content_is_compared():
    odd = int(dist.get_rank() == 1)
    table, queries, target = ShardedEntities(torch.randn(5, 4)), torch.randn(300, 4), torch.arange(300) % 6
    normed = torch.nn.functional.layer_norm(queries.roll(odd, 1), [4])
    one_element = queries.index_put((torch.tensor(200), torch.tensor(1)), torch.tensor(0.01 * odd), accumulate=True)
    # The same counts and the same sums.
    sets, same = answers_of(*[[0, 3]] * 299, [1, 2] if odd else [0, 3]), answers_of(*[[0]] * 300)
    for argument, call in (
        ("answers", lambda: distributed.bce_loss(queries, table, sets)),
        ("target", lambda: distributed.cross_entropy(queries, table, sets)),
        ("exclude", lambda: distributed.rank(queries, table, target, exclude=sets)),
        ("among", lambda: distributed.topk(queries, table, 2, among=sets[-1:].pairs()[1])),
        ("columns", lambda: distributed.score(queries, table, among=torch.tensor([1, 2]).roll(odd))),
        ("candidates", lambda: distributed.score_candidates(queries, table, target.roll(odd)[:, None])),
        ("queries", lambda: distributed.topk(normed, table, 2)),
        ("queries", lambda: distributed.topk(one_element, table, 2)),
        ("queries", lambda: distributed.topk(torch.tensor([[100.0, odd, 0, 0]]).bfloat16(), table, 2)),
        ("metric", lambda: distributed.topk(queries, table, 2, metric=["l1", "l2"][odd])),
        ("reduction", lambda: distributed.cross_entropy(queries, table, target, reduction=["mean", "sum"][odd])),
        ("label_smoothing", lambda: distributed.bce_loss(queries, table, same, label_smoothing=0.1 * odd)),
        ("smoothing_rule", lambda: distributed.bce_loss(queries, table, same, smoothing_rule=["torch", "conve"][odd])),
        ("ties", lambda: distributed.rank(queries, table, target, ties=["optimistic", "realistic"][odd])),
        ("weights", lambda: distributed.bce_loss(queries, table, same, weights=torch.ones(300) + odd)),
        ("exclude", lambda: distributed.bce_loss(queries, table, same, exclude=sets)),
        ("activation", lambda: distributed.score(queries, table, activation=[None, "tanh"][odd])),
        ("bias", lambda: distributed.topk(queries, table, 2, bias=1.0 + odd)),
        ("op", lambda: (distributed.rank if odd else distributed.cross_entropy)(queries, table, target)),
    ):
        with pytest.raises(ValueError, match=f"those of process 1 differ from those of process 0 in the {argument};"):
            call()
    # The same sets, stored another way.
    stored = Answers(torch.full((300,), 2), torch.full((300,), 3), torch.tensor([5, 4, 0])) if odd else same
    assert distributed.bce_loss(queries, table, stored) == distributed.bce_loss(queries, table, same)


@only_if(lambda processes: processes > 1)
def test_arguments_that_differ_between_processes(processes):
    processes.run(check_one_process_differs)
    processes.run(check_the_content_is_compared)


def check_higher_derivatives_raise(backend):
    table, queries = ShardedEntities(torch.randn(5, 4, requires_grad=True)), torch.randn(1, 4, requires_grad=True)
    for call in (
        lambda q: distributed.cross_entropy(q, table, torch.tensor([0])),
        lambda q: distributed.bce_loss(q, table, answers_of([0])),
        lambda q: distributed.score(q, table).sum(),
    ):
        with kgscore.use_backend(backend):
            for source in (queries, table.local_rows):
                with pytest.raises(RuntimeError, match="no second derivative"):
                    torch.autograd.grad(call(queries), source, create_graph=True)
            with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="jvp"):
                call(forward_ad.make_dual(queries, queries))
            with forward_ad.dual_level(), pytest.raises(RuntimeError, match="has a tangent"):
                torch.autograd.grad(call(queries), table.local_rows, forward_ad.make_dual(*torch.ones(2)))


@pytest.mark.parametrize("backend", ["auto", "reference"])
def test_a_gradient_penalty_or_a_tangent_is_refused_and_not_dropped(processes, backend):
    processes.run(check_higher_derivatives_raise, backend)


def use_a_group_of_the_last_two():
    group = dist.new_group([1, 2])
    if dist.get_rank() == 0:
        with pytest.raises(ValueError, match="group must include this process"):
            ShardedEntities(torch.ones(1, 1), group)
        return None
    table = ShardedEntities(torch.full((2, 1), float(dist.get_rank())), group)
    return distributed.topk(torch.ones(1, 1), table, 3)[1].tolist()


@only_if(lambda processes: processes > 2)
def test_a_subgroup(processes):
    assert processes.run(use_a_group_of_the_last_two) == [None, [[2, 3, 0]], [[2, 3, 0]]]


def lose_a_peer(how):
    dist.barrier()
    table = ShardedEntities(torch.randn(5, 4), dist.new_group(timeout=timedelta(seconds=3)))
    loss = distributed.cross_entropy(torch.randn(2, 4, requires_grad=True), table, torch.tensor([0, 9]))
    if dist.get_rank() == 1:
        return os._exit(1) if how == "dead" else how
    with pytest.raises(RuntimeError):
        loss.backward()
    return "raised"


def test_a_silent_or_dead_peer_ends_in_an_error():
    with Processes(2) as processes:
        for how in ("silent", "dead"):
            assert processes.run(lose_a_peer, how) == ["raised", how]
