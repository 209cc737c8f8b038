import copy
import enum
import json
import os
import re
import shutil
import zipfile
from fractions import Fraction
from functools import reduce
from operator import getitem
from pathlib import Path

import numpy
import pytest
import torch

import kgscore
from kgscore.workflow import Dataset, Recipe, Trainer, new_trainer, reserve, resumed_trainer
from kgscore.workflow.training.checkpoint import load_checkpoint
from kgscore.workflow.training.recipe import OPTIONS_ADDED_LATER

FORMAT_1 = Path(__file__).parent / "format_1"
FORMAT_2 = Path(__file__).parent / "format_2"
REMOVED = object()


def places(value, keys=()):
    """The keys that lead to each entry, at every depth."""
    for key, entry in value.items() if isinstance(value, dict) else enumerate(value):
        yield (*keys, key), entry
        if isinstance(entry, dict) or key == "splits":
            yield from places(entry, (*keys, key))


def save_edited(path, content, keys, value):
    content = copy.deepcopy(content)
    parent = reduce(getitem, keys[:-1], content)
    if value is REMOVED:
        del parent[keys[-1]]
    else:
        parent[keys[-1]] = value
    torch.save(content, path)
    return path


def test_a_flipped_byte_gives_the_same_model_or_an_error(tmp_path):
    path, whole = tmp_path / "m.pt", (FORMAT_1 / "none.pt").read_bytes()
    original, directory = load_checkpoint(FORMAT_1 / "none.pt"), zipfile.ZipFile(FORMAT_1 / "none.pt").start_dir
    outcomes = set()
    # Checksums cover the members, so a sample of those is enough. Nothing covers the directory.
    for position in [*range(0, directory, 41), *range(directory, len(whole))]:
        path.write_bytes(whole[:position] + bytes([whole[position] ^ 0xFF]) + whole[position + 1 :])
        try:
            loaded = load_checkpoint(path)
        except ValueError as error:
            assert str(path) in str(error)
            outcomes.add("error")
        else:
            assert loaded.recipe == original.recipe and loaded.dataset.same_as(original.dataset)
            torch.testing.assert_close(loaded[2:], original[2:], rtol=0, atol=0)
            outcomes.add("same")
    assert outcomes == {"error", "same"}


def test_a_tensor_is_read_as_torch_reads_it_whatever_its_strides(tmp_path):
    content, sums = torch.load(FORMAT_1 / "gcn.pt"), torch.rand(9, 9)
    for view in (sums[1:5, 2:8].T, sums[0, :1].expand(6, 4)):
        path = save_edited(tmp_path / "m.pt", content, ("training", "optimizer", 0, "sum"), view)
        loaded = load_checkpoint(path).training["optimizer"][0]["sum"]
        assert torch.equal(loaded, view)
        assert loaded.is_contiguous()  # fused Adagrad walks its state as one block of memory


def test_a_file_cannot_run_code(tmp_path):
    class Maker:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    torch.save(torch.load(FORMAT_1 / "none.pt") | {"recipe": Maker()}, tmp_path / "m.pt")
    with pytest.raises(ValueError, match="is not a model"):
        kgscore.load_model(tmp_path / "m.pt")
    assert not (tmp_path / "made").exists()


def test_predicting_reads_no_training_state_and_resuming_verifies_it(run, graph, model):
    sums = torch.load(model)["training"]["optimizer"][0]["sum"].numpy().tobytes()
    question = ("predict", model, "--head", "e0", "--relation", "next")
    expected = run(*question).out
    model.write_bytes(model.read_bytes().replace(sums, bytes(len(sums))))
    assert run(*question).out == expected
    assert "training.optimizer.0.sum cannot be read" in run("train", graph, "--out", model, "--resume", status=1).err


@pytest.mark.parametrize("version", [1, 3])
def test_every_entry_that_is_missing_or_of_another_form_is_named(tmp_path, model, version):
    content = torch.load(FORMAT_1 / "gcn.pt" if version == 1 else model)
    content["weights"] = dict(content["weights"])  # the last epoch's are the same dictionary if it was the best
    for keys, entry in places(content):
        wrong = [REMOVED, None, True, 7 if isinstance(entry, str) else "7"]
        if isinstance(entry, torch.Tensor):
            wrong = [REMOVED, None, entry[None], entry.to(torch.int16), entry.to("meta")]
        if keys[:2] in (("training", "average"), ("training", "search")) and len(keys) == 2:
            wrong.remove(REMOVED)  # they are optional
        if keys[-1] in OPTIONS_ADDED_LATER:
            wrong = [None, True, "7"]
        for value in wrong:
            name = "splits" if keys[0] == "splits" else ".".join(map(str, keys))
            with pytest.raises(ValueError, match=re.escape(name)):
                kgscore.load_model(save_edited(tmp_path / "m.pt", content, keys, value))


@pytest.mark.parametrize(
    ("keys", "value", "message"),
    [
        (("entities", 1), "e0", "entities must be names"),
        (("relations", 1), 7, "relations must be names"),
        (("entities", 5), REMOVED, "has shape [6, 4], but"),
        (("splits", 2, (0, 1)), 2, "the relation column of splits.2 holds the id 2"),
        (("splits", 0, (0, 0)), -1, "holds the id -1"),
        (("splits", 0), torch.zeros(0, 3, dtype=torch.int32), "T at least 1"),
        (("recipe", "model"), "rescal", "model must be one of"),
        (("recipe", "dim"), 2**30, "has shape [6, 4], but"),
        (("recipe", "encoder"), "none", "weights has the unexpected entry 'encoder"),
        (("recipe", "depth"), 3, "recipe has the unexpected entry 'depth'"),
        (("weights", "entities.weight", 0), torch.nan, "weights holds NaN"),
        (("weights", "entities.weight"), torch.ones(6, 4).to_sparse(), "must be a dense tensor"),
        (("training", "epoch"), -1, "epoch -1"),
        (("training", "best_mrr"), torch.nan, "best_mrr nan"),
        (("training", "optimizer", 0, "sum", 0), -1, "training.optimizer.0"),
    ],
)
def test_an_impossible_value_is_named(tmp_path, keys, value, message):
    path = save_edited(tmp_path / "m.pt", torch.load(FORMAT_1 / "gcn.pt"), keys, value)
    with pytest.raises(ValueError, match=re.escape(message)):
        load_checkpoint(path)


@pytest.fixture
def ring(tmp_path):
    """The data of the files in format_1 and format_2."""
    rows = [f"e{i},next,e{(i + 1) % 6}\n" for i in range(6)] + [f"e{i},skip,e{(i + 2) % 6}\n" for i in range(6)]
    (tmp_path / "ring.csv").write_text("".join(rows))
    return tmp_path / "ring.csv"


@pytest.mark.parametrize("encoder", ["none", "gcn"])
def test_a_file_of_format_1_resumes(run, ring, tmp_path, encoder):
    path = shutil.copy(FORMAT_1 / f"{encoder}.pt", tmp_path)
    assert "epoch 4:" in run("train", ring, "--out", path, "--resume", "--epochs", 4).out


@pytest.mark.parametrize("name", ["none", "compgcn", "sampled", "inside"])
def test_a_file_of_format_2_predicts_and_resumes_as_its_release_did(run, ring, tmp_path, name):
    """results.json has that release's predictions, and the losses of its unbroken run of four epochs."""
    path, expected = shutil.copy(FORMAT_2 / f"{name}.pt", tmp_path), json.loads((FORMAT_2 / "results.json").read_text())
    predictions = kgscore.load_model(path).predict(head="e1", relation="next", k=3, include_known=True)
    assert dict(predictions) == pytest.approx(expected[name]["predictions"], rel=1e-4)
    run("train", ring, "--from", path, "--epochs", 1)
    run("train", ring, "--out", path, "--resume", "--epochs", 4)
    losses = [epoch["loss"] for epoch in kgscore.load_model(path).history]
    assert losses == pytest.approx(expected[name]["losses"], rel=1e-3)


def save(trainer, path):
    with reserve(path) as destination:
        destination.save(trainer)
    return path


class Word(str, enum.Enum):
    BCE = "bce"


@pytest.mark.parametrize(
    "options",
    [
        {"lr": numpy.float64(0.1), "n3": numpy.float32(0.5), "holdout": numpy.float32(0.25)},
        {"dim": numpy.int64(6), "seed": numpy.uint8(3), "negatives": numpy.int32(5), "epochs": torch.tensor(2)},
        {"model": numpy.str_("transe"), "p": 1.0, "loss": Word.BCE, "negatives": numpy.str_("all")},
        {"lr": torch.tensor(0.5), "n3": 0, "label_smoothing": Fraction(1, 4), "holdout": 0},
    ],
)
def test_options_of_any_numeric_or_text_type_are_saved_and_loaded(graph, tmp_path, options):
    trainer = new_trainer(graph, **options)
    trainer.run_epoch()
    recipe = kgscore.load_model(save(trainer, tmp_path / "m.pt")).recipe
    assert {name: getattr(recipe, name) for name in options} == options


@pytest.mark.parametrize("options", [{"lr": "0.1"}, {"seed": 1.5}, {"n3": True}, {"lr": None}, {"holdout": "all"}])
def test_an_option_of_another_type_is_refused_before_training(options):
    with pytest.raises(TypeError, match=next(iter(options))):
        Recipe(**options)


@pytest.mark.parametrize("calls", ["", "v", "e", "eve", "ev"], ids=lambda calls: calls or "none")
def test_a_run_saved_between_any_two_calls_loads_and_resumes_to_the_same_bits(graph, tmp_path, calls):
    def finish(trainer):
        while not trainer.finished:
            trainer.run_epoch()
            trainer.validate()
        return trainer.state_dict(), trainer.best_weights

    trainer = new_trainer(graph, dim=4, epochs=3)
    for call in calls:
        trainer.run_epoch() if call == "e" else trainer.validate()
    path = save(trainer, tmp_path / "m.pt")
    assert kgscore.load_model(path).predict(head="e0", relation="next")
    if calls.endswith("e"):
        trainer.validate()
    torch.testing.assert_close(finish(resumed_trainer(path, graph)), finish(trainer), rtol=0, atol=0)


def test_an_epoch_is_saved_even_if_its_validation_fails(run, graph, tmp_path, monkeypatch):
    def fail(*_):
        raise MemoryError

    arguments = ("train", graph, "--dim", 4, "--epochs", 1, "--out", tmp_path / "m.pt")
    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "evaluate", fail)
        assert "out of memory" in run(*arguments, status=1).err
    resumed = run(*arguments, "--resume").out.splitlines()
    assert resumed[-2:] == run(*arguments, "--force").out.splitlines()[-2:]


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda run: run.model.entities.weight.data.fill_(torch.nan), "overflowed"),
        (lambda run: run.model.double(), "torch.float32"),
        (lambda run: run.history.append({"epoch": 1, "loss": numpy.float64(1), "mrr": None}), "history.0.loss"),
        (lambda run: run.dataset.entities.__setitem__(0, run.dataset.entities[1]), "no repeats"),
        (lambda run: run.dataset.test.fill_(99), "holds the id 99"),
    ],
)
def test_a_run_that_could_not_be_loaded_is_not_saved(graph, model, spoil, message):
    before, trainer = model.read_bytes(), new_trainer(graph, dim=4)
    spoil(trainer)
    with pytest.raises((ValueError, FloatingPointError), match=message):
        save(trainer, model)
    assert (model.read_bytes(), list(model.parent.iterdir())) == (before, [model])


@pytest.mark.parametrize("name", ["m.safetensors", os.fsdecode(b"m\xff.pt")], ids=ascii)
def test_a_model_loads_whatever_its_files_name_its_names_types_and_torchs_settings(tmp_path, name):
    triples = torch.tensor([[0, 0, 1], [1, 0, 0]])
    dataset = Dataset(list(numpy.array(["a", "b"])), ["r"], triples, triples[:0], triples[:0])
    with torch.utils.serialization.config.patch("save.compute_crc32", False):
        path = save(Trainer(dataset, Recipe(dim=2)), tmp_path / name)
    assert kgscore.load_model(path).entities == ["a", "b"]


def test_any_names_are_saved_and_plain_torch_reads_them(tmp_path, monkeypatch):
    names, triples = ["Zoë 🦉", 'a\n"b"\0', "", "\udcff"], torch.tensor([[0, 0, 1], [2, 0, 3]])
    trainer = Trainer(Dataset(names, ["r"], triples, triples[:0], triples[:0]), Recipe(dim=2))
    path = save(trainer, tmp_path / "m.pt")
    assert kgscore.load_model(path).entities == torch.load(path, weights_only=True)["entities"] == names
    monkeypatch.setattr("kgscore.workflow.training.checkpoint.MOST_LISTED_NAMES", 4)
    assert kgscore.load_model(save(trainer, path)).entities == names
    assert json.loads(torch.load(path, weights_only=True)["names"].numpy().tobytes())["entities"] == names
    path.write_bytes(path.read_bytes().replace("Zoë".encode(), "Zoé".encode()))
    with pytest.raises(ValueError, match=r"is damaged: names .* checksum"):
        kgscore.load_model(path)


def test_a_loaded_model_does_not_depend_on_its_file(model):
    trained = kgscore.load_model(model)
    expected = trained.predict(head="e0", relation="next")
    with model.open("r+b") as file:
        file.write(bytes(model.stat().st_size))
    assert trained.predict(head="e0", relation="next") == expected


def test_an_unknown_entry_of_the_training_state_is_passed_over_but_never_written(graph, model, monkeypatch):
    extra = {"runs": [(1, 0.5, None, torch.arange(3))], "mask": torch.rand(5) > 0.5}
    trainer = resumed_trainer(save_edited(model, torch.load(model), ("training", "extra"), extra), graph)
    assert trainer.epoch == 1
    state = trainer.state_dict() | {"extra": numpy.float64(1)}  # which `torch.load` would refuse
    monkeypatch.setattr(trainer, "state_dict", lambda: state)
    with pytest.raises(ValueError, match="training has the unexpected entry 'extra'"):
        save(trainer, model)


def test_a_recipe_that_was_pickled_before_an_option_existed_keeps_the_old_behaviour():
    recipe = Recipe(dim=6)
    del vars(recipe)["negatives"]
    assert copy.copy(recipe) == Recipe(dim=6, negatives="all")
