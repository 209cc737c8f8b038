"""Exports and plots replace a user's files only on request, and only once the new ones are whole."""

import os
from pathlib import Path

import pytest

import kgscore

from .conftest import files_limited_to


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture
def exported(run, model, tmp_path):
    """A folder with an older export, which lacks one file."""
    run("export", model, tmp_path / "out")
    for path in (tmp_path / "out").iterdir():
        path.write_text(f"the old {path.name}")
    (tmp_path / "out/relations.npy").unlink()
    return tmp_path / "out"


def test_export_overwrites_only_on_request(run, model, exported):
    before = contents(exported)
    assert "entities.npy exists" in run("export", model, exported, status=1).err
    assert contents(exported) == before
    run("export", model, exported, "--force")
    assert (exported / "relations.txt").read_text() == "next\nskip\n"
    assert len(contents(exported)) == 5


@pytest.mark.parametrize("size", [0, 200], ids=["in an array's header", "in its numbers"])
def test_a_full_disk_leaves_the_old_export(run, model, exported, size):
    before = contents(exported)
    with files_limited_to(size):
        error = run("export", model, exported, "--force", status=1).err
    assert "entities.npy, so nothing was changed: File too large" in error
    assert contents(exported) == before


@pytest.mark.parametrize("failing", range(9))
def test_a_failed_rename_leaves_the_old_export(run, model, exported, monkeypatch, failing):
    before, replace, renames = contents(exported), Path.replace, []

    def unreliable(source, target):
        renames.append(target)
        if len(renames) == failing + 1:
            raise PermissionError("not permitted")
        return replace(source, target)

    monkeypatch.setattr(Path, "replace", unreliable)
    run("export", model, exported, "--force", status=1)
    assert contents(exported) == before


def test_a_folder_in_a_files_place_is_refused_before_anything_is_replaced(run, model, exported):
    (exported / "relations.npy").mkdir()
    assert "relations.npy: it is a folder" in run("export", model, exported, "--force", status=1).err
    assert (exported / "entities.npy").read_text() == "the old entities.npy"


def test_a_replaced_file_keeps_its_mode_and_a_link_is_followed(run, model, exported, tmp_path):
    (exported / "entities.npy").chmod(0o600)
    (exported / "relations.txt").replace(tmp_path / "elsewhere")
    (exported / "relations.txt").symlink_to(tmp_path / "elsewhere")
    run("export", model, exported, "--force")
    assert (exported / "entities.npy").stat().st_mode & 0o777 == 0o600
    assert (tmp_path / "elsewhere").read_text() == "next\nskip\n"


@pytest.mark.parametrize("name", ["a\u2028b", "a\u2029b", "a\fb", "a\vb", "a\x1cb", "a\x85b", "a\r"], ids=ascii)
def test_a_name_that_would_not_be_one_line_is_not_exported(model, tmp_path, name):
    trained = kgscore.load_model(model)
    trained.dataset.relations[1] = name
    with pytest.raises(ValueError, match=r"relations\.txt has one name a line, but 1 of the names"):
        trained.export(tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_plot_replaces_a_file_only_on_request_and_only_when_it_is_whole(run, model, tmp_path):
    (curve := tmp_path / "curve.png").write_text("mine")
    assert "curve.png exists; add --force" in run("info", model, "--plot", curve, status=1).err
    with pytest.raises(ValueError, match="force=True"):
        kgscore.load_model(model).plot(curve)
    with files_limited_to(1000):
        assert "File too large" in run("info", model, "--plot", curve, "--force", status=1).err
    assert (curve.read_text(), sorted(os.listdir(tmp_path))) == ("mine", ["curve.png", "model.pt"])
    run("info", model, "--plot", curve, "--force")
    assert curve.read_bytes().startswith(b"\x89PNG")
