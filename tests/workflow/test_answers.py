"""Relations between two entities, symmetric relations, similar entities, and labels beside the names."""

import gzip
import json

import pytest
import torch

import kgscore


def objects(output):
    return [json.loads(line) for line in output.out.splitlines()]


def test_the_relations_between_two_entities_are_ranked_by_score_without_the_known_ones(run, model):
    trained = kgscore.load_model(model)
    scored = sorted(trained.score([("e0", "next", "e1"), ("e0", "skip", "e1")]), key=lambda triple: -triple.score)
    ranked = trained.predict(head="e0", tail="e1", include_known=True)
    assert ranked == [(triple.relation, pytest.approx(triple.score)) for triple in scored]
    assert trained.predict(head="e0", tail="e1", include_known=True, k=1) == ranked[:1]
    score = dict(ranked)["skip"]
    assert run("predict", model, "--head", "e0", "--tail", "e1").out == f"skip\t{score:.4f}\n"
    expected = {"head": "e0", "relation": "skip", "tail": "e1", "score": score}
    assert objects(run("predict", model, "--head", "e0", "--tail", "e1", "--json")) == [expected]
    assert "every relation" in run("predict", model, "--head", "e0", "--tail", "e0").err


@pytest.mark.parametrize("rows", [["e3,?,e9", "e0,next,?", "e0,?,e1", "?,skip,e5"], ["e0,?,e1", "e4,?,e2"]])
def test_a_file_of_queries_may_ask_for_relations(run, model, tmp_path, rows):
    (tmp_path / "queries.csv").write_text("\n".join(rows))
    singly = []
    for row in rows:
        given = [f"--{part}={name}" for part, name in zip(("head", "relation", "tail"), row.split(","), strict=True)]
        singly += objects(run("predict", model, *(option for option in given if "?" not in option), "--json"))
    assert objects(run("predict", model, "--queries", tmp_path / "queries.csv", "--json")) == singly
    assert len(singly) >= 3


def test_a_symmetric_relations_reversed_triples_count_as_known(run, model):
    trained = kgscore.load_model(model)
    for query, hidden in (
        ({"head": "e5", "relation": "next"}, {"e4"}),
        ({"tail": "e5", "relation": "next"}, {"e6"}),
        ({"head": "e5", "relation": "skip"}, set()),
        ({"head": "e5", "tail": "e4"}, {"next"}),
    ):
        usual, symmetric = (set(dict(trained.predict(**query, k=99, symmetric=names))) for names in ((), "next"))
        assert hidden <= usual
        assert symmetric == usual - hidden
        options = (f"--{part}={name}" for part, name in query.items())
        assert set(run("predict", model, *options, "-k", 99, "--symmetric", "next").out.split()[::2]) == symmetric
    assert "e4" in dict(trained.predict(head="e5", relation="next", k=99, symmetric="next", include_known=True))


def test_a_question_that_cannot_be_answered_is_refused(run, model, tmp_path):
    (tmp_path / "names").write_text("e1")
    for options, message in (
        (("--head", "e0", "--relation", "next", "--tail", "e1"), "give two of"),
        (("--head", "e0"), "give two of"),
        (("--head", "e0", "--queries", tmp_path / "names"), "give two of"),
        (("--head", "e0", "--tail", "e1", "--among", tmp_path / "names"), "among names entities"),
    ):
        assert message in run("predict", model, *options, status=1).err
    with pytest.raises(ValueError, match="exactly one"):
        kgscore.load_model(model).predict_many([("e0", "?", "?")])


@pytest.mark.parametrize("options", [("--model", "complex"), ("--encoder", "gcn"), ("--model", "transe", "--p", 1)])
def test_similar_entities_are_the_nearest_by_cosine_or_by_the_models_distance(run, graph, tmp_path, options):
    run("train", graph, "--dim", 4, "--epochs", 1, *options, "--out", tmp_path / "m.pt")
    trained = kgscore.load_model(tmp_path / "m.pt")
    table = trained.model.entity_table().detach()
    row = table[trained.entity_ids["e3"]]
    scores = -(table - row).abs().sum(1) if "transe" in options else torch.cosine_similarity(table, row, eps=0)
    pairs = sorted(zip(trained.entities, scores.tolist(), strict=True), key=lambda pair: -pair[1])
    expected = [(name, pytest.approx(score, abs=1e-5)) for name, score in pairs if name != "e3"]
    assert trained.similar("e3", k=99) == expected
    assert trained.similar("e3", among=["e3", "e7", "e8"]) == [pair for pair in expected if pair[0] in ("e7", "e8")]
    printed = objects(run("similar", tmp_path / "m.pt", "e3", "-k", 2, "--json"))
    assert printed == [{"name": name, "score": score} for name, score in expected[:2]]
    assert "no entity named 'e33'" in run("similar", tmp_path / "m.pt", "e33", status=1).err


@pytest.mark.filterwarnings("ignore:.*unfitted order")
@pytest.mark.parametrize(
    "command",
    [
        ("predict", "--head", "e0", "--relation", "next"),
        ("predict", "--head", "e0", "--tail", "e5"),
        ("score", "GRAPH"),
        ("similar", "e0"),
        ("complete",),
    ],
    ids=" ".join,
)
def test_labels_are_printed_beside_the_names(run, model, graph, tmp_path, command):
    labels = {f"e{i}": f"number {i}" for i in range(0, 20, 2)} | {"next": "is before"}
    (tmp_path / "labels.tsv").write_text("".join(f"{name}\t{label}\n" for name, label in labels.items()))
    command = command[0], model, *(graph if word == "GRAPH" else word for word in command[1:])
    bare, labelled = run(*command).out, run(*command, "--labels", tmp_path / "labels.tsv").out
    assert labelled != bare
    assert [line.split("\t") for line in labelled.splitlines()] == [
        [f"{cell} ({labels[cell]})" if cell in labels else cell for cell in line.split("\t")]
        for line in bare.splitlines()
    ]
    assert objects(run(*command, "--json", "--labels", tmp_path / "labels.tsv")) == [
        answer | {f"{key}_label": labels.get(name) for key, name in answer.items() if isinstance(name, str)}
        for answer in objects(run(*command, "--json"))
    ]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("plain.tsv", "e1\tone, or I\nnext\tthé next\n"),
        (
            "header.tsv",
            "id\tname\tkind\r\ne1\tone, or I\tx\r\n\r\nstranger\ts\tx\r\ne2\t\tx\r\nnext\tthé next\r\ne1\tagain",
        ),
        ("excel.csv", '\ufeffe1,"one, or I"\r\n next , thé next\r\n'),
        ("european.csv", "e1;one, or I\nnext;thé next\n"),
        ("packed.tsv.gz", "e1\tone, or I\nnext\tthé next\n"),
    ],
)
def test_label_files_as_people_save_them(model, tmp_path, name, content):
    (tmp_path / name).write_bytes(gzip.compress(content.encode()) if name.endswith(".gz") else content.encode())
    assert kgscore.load_model(model).read_labels(tmp_path / name) == {"e1": "one, or I", "next": "thé next"}


def test_a_bad_label_file_is_named_and_a_label_cannot_steer_the_terminal(run, model, tmp_path):
    command = "similar", model, "e0", "-k", 99, "--labels", tmp_path / "labels"
    for content, message in (
        (b"one\te1\n", "no row has one of the model's names"),
        (b"", "no row has one of the model's names"),
        (b"e1\tone\ne2\tth\xe9\n", "labels, line 2: this is not UTF-8"),
        (b'e1,one\ne2,"two\n', "bad quoting"),
    ):
        (tmp_path / "labels").write_bytes(content)
        assert message in run(*command, status=1).err
    (tmp_path / "labels").write_text('e1,"a\tb\x1b\nc"')
    assert "e1 (a\\tb\\x1b\\nc)\t" in run(*command).out
