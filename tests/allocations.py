"""Watches what a call allocates."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class NewTensors(TorchDispatchMode):
    """Records the size of each tensor that is allocated."""

    def __init__(self):
        super().__init__()
        self.sizes = []

    def __torch_dispatch__(self, op, types, arguments=(), options=None):
        result = op(*arguments, **options or {})
        given = {leaf.untyped_storage().data_ptr() for leaf in tree_leaves((arguments, options)) if is_dense(leaf)}
        for leaf in filter(is_dense, tree_leaves(result)):
            self.sizes += [leaf.numel()] * (leaf.untyped_storage().data_ptr() not in given)
        return result


def is_dense(value):
    return isinstance(value, torch.Tensor) and not value.is_sparse
