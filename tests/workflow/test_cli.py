import json
import shutil
from pathlib import Path

import pytest
import torch

import kgscore
from kgscore.cli import main
from kgscore.workflow import Recipe, Trainer, load_dataset

from .conftest import files_limited_to

FIXED = ("--dim", 128, "--epochs", 8, "--effort", "quick")
SMALL = ("--dim", 16, "--epochs", 2)


@pytest.fixture(scope="module")
def trained(umls, tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "model.pt"
    assert main(["train", str(umls), "--out", str(path), "--dim", "32", "--epochs", "4"]) == 0
    return path


@pytest.fixture
def saved(trained, tmp_path):
    return Path(shutil.copy(trained, tmp_path / "model.pt"))


def metric(output):
    return float(output.partition("filtered test MRR ")[2].split()[0])


@pytest.mark.parametrize("options", [(), ("--loss", "bce"), ("--encoder", "gcn")], ids=str)
@pytest.mark.parametrize("model", ["distmult", "complex", "transe", "rotate"])
def test_every_model_learns_and_reloads(run, umls, tmp_path, model, options):
    output = run("train", umls, "--model", model, *FIXED, "--out", tmp_path / "m.pt", *options).out
    assert metric(output) > 0.35
    assert metric(run("evaluate", tmp_path / "m.pt", umls).out) == metric(output)


def test_the_encoders_graph_has_training_triples_only(umls):
    data = load_dataset(umls)
    graph = Recipe.of(encoder="gcn").build(data).graph
    links = {pair for h, _, t in data.train.tolist() for pair in ((h, t), (t, h))}
    edges = set(zip(graph.sources.tolist(), graph.targets.tolist(), strict=True))
    assert edges == links | {(i, i) for i in range(135)}
    assert any((h, t) not in edges for h, _, t in data.test.tolist())


def test_evaluate_prints_json(run, trained, umls):
    metrics = json.loads(run("evaluate", trained, umls, "--json").out)
    assert list(metrics)[:5] == ["mrr", "mean_rank", "hits@1", "hits@3", "hits@10"]
    model = kgscore.load_model(trained)
    assert metrics["mrr"] == model.model.evaluate(model.dataset.test, known=model.dataset.known).mrr


def test_one_file_is_tested_on_the_triples_that_training_held_out(run, umls, tmp_path):
    output = run("train", umls / "train.txt", "--seed", 5, "--out", tmp_path / "m.pt", *SMALL).out
    again = run("evaluate", tmp_path / "m.pt", umls / "train.txt")
    assert (metric(again.out), again.err) == (metric(output), "")


def test_unseen_unknown_and_trained_triples_are_kept_and_counted(run, umls, tmp_path):
    folder = shutil.copytree(umls, tmp_path / "data")
    (folder / "test.txt").write_text("alga\tisa\tnewcomer\nalga\tisa\tentity\n")
    assert (
        "1 of the 2 test triples have an entity unseen" in run("train", folder, "--out", tmp_path / "m.pt", *SMALL).err
    )
    (tmp_path / "more.txt").write_text("alga\tisa\tstranger\n" + (umls / "train.txt").read_text().splitlines()[0])
    report = kgscore.load_model(tmp_path / "m.pt").evaluate(tmp_path / "more.txt", include_trained=True)
    assert (report.triples, report.unknown, report.trained_on) == (2, 1, 1)
    assert report.metrics.ranks[2:].tolist() == [136, 136]
    assert [report.metrics.head.ranks.tolist(), report.metrics.tail.ranks.tolist()] == [
        [rank, 136] for rank in report.metrics.ranks[:2].tolist()
    ]


def test_a_file_that_has_grown_is_not_tested_on_its_training_triples(run, graph, model):
    graph.write_text(graph.read_text() + "e0\tnext\te7\n")
    trained = kgscore.load_model(model)
    untrained = torch.cat([trained.dataset.valid, trained.dataset.test, torch.tensor([[0, 0, 7]])])
    known = kgscore.AnswerIndex(torch.cat([trained.dataset.train, untrained]))
    output = run("evaluate", model, graph, "--json")
    expected = {"triples": 9, "unseen": 0, "unknown": 0, "trained_on": 0, "validated_on": 4, "left_out": 32}
    pooled = {key: value for key, value in json.loads(output.out).items() if not isinstance(value, dict)}
    assert pooled == pytest.approx(trained.model.evaluate(untrained, known=known).as_dict() | expected)
    assert "32 training triples were left out" in output.err
    everything = json.loads(run("evaluate", model, graph, "--json", "--include-trained").out)
    assert [everything[key] for key in ("triples", "trained_on", "left_out")] == [41, 32, 0]


def test_training_triples_are_tested_only_on_request_or_in_a_folder(run, trained, umls, tmp_path):
    folder = shutil.copytree(umls, tmp_path / "data")
    (folder / "test.txt").write_text((umls / "train.txt").read_text().splitlines(keepends=True)[0] * 2)
    assert "are training triples; to test" in run("evaluate", trained, folder / "test.txt", status=1).err
    for arguments in ((folder,), (folder / "test.txt", "--include-trained")):
        assert "2 of the 2 test triples are training triples" in run("evaluate", trained, *arguments).err


def test_the_file_that_was_split_is_tested_whole_on_request(graph, model):
    trained = kgscore.load_model(model)
    assert [trained.evaluate(graph, include_trained=asked).triples for asked in (False, True)] == [4, 40]


@pytest.mark.parametrize("side", ["head", "tail"])
def test_a_loaded_model_has_metrics_and_triple_scores_for_each_side(trained, side):
    loaded = kgscore.load_model(trained)
    expected = loaded.model.evaluate(loaded.dataset.test, known=loaded.dataset.known, sides=side)
    assert torch.equal(getattr(loaded.evaluate().metrics, side).ranks, expected.ranks)
    given = {"tail" if side == "head" else "head": "organism"}
    ((name, score),) = loaded.predict(relation="isa", k=1, **given)
    head, tail = (loaded.entity_ids[given.get(end, name)] for end in ("head", "tail"))
    triple = torch.tensor([[head], [loaded.relation_ids["isa"]], [tail]])
    assert loaded.model.score_triples(*triple, side=side).item() == pytest.approx(score, rel=1e-5)


@pytest.mark.parametrize("given", ["head", "tail"])
def test_predict_lists_the_best_names_and_leaves_out_known_ones(run, trained, umls, given):
    rows = [
        line.split("\t")
        for name in ("train", "valid", "test")
        for line in (umls / f"{name}.txt").read_text().splitlines()
    ]
    own, other = (0, 2) if given == "head" else (2, 0)
    known = {row[other] for row in rows if (row[own], row[1]) == ("organism", "isa")}
    question = ("predict", trained, f"--{given}", "organism", "--relation", "isa")
    everything = [line.split("\t") for line in run(*question, "-k", 999, "--include-known").out.splitlines()]
    assert len(everything) == 134  # all but the given one
    assert everything == sorted(everything, key=lambda row: -float(row[1]))
    assert known & {name for name, _ in everything[:10]}
    assert run(*question).out.splitlines() == ["\t".join(row) for row in everything if row[0] not in known][:10]


def test_an_unknown_name_suggests_near_ones(run, trained):
    error = run("predict", trained, "--head", "Organsim", "--relation", "isa", status=1).err
    assert "no entity named 'Organsim'; did you mean 'organism'" in error


def test_a_name_cannot_steer_the_terminal(run, tmp_path):
    (tmp_path / "g.csv").write_text('a,r,b\nb,r,c\nc,r,"x\x1b[2J\ty\u2028z"\n', "utf-8")
    run("train", tmp_path / "g.csv", "--out", tmp_path / "m.pt", *SMALL)
    assert "x\\x1b[2J\\ty\\u2028z\t" in run("predict", tmp_path / "m.pt", "--head", "a", "--relation", "r").out


@pytest.mark.parametrize(
    "options", [(), ("--encoder", "gcn", "--loss", "bce"), ("--encoder", "compgcn", "--precision", "bfloat16")], ids=str
)
def test_resuming_after_an_interruption_gives_the_same_bits(run, umls, tmp_path, monkeypatch, options):
    arguments = ("train", umls, "--dim", 16, "--epochs", 4, *options, "--out")
    run(*arguments, tmp_path / "whole.pt")
    step = Trainer.step

    def interrupted(trainer, batch):
        loss = step(trainer, batch)
        if trainer.epoch == 2:
            raise KeyboardInterrupt
        return loss

    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "step", interrupted)
        run(*arguments, tmp_path / "broken.pt", status=130)
    assert run("train", umls, "--resume", "--out", tmp_path / "broken.pt").out.count("loss") == 2
    whole, resumed = (torch.load(tmp_path / name, weights_only=True) for name in ("whole.pt", "broken.pt"))
    for key in ("weights", "training"):
        torch.testing.assert_close(resumed[key], whole[key], rtol=0, atol=0)


def test_a_command_can_be_repeated_with_resume_or_from(run, graph, tmp_path):
    options = ("--model", "transe", "--encoder", "gcn", "--dim", 4, "--p", 1, "--negatives", "auto", "--holdout", 0.1)
    run("train", graph, *options, "--epochs", 1, "--out", tmp_path / "m.pt")
    assert "epoch 2:" in run("train", graph, *options, "--epochs", 2, "--out", tmp_path / "m.pt", "--resume").out
    assert "epoch 1:" in run("train", graph, *options, "--epochs", 1, "--from", tmp_path / "m.pt").out


def test_several_files_are_one_graph(run, graph, model, tmp_path):
    lines, files = graph.read_text().replace("\t", "|").splitlines(keepends=True), [tmp_path / "a", tmp_path / "b"]
    files[0].write_text("".join(lines[:25]))
    files[1].write_text("".join(lines[25:]))
    arguments = ("train", *files, "--separator", "|", "--dim", 4, "--out")
    run(*arguments, tmp_path / "m.pt", "--epochs", 1)
    assert kgscore.load_model(tmp_path / "m.pt").dataset.same_as(kgscore.load_model(model).dataset)
    resumed = run(*arguments, tmp_path / "m.pt", "--epochs", 2, "--resume").out
    assert metric(run("evaluate", tmp_path / "m.pt", *files, "--separator", "|").out) == metric(resumed)
    assert "would overwrite the triples" in run(*arguments, files[1], "--force", status=1).err


def test_training_stops_early_and_keeps_the_best_epoch(run, umls):
    output = run("train", umls, "--dim", 8, "--lr", 0, "--patience", 3).out
    assert "epoch 4:" in output
    assert "epoch 5:" not in output
    assert "best epoch 1," in output


def test_a_full_disk_leaves_the_last_good_file(run, saved, umls):
    before = saved.read_bytes()
    with files_limited_to(len(before) // 2):
        error = run("train", umls, "--out", saved, "--resume", "--epochs", 5, status=1).err
    assert "could not write" in error
    assert "File too large" in error
    assert saved.read_bytes() == before
    assert list(saved.parent.iterdir()) == [saved]


def test_a_nan_loss_stops_the_run_and_saves_nothing(run, umls, tmp_path):
    assert "the loss became" in run("train", umls, "--lr", 1e30, "--out", tmp_path / "m.pt", *SMALL, status=1).err
    assert not list(tmp_path.iterdir())


def test_mistakes_are_named_before_any_training(run, saved, umls, tmp_path):
    before = saved.read_bytes()
    for arguments, message in [
        ((umls, "--out", saved), "exists; add --resume"),
        ((umls, "--out", tmp_path / "missing" / "m.pt"), "cannot write the model"),
        ((umls, "--out", tmp_path, "--force"), "it is a folder"),
        ((saved, "--out", saved, "--force"), "would overwrite the triples"),
        ((umls, "--resume"), "--resume needs --out"),
        ((umls, "--out", saved, "--resume", "--dim", 8), "trained with --dim 32, not 8"),
        ((umls / "train.txt", "--out", saved, "--resume"), "trained on other triples"),
        ((tmp_path / "nothing.csv",), "nothing.csv: No such file"),
        ((umls, "--dim", 7), "must be even"),
    ]:
        output = run("train", *arguments, status=1)
        assert message in output.err
        assert output.out == ""
    assert saved.read_bytes() == before
    run("train", umls, "--out", saved, "--force", *SMALL)
    assert saved.read_bytes() != before


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (("--dim", 10**18), "dim must be below"),
        (("--dim", 10**30), "dim must be below"),
        (("--dim", 10**8, "--encoder", "gcn"), "out of memory (dim 100000000 needs"),
        (("--epochs", 10**700), "epochs must be below"),
        (("--batch-size", 0), "batch_size must be at least 1"),
        (("--negatives", 0), "negatives, unless it is"),
        (("--negatives", 10**15), "out of memory"),
        (("--seed", 2**64), "seed must be below"),
        (("--lr", 1e300), "lr must be below"),
        (("--lr", "nan"), "lr must be at least 0"),
        (("--n3", "inf"), "n3 must be below"),
        (("--lr", 1e30, "--model", "transe", "--epochs", 1, "--batch-size", 64), "the weights overflowed in epoch 1"),
    ],
)
def test_an_absurd_option_is_named(run, graph, options, message):
    assert message in run("train", graph, *options, status=1).err


def test_a_batch_size_beyond_the_data_is_one_batch(run, graph):
    assert len({metric(run("train", graph, *SMALL, "--batch-size", size).out) for size in (64, 2**63 - 1, 10**30)}) == 1


def test_a_damaged_or_newer_file_is_refused(run, saved, tmp_path):
    torch.save({**torch.load(saved, weights_only=True), "kgscore_format": 99}, tmp_path / "newer.pt")
    assert "format version 99" in run("evaluate", tmp_path / "newer.pt", status=1).err
    whole = saved.read_bytes()
    middle = whole.index(torch.load(saved)["weights"]["entities.weight"].numpy().tobytes())
    for content in (whole[:5000], whole[:middle] + b"\xff" * 256 + whole[middle + 256 :], b"", b"J\tr\n"):
        saved.write_bytes(content)
        assert "is damaged" in run("evaluate", saved, status=1).err


@pytest.mark.parametrize("encoder", ["none", "gcn"])
def test_a_file_of_format_1_still_predicts_the_same(encoder):
    folder = Path(__file__).parent / "format_1"
    predictions = kgscore.load_model(folder / f"{encoder}.pt").predict(
        head="e1", relation="next", k=3, include_known=True
    )
    assert dict(predictions) == pytest.approx(json.loads((folder / "predictions.json").read_text())[encoder], rel=1e-4)


def test_info_names_the_backend(run):
    assert f"cpu backend   {kgscore.backend()}" in run("info").out
