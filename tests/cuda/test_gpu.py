"""What only a GPU can show: streams, graph capture, and sizes past CUDA's limits."""

import pytest
import torch

import kgscore

from ..marks import only_if
from ..support import METRICS, assert_near, differentiable_calls, random_answers, random_operands, value_and_gradients

needs_gpu = only_if(lambda: "cuda" in kgscore.available_backends())


def everything(metric):
    """A function that runs every op forward and backward, and its inputs."""
    calls, answers = differentiable_calls(70, 3000, metric), random_answers(70, 3000)
    target, graph = torch.randint(3000, (70,)), kgscore.Graph(torch.randint(3000, (2, 9000)), 3000, norm="weighted")
    calls["aggregate"] = lambda ops, q, e, b: ops.aggregate(graph, e, edge_weight=b.abs().repeat(3), activation="relu")

    def run(*inputs):
        results = [
            x for call in calls.values() for x in value_and_gradients(lambda *xs, f=call: f(kgscore, *xs), inputs)
        ]
        options = {"exclude": answers, "metric": metric}
        return [*results, kgscore.rank(*inputs[:2], target, **options), *kgscore.topk(*inputs[:2], 7, **options)]

    return run, random_operands(70, 3000, 40)


def test_the_workload_of_the_stream_tests_repeats():
    run, inputs = everything("l2")
    assert all(map(torch.equal, run(*inputs), run(*inputs)))


@pytest.fixture(
    params=[*((metric, torch.float32) for metric in METRICS), ("dot", torch.float16), ("dot", torch.bfloat16)], ids=str
)
def workload(request):
    """The default device is set only while it is made. Under such a mode, ops do not take the route that users get."""
    metric, dtype = request.param
    with torch.device("cuda"):
        run, inputs = everything(metric)
    return run, [tensor.to(dtype) for tensor in inputs]


@needs_gpu
def test_streams_a_side_stream_is_followed(workload):
    run, inputs = workload
    expected, late = run(*inputs), [torch.zeros_like(tensor) for tensor in inputs]
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        # A kernel on any other stream would run during this wait, and read zeros.
        torch.cuda._sleep(200_000_000)
        for copy, tensor in zip(late, inputs, strict=True):
            copy.copy_(tensor)
        actual = run(*late)
    torch.cuda.synchronize()
    assert all(map(torch.equal, actual, expected))


@needs_gpu
def test_streams_a_captured_graph_replays_on_new_values(workload):
    run, inputs = workload
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        run(*inputs)
    with torch.cuda.graph(graph, stream=stream):
        captured = run(*inputs)
    for tensor in inputs:
        tensor.mul_(0.5)
    graph.replay()
    assert all(map(torch.equal, captured, run(*inputs)))


@needs_gpu
def test_limits_more_scores_than_two_to_the_31_and_more_blocks_than_65535():
    if torch.cuda.mem_get_info()[0] < 7e9:
        pytest.skip("needs 7 GB")
    queries, entities = torch.randn(250, 4, device="cuda").half(), torch.randn(9_000_000, 4, device="cuda").half()
    for metric in ("dot", "l1"):
        corner = kgscore.score(queries, entities, metric=metric, bias=1.0)[-3:, -300:].clone()
        assert_near(corner, kgscore.reference.score(queries[-3:].double(), entities[-300:], metric=metric, bias=1.0))


@needs_gpu
def test_limits_memory_stays_within_the_workspace():
    queries, entities = (torch.randn(rows, 64, device="cuda", requires_grad=True) for rows in (1024, 1_000_000))
    with torch.device("cuda"):
        target = torch.randint(1_000_000, (1024,))
        answers = kgscore.Answers.from_pairs(torch.arange(1024), target, 1024)
    torch.mm(queries[:2], queries[:2].T).sum().backward()  # cuBLAS takes its own workspace once in each thread
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    for metric in METRICS:
        torch.autograd.grad(kgscore.bce_loss(queries, entities, answers, metric=metric), (queries, entities))
        torch.autograd.grad(kgscore.cross_entropy(queries, entities, target, metric=metric), (queries, entities))
        kgscore.topk(queries, entities, 100, exclude=answers, metric=metric)
    assert torch.cuda.max_memory_allocated() - before - entities.nbytes <= kgscore.workspace_limit("cuda")
    torch.cuda.reset_peak_memory_stats()
    output_bytes = sum(part.nbytes for part in kgscore.topk(queries, entities, 5000))
    assert torch.cuda.max_memory_allocated() - before - output_bytes <= kgscore.workspace_limit("cuda")
