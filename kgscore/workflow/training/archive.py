"""Reads a file that `torch.save` wrote, one tensor at a time and only on request, verifying all that it reads.

`torch.load` verifies no checksum, and its `weights_only` unpickler is written in Python, which takes seconds for a
million names. This one is as closed: whatever class or function a file names, it gets an ordered dictionary or a
stand-in, so it can run no code.
"""

import io
import pickle
import sys
import zipfile
from collections import OrderedDict
from typing import Any, BinaryIO

import numpy
import torch
from torch import Tensor

_DTYPES = {"FloatStorage": torch.float32, "IntStorage": torch.int32}
_BYTES_AT_ONCE = 1 << 20  # few enough to be checked and copied while they are in cache


class Stored:
    """A dense tensor that is still in the file. Its dtype is None unless it is one that a model file has."""

    def __init__(self, storage: Any, offset: int, shape: Any, strides: Any, *_: Any) -> None:
        _, dtype, self.key, _, _ = storage
        self.dtype = dtype if isinstance(dtype, torch.dtype) else None
        self.offset, self.shape, self.strides = offset, tuple(torch.Size(shape)), strides


def _foreign(*_: Any) -> object:
    return object()


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("collections", "OrderedDict"):
            return OrderedDict
        # A file can set attributes on what it is given, so it gets a new function each time.
        make = Stored if (module, name) == ("torch._utils", "_rebuild_tensor_v2") else _foreign
        return _DTYPES.get(name, lambda *arguments: make(*arguments))

    def persistent_load(self, storage: Any) -> Any:
        return storage


class Archive:
    """`content` is the saved object, with a `Stored` for each tensor. On damaged input, zipfile and pickle raise errors
    of nearly every type."""

    def __init__(self, file: BinaryIO) -> None:
        self._zip = zipfile.ZipFile(file)
        self._folder = self._zip.namelist()[0].partition("/")[0]
        self._swaps = self._zip.read(f"{self._folder}/byteorder").decode() != sys.byteorder
        self.content = _Unpickler(io.BytesIO(self._zip.read(f"{self._folder}/data.pkl"))).load()

    def read(self, stored: Stored) -> Tensor:
        """A contiguous tensor with memory of its own."""
        member = self._zip.getinfo(f"{self._folder}/data/{stored.key}")
        numbers = numpy.empty(member.file_size // 4, "uint32")  # NumPy asks for huge pages, which fill much faster
        raw = numbers.view("uint8").data
        with self._zip.open(member) as file:  # it verifies the checksum on reaching the end
            for start in range(0, len(raw), _BYTES_AT_ONCE):
                raw[start : start + _BYTES_AT_ONCE] = file.read(_BYTES_AT_ONCE)
        if self._swaps:
            numbers.byteswap(inplace=True)
        whole = torch.from_numpy(numbers.view(str(stored.dtype).removeprefix("torch.")))
        return whole.as_strided(stored.shape, stored.strides, stored.offset).contiguous()
