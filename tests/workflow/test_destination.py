import os
import re
import signal
import stat
import subprocess
import sys

import pytest
import torch

from kgscore.workflow import Trainer, writing
from kgscore.workflow.training.checkpoint import load_checkpoint

TINY = ("--dim", 4, "--epochs", 3)


@pytest.fixture
def during(monkeypatch):
    """Has an action happen once, at the end of an epoch and before its save."""

    def during(epoch, action):
        validate, actions = Trainer.validate, [action]

        def interposed(trainer):
            if trainer.epoch == epoch and actions:
                actions.pop()()
            return validate(trainer)

        monkeypatch.setattr(Trainer, "validate", interposed)

    return during


def mode_of(path):
    return stat.S_IMODE(os.stat(path).st_mode)


@pytest.mark.parametrize("epoch", [1, 2], ids=["before the first save", "after it"])
def test_a_second_run_on_the_same_path_is_refused_at_its_start(run, during, graph, tmp_path, monkeypatch, epoch):
    out = tmp_path / "m.pt"
    monkeypatch.chdir(tmp_path)
    os.symlink(out, "link.pt")
    os.symlink(tmp_path, "here")

    def rivals():
        for spelling in (out, "m.pt", "link.pt", "here/m.pt", f"../{tmp_path.name}/m.pt"):
            for flags in ((), ("--force",), ("--resume",)):
                output = run("train", graph, *TINY, "--out", spelling, *flags, status=1)
                assert "another run is writing" in output.err
        run("train", graph, *TINY, "--out", "other.pt")

    during(epoch, rivals)
    run("train", graph, *TINY, "--seed", 7, "--out", out)
    assert load_checkpoint(out).recipe.seed == 7
    assert sorted(os.listdir()) == ["here", "link.pt", "m.pt", "other.pt"]


def test_a_lock_on_a_file_that_its_last_holder_removed_is_taken_again(tmp_path, monkeypatch):
    flock = writing.fcntl.flock

    def after_removal(file, operation):
        monkeypatch.undo()
        os.unlink(file.name)
        flock(file, operation)

    monkeypatch.setattr(writing.fcntl, "flock", after_removal)
    path = tmp_path / "m.pt"
    with writing.reserve(path), pytest.raises(ValueError, match="another run"), writing.reserve(path):
        pass


def test_a_run_killed_while_saving_blocks_nothing_and_is_cleared_away(run, graph, model):
    code = "import os, sys, kgscore.cli; os.fsync = lambda _: os.kill(os.getpid(), 9); kgscore.cli.main(sys.argv[1:])"
    arguments = ["train", str(graph), "--out", str(model), "--resume", "--epochs", "2"]
    assert subprocess.run([sys.executable, "-c", code, *arguments], capture_output=True).returncode == -signal.SIGKILL
    assert sorted(path.suffix for path in model.parent.iterdir()) == [".lock", ".pt", ".tmp"]
    assert "epoch 2:" in run(*arguments).out
    assert list(model.parent.iterdir()) == [model]


@pytest.mark.parametrize("flags", [(), ("--force",)], ids=str)
@pytest.mark.parametrize("how", ["in place", "by a rename"])
@pytest.mark.parametrize("epoch", [1, 2], ids=["appears", "is replaced"])
def test_a_file_written_meanwhile_is_kept_and_so_is_the_run(run, during, graph, tmp_path, epoch, how, flags):
    out = tmp_path / "m.pt"

    def intrude():
        theirs = out if how == "in place" else tmp_path / "theirs"
        theirs.write_bytes(b"theirs")
        theirs.replace(out)

    during(epoch, intrude)
    spare = re.search(r"saved in (.*?);", run("train", graph, *TINY, "--out", out, *flags, status=1).err)[1]
    assert out.read_bytes() == b"theirs"
    assert run("train", graph, "--out", spare, "--resume").out.count("loss") == 3 - epoch


@pytest.mark.parametrize("flag", ["--resume", "--force"])
@pytest.mark.parametrize("mode", [0o600, 0o400, 0o640, 0o666], ids=oct)
def test_a_replaced_file_keeps_its_mode_and_the_temporary_is_no_wider(run, graph, model, monkeypatch, flag, mode):
    save, modes = torch.save, []
    monkeypatch.setattr(torch, "save", lambda *given: (modes.append(mode_of(given[1].name)), save(*given)))
    model.chmod(mode)
    run("train", graph, *TINY, "--out", model, flag)
    assert mode_of(model) == mode
    assert set(modes) == {mode & 0o600}


def test_a_new_file_follows_the_umask_and_a_later_chmod(run, during, graph, model):
    assert mode_of(model) == mode_of(graph)
    during(3, lambda: model.chmod(0o600))
    run("train", graph, *TINY, "--out", model, "--resume")
    assert mode_of(model) == 0o600


def test_a_private_file_that_is_removed_comes_back_private(run, during, graph, model):
    model.chmod(0o600)
    during(2, model.unlink)
    run("train", graph, *TINY, "--out", model, "--resume")
    assert mode_of(model) == 0o600


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file to any group")
def test_a_groups_rights_never_pass_to_another_group(run, graph, model, monkeypatch):
    def refuse(*_):
        raise PermissionError

    os.chown(model, 4321, 1234)
    model.chmod(0o640)
    run("train", graph, *TINY, "--out", model, "--force")
    assert (model.stat().st_uid, model.stat().st_gid, mode_of(model)) == (4321, 1234, 0o640)
    monkeypatch.setattr(os, "chown", refuse)
    run("train", graph, *TINY, "--out", model, "--force")
    assert mode_of(model) == 0o600


def test_the_longest_name_can_be_saved_and_a_loop_of_links_cannot(run, graph, tmp_path):
    run("train", graph, *TINY, "--out", tmp_path / ("m" * 255))
    (tmp_path / "loop").symlink_to("loop")
    assert "not a regular file" in run("train", graph, "--out", tmp_path / "loop", status=1).err
