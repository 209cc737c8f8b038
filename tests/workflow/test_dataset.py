"""Folders, and the drawing of held-out triples."""

import pytest
import torch

from kgscore import AnswerIndex
from kgscore.workflow import load_dataset, load_model, new_trainer
from kgscore.workflow.data import dataset

RING = [(f"e{i}", f"plus{step}", f"e{(i + step) % 20}") for i in range(20) for step in (1, 2, 3)]


def write(path, rows, separator="\t", top=""):
    path.write_text(top + "".join(separator.join(map(str, row)) + "\n" for row in rows), encoding="utf-8")
    return path


def named(data):
    return [
        [(data.entities[h], data.relations[r], data.entities[t]) for h, r, t in own.tolist()] for own in data.splits
    ]


def test_one_file_is_split_by_the_seed_with_no_triple_in_two_splits(tmp_path):
    first, again, other = (load_dataset(write(tmp_path / "g.txt", RING * 3), seed=seed) for seed in (1, 1, 2))
    assert [len(split) for split in first.splits] == [48, 6, 6]
    assert sorted(sum(named(first), [])) == sorted(RING)  # noqa: RUF017
    assert first.same_as(again)
    assert not first.same_as(other)


def test_a_misspelt_option_is_refused(graph, model):
    with pytest.raises(ValueError, match=r"one of .*'weights', got 'weight'"):
        new_trainer(graph, reading={"weight": 4})
    for read in (load_dataset, load_model(model).evaluate):
        with pytest.raises(ValueError, match="got 'colums'"):
            read(graph, colums=(3, 2, 1))


@pytest.mark.parametrize("seed", range(5))
def test_every_name_stays_in_train(tmp_path, seed):
    rare = [("e0", "plus1", f"leaf{i}") for i in range(20)] + [("e1", f"rare{i}", "e2") for i in range(20)]
    data = load_dataset(write(tmp_path / "g.txt", RING + rare), seed=seed, holdout=0.15)
    assert [len(split) for split in data.splits] == [70, 15, 15]
    assert torch.cat(data.trained).all()


def test_a_star_has_nothing_to_hold_out_and_says_so(run, tmp_path):
    star = write(tmp_path / "star.tsv", [("hub", "links", f"leaf{i}") for i in range(10)])
    output = run("train", star, "--dim", 4, "--epochs", 12, "--out", tmp_path / "m.pt").out
    assert "10 / 0 / 0" in output
    assert "held out 0 of 2 triples" in output
    assert "last epoch 12, with no validation" in output
    assert "no triples were held out" in run("evaluate", tmp_path / "m.pt", status=1).err
    assert "test MRR" in run("evaluate", tmp_path / "m.pt", star, "--include-trained").out


def test_a_folder_shares_one_numbering(tmp_path):
    write(tmp_path / "train.txt", [("a b", "likes", "007"), ("007", "sees", "Zoë")])
    write(tmp_path / "dev.csv", [("Zoë", "likes", "007")], ",")
    # Alone, this file's first row would be a doubtful one. The training file vouches for it.
    write(tmp_path / "test.tsv", [("new", "sees", "newer"), ("Zoë", "likes", "a b"), ("007", "likes", "a b")])
    data = load_dataset(tmp_path)
    assert (data.valid.tolist(), data.test[0].tolist(), data.count_unseen(data.test)) == ([[2, 0, 1]], [3, 1, 4], 1)
    assert [len(split) for split in load_dataset(tmp_path, holdout=0).splits] == [6, 0, 0]
    with pytest.raises(ValueError, match="has its own validation and test files"):
        load_dataset(tmp_path, holdout=0.1)


@pytest.mark.parametrize("present", [(), ("valid",), ("test",)], ids=str)
def test_a_missing_split_is_drawn_from_train(run, tmp_path, present):
    write(tmp_path / "train.txt", RING[:50])
    for split in present:
        write(tmp_path / f"{split}.txt", RING[50:])
    data = load_dataset(tmp_path)
    assert [len(data.valid), len(data.test)] == [10 if split in present else 5 for split in ("valid", "test")]
    assert len(torch.cat(data.splits).unique(dim=0)) == 50 + 10 * len(present)
    arguments = ("train", tmp_path, "--dim", 4, "--out", tmp_path / "m.pt")
    assert "taken from train" in run(*arguments, "--epochs", 1).out
    last = run(*arguments, "--epochs", 2, "--resume").out.splitlines()[-1]
    assert run("evaluate", tmp_path / "m.pt", tmp_path).out.splitlines()[0] == last


def test_facts_are_trained_on_and_a_model_that_never_saw_them_still_resumes(run, tmp_path):
    for name, rows in (("train", RING[:20]), ("valid", RING[50:55]), ("test", RING[55:])):
        write(tmp_path / f"{name}.txt", rows)
    arguments = ("train", tmp_path, "--dim", 4, "--out", tmp_path / "m.pt")
    run(*arguments, "--epochs", 1)
    write(tmp_path / "facts.txt", RING[15:50])
    assert "20 / 5 / 5" in run(*arguments, "--epochs", 2, "--resume").out
    assert "the facts file adds 30 training triples" in run(*arguments, "--epochs", 1, "--force").out
    assert named(load_dataset(tmp_path))[0] == RING[:50]


@pytest.mark.parametrize("kind", ["libkge", "openke"])
def test_folders_of_ids_get_their_names_from_their_lists(tmp_path, kind):
    splits = {"train": [(0, 1, 2), (2, 0, 1)], "valid": [(1, 0, 0)], "test": [(1, 1, 2)]}
    lists = {"entity": ["ann", "New York 2", "7"], "relation": ["knows", "likes"]}
    for split, rows in splits.items():
        if kind == "libkge":
            write(tmp_path / f"{split}.del", rows)
        else:
            write(tmp_path / f"{split}2id.txt", [(h, t, r) for h, r, t in rows], " ", f"{len(rows)}\n")
    assert named(load_dataset(tmp_path)) == [[tuple(map(str, row)) for row in rows] for rows in splits.values()]

    def write_list(name, names):
        if kind == "libkge":
            return write(tmp_path / f"{name}_ids.del", enumerate(names))
        return write(tmp_path / f"{name}2id.txt", [(own, i) for i, own in enumerate(names)], top=f"{len(names)}\n")

    for name, names in lists.items():
        write_list(name, names)
    assert named(load_dataset(tmp_path))[0] == [("ann", "likes", "7"), ("7", "knows", "New York 2")]
    for names, message in ((["a", "b"], "no line for the id '2'"), (["a", "b", "a"], "one name to several ids")):
        write_list("entity", names)
        with pytest.raises(ValueError, match=message):
            load_dataset(tmp_path)


@pytest.mark.parametrize("slots", [7, 1000], ids=["with collisions", "without"])
def test_the_triples_about_some_queries_filter_them_as_all_the_triples_do(tmp_path, monkeypatch, slots):
    monkeypatch.setattr(dataset, "_MOST_SLOTS", slots)
    data = load_dataset(write(tmp_path / "g.txt", RING + [("e0", f"plus{1 + i % 3}", f"e{i}") for i in range(20)]))
    queries = data.train[(data.train[:, 0] == 0) & (data.train[:, 1] == 1)]
    (heads, relations, tails), about = queries.T, data.triples_about(queries[:, ::2], queries[:, 1])
    assert len(about) < len(torch.cat(data.splits))
    for ask in (lambda index: index.tails(heads, relations), lambda index: index.heads(relations, tails)):
        assert torch.equal(ask(AnswerIndex(about)).to_dense(20), ask(data.known).to_dense(20))
