import copy
import os
import re
import shutil
import zipfile
from functools import reduce
from operator import getitem
from pathlib import Path

import pytest
import torch

import kgscore
from kgscore.workflow.training.checkpoint import load_checkpoint

FORMAT_1 = Path(__file__).parent / "format_1"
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
    with pytest.raises(ValueError, match="recipe must be of type dict"):
        kgscore.load_model(tmp_path / "m.pt")
    assert not (tmp_path / "made").exists()


def test_predicting_reads_no_training_state_and_resuming_verifies_it(run, graph, model):
    sums = torch.load(model)["training"]["optimizer"][0]["sum"].numpy().tobytes()
    question = ("predict", model, "--head", "e0", "--relation", "next")
    expected = run(*question).out
    model.write_bytes(model.read_bytes().replace(sums, bytes(len(sums))))
    assert run(*question).out == expected
    assert "training.optimizer.0.sum cannot be read" in run("train", graph, "--out", model, "--resume", status=1).err


@pytest.mark.parametrize("version", [1, 2])
def test_every_entry_that_is_missing_or_of_another_form_is_named(tmp_path, model, version):
    content = torch.load(FORMAT_1 / "gcn.pt" if version == 1 else model)
    content["weights"] = dict(content["weights"])  # the last epoch's are the same dictionary if it was the best
    for keys, entry in places(content):
        wrong = [REMOVED, None, True, 7 if isinstance(entry, str) else "7"]
        if isinstance(entry, torch.Tensor):
            wrong = [REMOVED, None, entry[None], entry.to(torch.int16), entry.to("meta")]
        if keys[-1] in ("negatives", "holdout"):  # a number or a word
            wrong = [REMOVED, None, True]
        for value in wrong:
            name = "splits" if keys[0] == "splits" else ".".join(map(str, keys))
            with pytest.raises(ValueError, match=re.escape(name)):
                kgscore.load_model(save_edited(tmp_path / "m.pt", content, keys, value))


@pytest.mark.parametrize(
    ("keys", "value", "message"),
    [
        (("entities", 1), "e0", "entities must be names"),
        (("relations", 1), 7, "relations must be names"),
        (("entities", 5), REMOVED, "holds the id 5"),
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


@pytest.mark.parametrize("encoder", ["none", "gcn"])
def test_a_file_of_format_1_resumes(run, tmp_path, encoder):
    path = shutil.copy(FORMAT_1 / f"{encoder}.pt", tmp_path)
    rows = [f"e{i},next,e{(i + 1) % 6}\n" for i in range(6)] + [f"e{i},skip,e{(i + 2) % 6}\n" for i in range(6)]
    (tmp_path / "ring.csv").write_text("".join(rows))
    assert "epoch 4:" in run("train", tmp_path / "ring.csv", "--out", path, "--resume", "--epochs", 4).out
