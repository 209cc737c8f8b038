import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parent.parent


def main_of(name):
    return runpy.run_path(str(ROOT / "examples" / f"{name}.py"))["main"]


@pytest.mark.parametrize(
    ("name", "epochs"),
    [
        ("gcn_link_prediction", "8"),
        ("rgcn_link_prediction", "10"),
        ("conve_decoder", "20"),
        ("nbfnet", "100"),
        ("sampled_training", "5"),
    ],
)
def test_a_folder_example_learns(name, epochs, umls):
    assert main_of(name)(umls, epochs).mrr > 0.5


def test_rotate_learns_from_sampled_negatives(umls):
    assert main_of("rotate_sampled")(umls, 300, 32).mrr > 0.5


def test_transe_learns_from_a_csv(umls, tmp_path):
    path = tmp_path / "triples.csv"
    path.write_text("Entity1,Relation,Entity2\n" + (umls / "train.txt").read_text().replace("\t", ","))
    assert main_of("transe_from_csv")(path, "10").mrr > 0.4


def test_sharded_training_resumes_on_another_number_of_processes(umls, tmp_path):
    def mrr(processes, epochs):
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
        command = [
            *torchrun,
            f"--nproc-per-node={processes}",
            ROOT / "examples/sharded_training.py",
            umls,
            tmp_path,
            str(epochs),
        ]
        done = subprocess.run(command, capture_output=True, text=True, timeout=300)
        assert done.returncode == 0, done.stderr
        return float(re.search(rf"after {epochs} epochs: .*?(0\.\d+)", done.stdout)[1])

    trained = mrr(2, 4)
    assert trained > 0.5 and mrr(1, 4) == trained
    assert mrr(3, 5) > 0.5 and len(list(tmp_path.iterdir())) == 5


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def test_the_readme_example_gives_the_loss_of_torch():
    exec(blocks("README.md", "python")[0], names := {})
    expected = torch.nn.functional.cross_entropy(names["queries"] @ names["entities"].T, names["targets"])
    torch.testing.assert_close(names["loss"], expected)
    assert names["entities"].grad.any()


def test_the_tutorial_finds_the_hidden_links(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    commands = f'python() {{ "{sys.executable}" "$@"; }}; kgscore() {{ python -m kgscore "$@"; }}\n'
    script = commands + "".join(blocks("docs/tutorial.md", "sh"))
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    done = subprocess.run(["bash", "-ec", script], capture_output=True, text=True, timeout=600, env=environment)
    assert done.returncode == 0, done.stderr
    assert int(done.stdout.split()[-1]) >= 90
    exec(*blocks("docs/tutorial.md", "python"), names := {})
    assert len(capsys.readouterr().out.splitlines()) == 3 and len(names["entities"]) == 135
