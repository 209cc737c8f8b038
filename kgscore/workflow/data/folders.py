"""Sorts files and folders into training, validation and test triples, under one numbering of the names."""

import re
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from .dataset import Numberings, Paths, as_paths, listed
from .files import READABLE_ENDING, SPLIT_WORDS, read_lines, split_name
from .layout import Reading
from .numbering import Triples, join
from .triples import distinct_files, read_files


class _Kind(NamedTuple):
    """A convention for folders of splits."""

    ending: str  # a pattern for what follows "train" in the name of the training file
    name_lists: tuple[tuple[str, str], ...]  # the names that the lists of entities and relations may have
    columns: tuple[int, int, int] | None = None  # are fixed if the files always hold ids


_LIBKGE_LISTS, _OPENKE_LISTS = ("entity_ids.del", "relation_ids.del"), ("entity2id.txt", "relation2id.txt")
_ANY_LISTS = (("entities.dict", "relations.dict"), ("entity.dict", "relation.dict"), _OPENKE_LISTS, _LIBKGE_LISTS)
_ANY_FORMAT = _Kind(READABLE_ENDING, _ANY_LISTS)
# A folder often has its graph in several forms, and then the first of these is read.
_KINDS = (
    _Kind(r"(\.(txt|tsv|csv|tab))?(\.gz)?", _ANY_LISTS),
    _Kind(r"\.del", (_LIBKGE_LISTS,), (1, 2, 3)),
    _Kind(r"2id\.txt", (_OPENKE_LISTS,), (1, 3, 2)),
    _ANY_FORMAT,
)


class _Input(NamedTuple):
    """A file of triples, and what its name and its folder say about it."""

    file: Path
    split: str
    columns: tuple[int, int, int] | None = None
    name_lists: tuple[Path | None, ...] = (None, None)  # for the entities and for the relations


def input_files(paths: Paths) -> list[Path]:
    """Every file that `read_splits` would read, the lists of names included."""
    return distinct_files(file for found in _find_inputs(paths) for file in (found.file, *found.name_lists) if file)


def read_splits(
    paths: Paths, numberings: Numberings, notes: list[str], reading: Reading, trains_on_all: bool = False
) -> dict[str, Triples]:
    """Reads files and folders as one graph: "train", and each of "valid", "test" and "facts" that the paths have.

    A single file is for training. Among several paths, a file with a name such as valid.txt is that split. The two
    numberings gain the new names, and `notes` gains what the user should be told, such as the rows left out. Only the
    files that will be trained on need weights.
    """
    inputs = _find_inputs(paths)
    given: Reading = {key: value for key, value in reading.items() if value is not None}  # type: ignore[assignment]
    files = {x.file: Reading(columns=x.columns, header=False) | given if x.columns else given for x in inputs}
    held_out = [found.file for found in inputs if found.split in ("valid", "test") and not trains_on_all]
    parts = read_files(files, numberings[1], notes, held_out)
    for role, known in enumerate(numberings):
        _apply_name_lists(inputs, parts, role, known, notes)
    splits = {}
    for split in dict.fromkeys(found.split for found in inputs):
        members = [i for i, found in enumerate(inputs) if found.split == split]
        splits[split] = join([parts[i] for i in members], *numberings)
        source = listed([inputs[i].file for i in members])
        if not splits[split]:
            raise ValueError(f"{source}: there are no triples without a literal")
        if split in ("valid", "test") and len(as_paths(paths)) > 1:
            notes.append(f"the {split} triples are those of {source}")
    return splits


def _find_inputs(paths: Paths) -> list[_Input]:
    """The files of triples, with those for training first, since their relations settle doubts about the others."""
    paths = distinct_files(as_paths(paths))
    inputs = [found for path in paths if path.is_dir() for found in _folder_inputs(path)]
    in_folders = [found.file.resolve() for found in inputs]
    names = {path: split_name(path) for path in paths if not path.is_dir() and path.resolve() not in in_folders}
    patterns = {"*"} | {name.pattern for name in names.values() if name and name.split == "train"}
    for file, name in names.items():
        is_split = name and name.pattern in patterns
        if name and not is_split and name.split != "facts" and len(paths) > 1:
            raise ValueError(
                f"{file} may or may not be the {name.split} split; if it is, name it {name.split}{file.suffix}, "
                "or like a training file, and if not, take that word out of its name"
            )
        inputs.append(_Input(file, name.split if name and is_split else "train"))
    if all(found.split != "train" for found in inputs):
        return [found._replace(split="train") for found in inputs]
    return sorted(inputs, key=lambda found: list(SPLIT_WORDS).index(found.split))


def _folder_inputs(folder: Path) -> list[_Input]:
    files = sorted(file for file in folder.iterdir() if not file.is_dir() and not file.name.startswith("."))

    def named(split: str, kind: _Kind) -> list[Path]:
        found = [file for file in files if re.fullmatch(f"({SPLIT_WORDS[split]}){kind.ending}", file.name, re.I)]
        if len(found) > 1:
            raise ValueError(f"{folder} has more than one {split} file: {_names_of(found)}; name the files to read")
        return found

    kind = next((kind for kind in _KINDS if named("train", kind)), None)
    if kind:
        fallback = kind if kind.columns else _ANY_FORMAT
        splits = {file: split for split in SPLIT_WORDS for file in named(split, kind) or named(split, fallback)}
    else:
        kind, splits = _ANY_FORMAT, _prefixed_splits(folder, files)
    name_lists = tuple(
        next((folder / names[role] for names in kind.name_lists if (folder / names[role]).is_file()), None)
        for role in (0, 1)
    )
    return [_Input(file, split, kind.columns, name_lists) for file, split in splits.items()]


def _prefixed_splits(folder: Path, files: list[Path]) -> dict[Path, str]:
    """The split of each file, where their names differ only in that word and a shard's number, as wn-train.txt does."""
    # A dot that is left after the split's word starts a suffix that is not read, as in train_model.py.
    names = {file: name for file in files if (name := split_name(file)) and not re.search(r"\*.*\.", name.pattern)}
    patterns = {name.pattern for name in names.values() if name.split == "train"}
    if not patterns:
        raise ValueError(f"{folder} has no train.txt or the like; to have files split for you, name those files")
    splits = {file: name.split for file, name in names.items() if name.pattern in patterns}
    unsharded = [split for file, split in splits.items() if not re.search(r"-\d+-of-\d+\.", file.name)]
    is_missed = any(name.split not in splits.values() for name in names.values())
    if len(patterns) > 1 or len(set(unsharded)) < len(unsharded) or is_missed:
        raise ValueError(
            f"it is unclear which files of {folder} make one graph: {_names_of(names)}; name those to read"
        )
    return splits


def _names_of(files: Iterable[Path]) -> str:
    return ", ".join(file.name for file in files)


def _apply_name_lists(
    inputs: list[_Input], parts: list[Triples], role: int, known: dict[str, int], notes: list[str]
) -> None:
    """Replaces ids with names in `parts`: the entities' if `role` is 0, and the relations' if it is 1."""
    field = ("entities", "relations")[role]
    for path in filter(None, dict.fromkeys(found.name_lists[role] for found in inputs)):
        members = [i for i, found in enumerate(inputs) if found.name_lists[role] == path]
        cells = {cell for i in members for cell in getattr(parts[i], field)}
        may_hold_names = inputs[members[0]].columns is None
        if may_hold_names and not all(map(str.isdecimal, cells)):
            continue
        names = _read_name_list(path)
        if may_hold_names:
            # The names may be numbers themselves, as WordNet's are. And a model may have been trained on the ids.
            holds_names = len(cells & set(names.values())) >= len(cells & names.keys())
            if holds_names or len(cells & known.keys()) > len(known.keys() & names.values()):
                continue
            notes.append(f"{path} gives the names of the {field}")
        if missing := cells - names.keys():
            raise ValueError(f"{path} has no line for the id {min(missing)!r}; add one, or remove it to use the ids")
        if len(set(names.values())) < len(names):
            raise ValueError(f"{path} gives one name to several ids; make them differ, or remove it to use the ids")
        for i in members:
            parts[i] = replace(parts[i], **{field: [names[cell] for cell in getattr(parts[i], field)]})  # type: ignore[arg-type]


def _read_name_list(path: Path) -> dict[str, str]:
    """The name of each id. The id is first or last on each line, and a tie is settled by the file's convention."""
    lines = read_lines(path)
    id_first = [line.split(None, 1) for line in lines]
    id_last = [line.rsplit(None, 1)[::-1] for line in lines]
    readings = [id_last, id_first] if path.name.endswith("2id.txt") else [id_first, id_last]
    pairs = max(([pair for pair in pairs if len(pair) == 2 and pair[0].isdecimal()] for pairs in readings), key=len)
    names = dict(pairs)
    for number, name in pairs:
        if names[number] != name:
            raise ValueError(f"{path} gives several names to the id {number}; keep one, or remove it to use the ids")
    return names
