"""PyKEEN lists every subclass of some of torch's and PyG's classes when it is imported, and refuses two of one name."""

import pickle
import subprocess
import sys

import pytest

from kgscore.compat import pyg

AFTER_LOADING_A_LAYER = """
import pickle, sys
layer = pickle.load(sys.stdin.buffer)
assert repr(layer) == "GCNConv(4, 6)" and type(layer) is sys.modules["kgscore.compat.pyg"].GCNConv
import torch_geometric
from pykeen.nn.pyg import layer_resolver
assert layer_resolver.lookup("gcn") is torch_geometric.nn.GCNConv
"""


@pytest.mark.slow
def test_pykeen_can_be_imported_after_the_pyg_adapter():
    subprocess.run([sys.executable, "-c", AFTER_LOADING_A_LAYER], input=pickle.dumps(pyg.GCNConv(4, 6)), check=True)
