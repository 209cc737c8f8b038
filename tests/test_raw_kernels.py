"""The CMake-built timer of the raw kernels. `make test-sanitize` builds it and runs these."""

import numpy as np
import pytest

module = pytest.importorskip("kgscore_kernels")


def test_every_kernel_passes_the_timer_s_own_check(monkeypatch, capsys):
    from bench import kernels

    monkeypatch.setattr("sys.argv", ["kernels", "--shape=7,300,10", "--seconds=0"])
    kernels.main()
    assert capsys.readouterr().out.count("| cross_entropy") == 4


def test_bad_arrays_are_refused():
    isa, rows = next(filter(module.supports, range(4))), np.ones((2, 3))
    with pytest.raises(IndexError, match="rows of entities"):
        module.Timer(isa, 0, rows, rows, [0, 2], 1, 0)
    with pytest.raises(ValueError, match="must have the shapes"):
        module.Timer(isa, 0, rows, rows.T, [0, 1], 1, 0)
