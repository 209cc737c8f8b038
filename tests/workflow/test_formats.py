"""RDF, Parquet, JSON lines and compression, several files as one graph, and the names of split files."""

import bz2
import gzip
import json
import lzma
import sys

import pandas
import pytest

from kgscore import load_triples
from kgscore.workflow.data.folders import input_files, read_splits

from .test_advice import GRAPH, text
from .test_triples import named

pytestmark = pytest.mark.filterwarnings("error")

IRIS = [tuple(f"urn:x:{name}" for name in row) for row in GRAPH]
DESCRIPTION = '<rdf:Description rdf:about="urn:x:{0}"><x:{1} rdf:resource="urn:x:{2}"/></rdf:Description>'
RDF = {
    ".nt": text(IRIS, "<{}> <{}> <{}> .", '<urn:x:Ada> <urn:x:born> "1815" .\n'),
    ".nq": text(IRIS, "<{}> <{}> <{}> <urn:g:{i}> .", '<urn:x:Ada> <urn:x:born> "1815" .\n'),
    ".ttl": text(GRAPH, "x:{} x:{} x:{} .", "\ufeff@prefix x: <urn:x:> .\nx:Ada x:born 1815 .\n"),
    ".rdf": '<rdf:RDF xmlns:rdf="http://www.w3.org/1999/02/22-rdf-syntax-ns#" xmlns:x="urn:x:">'
    + text(GRAPH, DESCRIPTION, '<rdf:Description rdf:about="urn:x:Ada" x:born="1815"/>')
    + "</rdf:RDF>",
}
COMPRESSORS = {"": bytes, ".gz": gzip.compress, ".bz2": bz2.compress, ".xz": lzma.compress}
THIRDS = {"train": GRAPH[:10], "valid": GRAPH[10:11], "test": GRAPH[11:]}


def write(path, content):
    path.write_bytes(COMPRESSORS.get(path.suffix, bytes)(content.encode()))
    return path


def write_rows(path, rows):
    frame = pandas.DataFrame(rows, columns=["subject", "predicate", "object"])
    if path.suffix == ".parquet":
        pytest.importorskip("pyarrow")
        frame.to_parquet(path)
        return path
    return write(path, frame.to_json(orient="records", lines=True) if ".jsonl" in path.name else text(rows))


def splits_of(paths, entities=None, relations=None):
    entities, relations, notes = entities or {}, relations or {}, []
    splits = read_splits(paths, (entities, relations), notes, {})
    names = list(entities), list(relations), list(entities)
    return {
        split: [tuple(map(list.__getitem__, names, row)) for row in part.ids.tolist()] for split, part in splits.items()
    }


@pytest.fixture
def rdf():
    pytest.importorskip("pyoxigraph")


@pytest.mark.parametrize("compression", COMPRESSORS)
@pytest.mark.parametrize("suffix", RDF)
def test_rdf_gives_iris_and_counts_literals(rdf, tmp_path, suffix, compression):
    path = write(tmp_path / f"graph{suffix}{compression}", RDF[suffix])
    with pytest.warns(UserWarning, match="triples with a literal left out: 1"):
        triples = load_triples(path)
    assert (named(triples), triples.literals) == (IRIS, 1)
    read_splits(path, ({}, {}), notes := [], {})
    assert notes == [f"{path}: triples with a literal left out: 1"]


def test_a_file_of_literals_is_refused_only_alone(rdf, tmp_path):
    labels = write(tmp_path / "labels.nt", '<urn:x:a> <urn:x:name> "A" .\n')
    with pytest.raises(ValueError, match="no triples without a literal"):
        load_triples(labels)
    with pytest.warns(UserWarning, match="with a literal"):
        assert load_triples([labels, write(tmp_path / "graph.nt", RDF[".nt"])]).literals == 2


def test_blank_nodes_are_shared_by_splits_and_by_no_other_files(rdf, tmp_path):
    def blank_nodes(*names):
        content = "_:b <urn:r> <urn:{0}> . _:{1} <urn:r> <urn:{0}> . [] <urn:r> <urn:{0}> ."
        files = [write(tmp_path / name, content.format(name, "a" * 32)) for name in names]
        first, again = (load_triples(files).entities for _ in range(2))
        assert first == again
        return sum(name.startswith("_:") for name in first)

    assert blank_nodes("a.ttl", "b.ttl") == 6
    assert blank_nodes("train.ttl", "test.ttl") == 4


@pytest.mark.parametrize("name", ["graph.jsonl", "graph.jsonl.gz", "graph.parquet", "graph.csv.bz2", "graph.csv.xz"])
def test_every_format_gives_the_same_triples_and_splits(tmp_path, name):
    assert named(load_triples(write_rows(tmp_path / name, GRAPH))) == GRAPH
    for split, rows in THIRDS.items():
        write_rows(tmp_path / name.replace("graph", split), rows)
    assert splits_of(tmp_path) == THIRDS


def test_json_lines(tmp_path):
    path = write(
        tmp_path / "g.jsonl", '{"t": 1.0, "h": 10000000000000000001, "r": true, "x": []}\n\n{"h":1,"r":2,"t":3}'
    )
    assert named(load_triples(path)) == [("10000000000000000001", "true", "1.0"), ("1", "2", "3")]
    assert named(load_triples(write(path, "\n".join(map(json.dumps, GRAPH))))) == GRAPH
    write(path, '{"drug": "a", "gene": "b", "verb": "r"}')
    with pytest.raises(ValueError, match=r"do not name .* --columns"):
        load_triples(path)
    assert named(load_triples(path, columns=("drug", "verb", "gene"))) == [("a", "r", "b")]


def test_parquet_keeps_large_ids_and_ignores_the_index(tmp_path):
    pytest.importorskip("pyarrow")
    ids = pandas.array([2**60 + 1, None], "Int64")
    pandas.DataFrame({"a": ids, "b": "r", "c": "x"}, index=["p", "q"]).to_parquet(path := tmp_path / "g.parquet")
    with pytest.raises(ValueError, match=r"row 2: .* empty"):
        load_triples(path)
    with pytest.warns(UserWarning, match="skipped: 1"):
        assert named(load_triples(path, skip_incomplete=True, columns=(3, 2, 1))) == [("x", "r", str(2**60 + 1))]
    with pytest.raises(ValueError, match="not a whole Parquet file"):
        load_triples(write(path, text(GRAPH)))


ROW = '{"h": "a", "r": "b", "t": "c"}\n'


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("g.jsonl", ROW + "\n" + ROW[:9], "line 3: this line is not one whole JSON value"),
        ("g.jsonl", ROW * 300 + '{"s": "a", "p": "b", "o": "c"}', "line 301: .* empty"),
        ("g.jsonl", ROW + ROW.replace('"c"', "NaN"), "line 2: .* empty"),
        ("g.jsonl", ROW + "[1, 2, 3]", "line 2: expected a JSON object"),
        ("g.jsonl", ROW.replace('"c"', '["c", "d"]'), "expected a name"),
        ("g.json", ROW, "give it the suffix .jsonl"),
        ("g.json", json.dumps(GRAPH, indent=1), "write one triple a line"),
        ("g.json", json.dumps([json.loads(ROW)] * 2), "write one triple a line"),
        ("g.txt", "# a comment\n" + RDF[".nt"], "line 2: .* give it the suffix .nt"),
        ("g.zip", "", "an archive; unpack it"),
        ("g.tar.gz", "", "an archive; unpack it"),
        ("g.xlsx", "", "a spreadsheet"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, name, content, message):
    with pytest.raises(ValueError, match=f"{name}.*{message}"):
        load_triples(write(tmp_path / name, content))


@pytest.mark.parametrize("compression", [".gz", ".bz2", ".xz"])
def test_damaged_rdf_is_refused(rdf, tmp_path, compression):
    path = write(tmp_path / f"g.nt{compression}", RDF[".nt"] + "<urn:a> <urn:b> .")
    with pytest.raises(ValueError, match=r"not valid N-Triples.* line 14"):
        load_triples(path)
    for content in (write(path, RDF[".nt"]).read_bytes()[:-20], b"plain text, and not compressed"):
        path.write_bytes(content)
        with pytest.raises(ValueError, match="not a whole"):
            load_triples(path)


@pytest.mark.parametrize(
    ("name", "module", "extra"), [("g.ttl", "pyoxigraph", "rdf"), ("g.parquet", "pyarrow", "parquet")]
)
def test_a_missing_extra_is_named(tmp_path, monkeypatch, name, module, extra):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ValueError, match=rf"pip install --no-build-isolation '\.\[{extra}\]'"):
        load_triples(write(tmp_path / name, ""))


def test_several_files_are_one_graph(tmp_path):
    files = [write_rows(tmp_path / "b.csv", GRAPH[:7]), write_rows(tmp_path / "contest.jsonl", GRAPH[7:])]
    assert named(load_triples(files)) == named(load_triples(map(str, files * 2))) == GRAPH
    assert splits_of(files) == {"train": GRAPH}
    with pytest.raises(ValueError, match="may or may not be the test split"):
        splits_of([*files, write_rows(tmp_path / "blood-test.csv", GRAPH)])


@pytest.mark.parametrize("form", ["{}.txt", "wn-{}.txt", "{}_triples.tsv.gz", "kg.{}", "{}-00000-of-00001.parquet"])
def test_files_that_are_named_as_splits_keep_their_split(tmp_path, form):
    files = [write_rows(tmp_path / form.format(split), rows) for split, rows in THIRDS.items()]
    write(tmp_path / "train_model.py", "")
    assert splits_of(tmp_path) == splits_of(files[::-1]) == splits_of([tmp_path, files[0]]) == THIRDS
    assert input_files(tmp_path) == files
    assert splits_of(files[2]) == {"train": THIRDS["test"]}


def test_shards_are_joined_but_two_graphs_in_a_folder_are_refused(tmp_path):
    write_rows(tmp_path / "train-0-of-2.csv", GRAPH[:5])
    write_rows(tmp_path / "train-1-of-2.csv", GRAPH[5:])
    assert splits_of(tmp_path) == {"train": GRAPH}
    for name in ("other-train.csv", "other-test.csv"):
        path = write_rows(tmp_path / name, GRAPH)
        with pytest.raises(ValueError, match=f"unclear which files .*{name}"):
            splits_of(tmp_path)
        path.unlink()


@pytest.mark.parametrize("form", ["{i}\t{0}", "{0} {i}"])
@pytest.mark.parametrize("lists", [("entities.dict", "relations.dict"), ("entity2id.txt", "relation2id.txt")])
def test_lists_name_ids_and_leave_names_alone(tmp_path, form, lists):
    for name, names in zip(lists, (["Ada Lee", "Bram", "Cleo"], ["knows"]), strict=True):
        write(tmp_path / name, text(zip(names), form))
    expected = {"train": [("Cleo", "knows", "Ada Lee")]}
    write_rows(tmp_path / "train.txt", expected["train"])
    assert splits_of(tmp_path) == expected
    write_rows(tmp_path / "train.txt", [(2, 0, 0)])
    assert splits_of(tmp_path) == expected
    assert [file.name for file in input_files(tmp_path)] == ["train.txt", *lists]
    # A model that was trained on the ids keeps them.
    assert splits_of(tmp_path, {"0": 0, "2": 1}, {"0": 0}) == {"train": [("2", "0", "0")]}
    write_rows(tmp_path / "train.txt", [(2, 0, 7)])
    with pytest.raises(ValueError, match="no line for the id '7'"):
        splits_of(tmp_path)


def test_names_that_are_numbers_are_not_taken_for_ids(tmp_path):
    write(tmp_path / "entities.dict", "0\t1\n1\t2\n2\t0\n")
    write_rows(tmp_path / "train.txt", [(0, "knows", 1)])
    assert splits_of(tmp_path) == {"train": [("0", "knows", "1")]}
