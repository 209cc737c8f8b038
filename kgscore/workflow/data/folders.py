"""Reads a folder of split files, or one file, under one numbering of the names."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from typing_extensions import Unpack

from .triples import Reading, Triples, load_triples

_SPLIT_NAMES = {"train": "train(ing)?", "valid": "val(id(ation)?)?|dev", "test": "test(ing)?", "facts": "facts"}
# The endings of plain, LibKGE and OpenKE files. A folder often has its graph in two forms, and then the first is read.
_ENDINGS = (r"(\.(txt|tsv|csv|tab))?(\.gz)?", r"\.del", r"2id\.txt")


def split_files(path: Path) -> dict[str, Path]:
    """A folder's train file, and those of valid, test and facts that it has. One file stands for train."""
    if not path.is_dir():
        return {"train": path}
    for ending in _ENDINGS:
        files: dict[str, Path] = {}
        for split, stem in _SPLIT_NAMES.items():
            found = sorted(own for own in path.iterdir() if re.fullmatch(f"({stem}){ending}", own.name, re.IGNORECASE))
            if len(found) > 1:
                raise ValueError(f"{path} has more than one {split} file: {', '.join(own.name for own in found)}")
            if found:
                files[split] = found[0]
        if "train" in files:
            return files
    raise ValueError(f"{path} has no train.txt, .tsv, .csv or .del; to have one file split for you, name that file")


def input_files(paths: Path | Sequence[Path]) -> list[Path]:
    """Every file that `read_splits` would read."""
    return [file for path in ([paths] if isinstance(paths, Path) else paths) for file in split_files(path).values()]


def read_splits(
    paths: Path | Sequence[Path],
    entities: dict[str, int],
    relations: dict[str, int],
    notes: list[str] | None = None,
    **reading: Unpack[Reading],
) -> dict[str, Tensor]:
    """The ids of each of `split_files`. New names are added to the numberings. `reading` goes to `load_triples`."""
    splits: dict[str, Tensor] = {}
    paths = [paths] if isinstance(paths, Path) else paths
    for path, split, file in ((path, *item) for path in paths for item in split_files(path).items()):
        is_openke = file != path and file.name.lower().endswith("2id.txt")
        if is_openke or (file != path and file.suffix.lower() == ".del"):
            fixed: dict[str, Any] = {"columns": (1, 3, 2) if is_openke else (1, 2, 3), "header": False}
            triples = load_triples(file, **fixed | {key: value for key, value in reading.items() if value is not None})
            lists = (path / (f"{kind}2id.txt" if is_openke else f"{kind}_ids.del") for kind in ("entity", "relation"))
            names = list(map(_names_of, (triples.entities, triples.relations), lists, [is_openke] * 2))
            triples = replace(triples, entities=names[0], relations=names[1])
        else:
            triples = load_triples(file, relations=relations, **reading)
        ids = renumber(triples, entities, relations)
        splits[split] = torch.cat([splits[split], ids]) if split in splits else ids
    return splits


def _names_of(ids: list[str], path: Path, id_is_last: bool) -> list[str]:
    """The names that a list gives to these ids. Without a list, the ids are the names."""
    if not path.exists():
        return ids
    pattern = r"(?P<name>.*\S)\s+(?P<id>\d+)" if id_is_last else r"(?P<id>\d+)\s+(?P<name>.*\S)"
    matches = (re.fullmatch(pattern, line) for line in read_lines(path))
    names = {match["id"]: match["name"] for match in matches if match}
    for missing in (own for own in ids if own not in names):
        raise ValueError(f"{path} has no line for the id {missing!r}")
    if len(set(names.values())) < len(names):
        raise ValueError(f"{path} gives one name to several ids; make them differ, or remove it to use the ids")
    return [names[own] for own in ids]


def read_lines(path: Path) -> list[str]:
    """A UTF-8 file's lines that are not blank, trimmed."""
    try:
        return list(filter(None, map(str.strip, path.read_text("utf-8-sig").split("\n"))))
    except UnicodeDecodeError:
        raise ValueError(f"{path}: this is not UTF-8 text; save the file as UTF-8") from None


def renumber(triples: Triples, entities: dict[str, int], relations: dict[str, int]) -> Tensor:
    """The triples under other numberings, which new names are added to."""
    entity_ids = torch.tensor([entities.setdefault(name, len(entities)) for name in triples.entities])
    relation_ids = torch.tensor([relations.setdefault(name, len(relations)) for name in triples.relations])
    heads, kinds, tails = triples.ids.unbind(1)
    return torch.stack([entity_ids[heads], relation_ids[kinds], entity_ids[tails]], 1)
