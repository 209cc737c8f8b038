"""The main job, on a real graph, through the CUDA path."""

import re

import pytest

import kgscore
from kgscore.cli import main

from ..marks import only_if

CUDA = [name for name in kgscore.available_backends() if name.startswith("cuda")]


@only_if(lambda: CUDA)
def test_training_on_kinship_reaches_the_reference_s_mrr(umls, capsys):
    def mrr(backend):
        device = "cuda" if backend == "cuda" else "cpu"
        with kgscore.use_backend(backend):
            main(["train", str(umls.parent / "kinships"), "--epochs=3", "--dim=32", f"--device={device}"])
        printed = "".join(capsys.readouterr())
        assert f" on {backend}" in printed
        return float(re.search(r"filtered test MRR (\S+)", printed)[1])

    expected = mrr("reference")
    assert expected > 0.5
    assert mrr(CUDA[0]) == pytest.approx(expected, abs=0.02)
