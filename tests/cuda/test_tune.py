"""`kgscore tune`, and the defaults that it stores. They run on the host build, with a made-up clock."""

import json
import os
import runpy
import time
import warnings
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist

import kgscore
from kgscore import tuning
from kgscore.arguments import Slice
from kgscore.cli import main
from kgscore.kernels import cuda
from kgscore.kernels.cuda import card, losses, routes
from kgscore.runtime import backends, cards

from ..distributed.processes import Processes
from ..marks import only_if
from ..support import assert_matches_reference, differentiable_calls, random_operands

on_the_host_build = only_if(lambda: backends.CUDA_ON_HOST)
# B, N, d on the edge of each class of shapes.
SHAPES = {
    "few": (127, 200_000, 300),
    "wide": (128, 200_000, 257),
    "small": (128, 119_999, 256),
    "large": (128, 120_000, 64),
}
TINY = (6, 24, 64)


@pytest.fixture(autouse=True)
def _untuned(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(routes, "SWITCH", "")
    routes._default_variants.cache_clear()
    yield
    routes._default_variants.cache_clear()


def store(**variants):
    card.tuning_file(-1).parent.mkdir(exist_ok=True)
    card.tuning_file(-1).write_text(json.dumps({"variants": {name: variants.get(name, []) for name in SHAPES}}))
    routes._default_variants.cache_clear()


def in_use():
    """The variants that a new process would take, for each class of shapes that has any."""
    routes._default_variants.cache_clear()
    return {name: list(variants.values()) for name, variants in routes.variants_in_use(-1).items() if variants}


def call_of(num_queries, rows, width, **fields):
    return Slice(torch.empty(num_queries, width), torch.empty(1, width).expand(rows, width), "dot", **fields)


@pytest.fixture
def tune(monkeypatch, capsys):
    """Runs some trials in this process. A variant's replayed and eager times are given, and all others are 1."""

    def run(names, times, shapes=("small",), status=0):
        def clock(call, device_type):
            latest = [*routes.variants_in_use(-1)["few"].values(), None][-2:][0]
            return times.get((latest, call.args[1][1].shape[0]), times.get(latest, (1.0, 1.0)))

        monkeypatch.setattr(tuning, "TRIALS", {name: tuning.TRIALS[name] for name in names})
        monkeypatch.setattr(tuning, "shapes", lambda _: {name: (6, 24 + i, 64) for i, name in enumerate(shapes)})
        monkeypatch.setattr(tuning, "in_new_process", lambda function: function())
        monkeypatch.setattr(tuning, "_replayed_and_eager_seconds", clock)
        assert main(["tune", "--device", "cpu"]) == status
        return capsys.readouterr()

    return run


@on_the_host_build
def test_every_route_passes_its_check_and_the_fastest_variants_become_the_defaults(tune, capsys):
    fastest = ["bce_chunks 128MB", "softmax_chunks 32MB", "split_product", "split 4x32", "fused 2x32", "screen"]
    times = {variant: (0.5**i, 0.5**i) for i, variant in enumerate(fastest, 1)} | {"bce_chunks 32MB": (0.6, 0.6)}
    out = tune(tuning.TRIALS, times).out
    assert in_use() == {"small": fastest}
    assert card.describe_setup(-1) in out and "- **Verdict on fused:** on for small" in out
    assert "| bce_chunks 128MB | small | bce_loss | float32 | 1000.000 | 1000.000 | 500.000 | 2.00x |" in out
    assert main(["info"]) == 0
    out = capsys.readouterr().out
    assert f"  tuning      {card.tuning_file(-1)}\n" in out
    assert f"  small       {', '.join(fastest)}\n  large       the plain path" in out


@on_the_host_build
@pytest.mark.parametrize(
    ("replayed", "eager", "wins"), [(0.9, 1.05, True), (0.92, 0.5, False), (0.5, 1.06, False)], ids=str
)
def test_a_variant_must_gain_a_tenth_and_lose_no_eager_time(tune, replayed, eager, wins):
    out = tune(["screen"], {"screen": (replayed, eager)}).out
    assert in_use() == ({"small": ["screen"]} if wins else {})
    assert ("off, as it is no faster" in out) != wins


@on_the_host_build
def test_each_class_of_shapes_has_a_verdict_and_a_route_must_beat_the_earlier_winners(tune):
    times = {("bce_chunks 32MB", 24): (0.5, 0.5), "screen": (0.7, 0.7)}
    tune(["bce_chunks", "screen"], times, shapes=("small", "large"))
    assert in_use() == {"small": ["bce_chunks 32MB"], "large": ["screen"]}


@on_the_host_build
@pytest.mark.parametrize("factor", [1 + 1e-5, torch.nan])
def test_a_fast_route_with_an_inexact_gradient_stays_off(tune, monkeypatch, factor):
    def inexact(call, value, out, *rest):
        result = right(call, value, out, *rest)
        if routes.route_for("split", call) and out.entities is not None:
            out.entities.mul_(factor)
        return result

    kgscore.backend()  # the self-check, which this fault is not for
    right = cuda.loss
    monkeypatch.setattr(cuda, "loss", inexact)
    store(small=["split 8x32"])
    out, err = tune(["split", "screen"], {"split 8x32": (0.2, 0.2), "screen": (0.5, 0.5)}, status=1)
    assert in_use() == {"small": ["screen"]}
    assert "its error is over 4 times PyTorch's" in out and "the trial of split failed" in err


@on_the_host_build
@pytest.mark.parametrize(("is_checked", "cause"), [(True, "its error is over"), (False, "failed kgscore's self-check")])
def test_a_fast_screen_with_a_wrong_rank_stays_off(tune, monkeypatch, is_checked, cause):
    def wrong(call, scores, counts):
        right(call, scores, counts)
        counts[0, 0] += routes.route_for("screen", call) is not None

    right = cuda.rank
    monkeypatch.setattr(cuda, "rank", wrong)
    monkeypatch.setattr(cards, "_checked", {-1} if is_checked else set())
    monkeypatch.setattr(cards, "_problems", {})
    assert cause in tune(["screen"], {"screen": (0.5, 0.5)}, status=1).out
    assert in_use() == {}


@on_the_host_build
def test_a_card_without_the_tensor_core_kernels_gets_no_route(tune, monkeypatch):
    monkeypatch.setattr(routes, "shared_bytes", lambda device: 0)
    assert tune(routes.ROUTES, {}).out.count("off, as it needs sm_80 or later") == len(routes.ROUTES)
    monkeypatch.setattr(routes, "SWITCH", "1")
    assert in_use() == {}


@on_the_host_build
def test_a_folder_that_cannot_be_written_still_leaves_the_table(tune, tmp_path):
    (tmp_path / "kgscore").write_text("a file in the folder's place")
    out, err = tune(["screen"], {"screen": (0.5, 0.5)}, status=1)
    assert "| screen | small | rank |" in out and str(tmp_path / "kgscore") in err and in_use() == {}
    assert "set XDG_CACHE_HOME" in err


@on_the_host_build
def test_a_trial_runs_in_a_new_process_on_the_real_clock():
    outcomes = tuning.in_new_process(partial(tuning.trial, "screen", -1, {name: [] for name in SHAPES}))
    assert [outcome.shape_class for outcome in outcomes] == list(SHAPES)
    assert all(min(times) > 0 and error == 0 for outcome in outcomes for _, _, *times, error in outcome.rows)


@on_the_host_build
@pytest.mark.parametrize(
    ("function", "seconds", "cause"),
    [
        (partial(os._exit, 1), 100, "its process crashed"),
        (partial(time.sleep, 600), 1, "took over 1 seconds"),
        (partial(torch.empty, -1), 100, "negative dimension"),
    ],
)
def test_a_crash_a_hang_or_an_error_ends_only_the_trial(function, seconds, cause):
    with pytest.raises(RuntimeError, match=cause):
        tuning.in_new_process(function, seconds)


def test_a_graph_is_captured_once_after_the_warm_up_and_then_replayed(monkeypatch):
    events = []

    @contextmanager
    def capture(graph, stream):
        events.append(f"capture on {stream}")
        yield
        events.append("end")

    replay = SimpleNamespace(replay=partial(events.append, "replay"))
    monkeypatch.setattr(tuning, "seconds_of", lambda call, device_type: call() or len(events))
    with patch.multiple(torch.cuda, CUDAGraph=lambda: replay, graph=capture, current_stream=lambda: "its stream"):
        assert tuning._replayed_and_eager_seconds(partial(events.append, "call"), "cuda") == (5, 1)
    assert events == ["call", "capture on its stream", "call", "end", "replay"]


@only_if(lambda: "cuda" not in kgscore.available_backends())
def test_without_a_card_there_is_nothing_to_tune(capsys, tmp_path):
    assert main(["tune"]) == 1
    assert "only the CUDA kernels need tuning" in capsys.readouterr().err and not list(tmp_path.iterdir())


def test_a_device_that_is_not_a_card_is_refused(capsys, monkeypatch):
    monkeypatch.setattr(backends, "available_backends", lambda: ("cuda",))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    assert main(["tune", "--device", "cuda:2"]) == 1
    assert "one of cuda, cuda:0, cuda:1, got 'cuda:2'" in capsys.readouterr().err


@on_the_host_build
@pytest.mark.parametrize("shape_class", SHAPES)
def test_a_call_takes_the_routes_of_its_class(shape_class):
    store(**{shape_class: ["screen"]})
    assert [name for name, shape in SHAPES.items() if routes.route_for("screen", call_of(*shape))] == [shape_class]
    num_queries, rows, width = SHAPES[shape_class]
    assert routes.route_for("screen", call_of(num_queries, 10, width, whole_table=rows))
    assert kgscore.prepare(torch.ones(1, 2)).codes


@on_the_host_build
def test_the_timed_shapes_lie_in_their_classes(monkeypatch):
    for memory in (4 * 10**9, 80 * 10**9):
        monkeypatch.setattr(tuning, "card", lambda _, memory=memory: card.Card("", (8, 0), 1, memory))
        for shape_class, shape in tuning.shapes(0).items():
            store(**{shape_class: ["screen"]})
            assert routes.route_for("screen", call_of(*shape))


@on_the_host_build
def test_a_stored_tile_reaches_the_kernel():
    store(few=["fused 2x32"])
    with patch.object(losses, "fused_loss", wraps=losses.fused_loss) as spy:
        assert_matches_reference(differentiable_calls(*TINY[:2])["bce_loss"], random_operands(*TINY, torch.bfloat16))
    assert spy.call_args.args[-1][1:] == (2, 32)


@on_the_host_build
@pytest.mark.parametrize(("op", "is_cut"), [("bce_loss", True), ("cross_entropy", False)])
def test_a_stored_chunk_size_cuts_only_its_loss(op, is_cut, monkeypatch):
    monkeypatch.setitem(routes.VARIANTS, "bce_chunks 32MB", routes.Route(chunk_bytes=4096))
    store(few=["bce_chunks 32MB"])
    with patch.object(losses, "Chunks", wraps=losses.Chunks) as spy:
        assert_matches_reference(differentiable_calls(6, 500)[op], random_operands(6, 500, 8))
    assert {call.args[-1] for call in spy.call_args_list} == {4096 if is_cut else kgscore.workspace_limit()}


@on_the_host_build
@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text[:-9],
        lambda text: b"\xff\0" + text,
        lambda text: b"[" * 100_000,
        lambda text: b"null",
        lambda text: text.replace(b"8x32", b"9x32"),
        lambda text: text.replace(b"wide", b"wade"),
        lambda text: text.replace(b"[]", b"[[]]"),
    ],
)
def test_a_damaged_file_is_ignored(damage):
    store(few=["fused 8x32", "screen"])
    card.tuning_file(-1).write_bytes(damage(card.tuning_file(-1).read_bytes()))
    assert in_use() == {}


@on_the_host_build
@pytest.mark.parametrize("change", ["name", "multiprocessors", "driver", "torch", "library"])
def test_a_file_serves_only_the_setup_that_made_it(change, monkeypatch, tmp_path):
    found = SimpleNamespace(name="A100", major=8, minor=0, multi_processor_count=108, total_memory=1)
    driver = SimpleNamespace(version=12040, cuDriverGetVersion=lambda out: setattr(out._obj, "value", driver.version))
    monkeypatch.setattr(card, "card", card.card.__wrapped__)  # without its cache
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: found)
    monkeypatch.setattr(card.ctypes, "CDLL", {"libcuda.so.1": driver}.get)
    assert "A100 with 108 multiprocessors, a driver for CUDA 12.4, torch" in card.describe_setup(0)
    store(few=["screen"])
    card.tuning_file(-1).rename(card.tuning_file(0))
    assert routes.stored_variants(0)["few"] == ["screen"]
    (tmp_path / "other.so").write_bytes(b"another build")
    changes = {
        "name": (found, "name", "A30"),
        "multiprocessors": (found, "multi_processor_count", 42),
        "driver": (driver, "version", 12080),
        "torch": (torch, "__version__", "3.0"),
        "library": (card, "library_path", str(tmp_path / "other.so")),
    }
    monkeypatch.setattr(*changes[change])
    assert routes.stored_variants(0) is None


@on_the_host_build
@pytest.mark.parametrize(("switch", "taken"), [("0", []), ("1", list(routes.ROUTES))])
def test_the_switch_overrides_the_file_either_way(switch, taken, monkeypatch, capsys):
    store(small=["bce_chunks 32MB", "fused 2x32"])
    monkeypatch.setattr(routes, "SWITCH", switch)
    assert in_use().get("large", []) == taken and in_use()["small"] == ["bce_chunks 32MB", *taken]
    assert main(["info"]) == 0 and f"overridden by KGSCORE_TENSOR_CORES={switch}" in capsys.readouterr().out


def test_the_switch_is_read_from_the_environment(monkeypatch):
    monkeypatch.setenv("KGSCORE_TENSOR_CORES", "1")
    assert runpy.run_path(routes.__file__, run_name=routes.__name__)["SWITCH"] == "1"
    monkeypatch.setenv("KGSCORE_TENSOR_CORES", "yes")
    with pytest.raises(ValueError, match="must be 0 or 1, got 'yes'"):
        runpy.run_path(routes.__file__, run_name=routes.__name__)


def share_a_table(folder):
    """Gives the process's routes after a call, its warnings, and whether two shards score equal rows equally."""
    os.environ["XDG_CACHE_HOME"], routes.SWITCH = f"{folder}/{dist.get_rank()}", ""
    os.mkdir(os.environ["XDG_CACHE_HOME"])
    store(few=["split_product", "fused 8x32", "bce_chunks 32MB"] if dist.get_rank() else ["fused 2x32"])
    queries, rows, _ = random_operands(*TINY)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        scores = kgscore.distributed.score(queries, kgscore.distributed.ShardedEntities(rows))
    return list(routes.variants_in_use(-1)["few"].values()), len(caught), torch.equal(*scores.chunk(2, 1))


@on_the_host_build
def test_processes_that_share_a_table_keep_the_routes_that_all_have(tmp_path):
    with Processes(2) as processes:
        results = processes.run(share_a_table, str(tmp_path))
    assert results == [(["fused 2x32"], 0, True), (["fused 8x32", "bce_chunks 32MB"], 1, True)]
