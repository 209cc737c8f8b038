import csv
import gzip
import itertools
import re

import numpy
import pandas
import pytest

from kgscore import load_triples

pytestmark = pytest.mark.filterwarnings("error")

EXPECTED = [("a b", "likes", "007"), ("007", "sees", "Zoë")]
CLEAN = "a b\tlikes\t007\n007\tsees\tZoë\n"
COMMAS = CLEAN.replace("\t", ",")
CHAIN = "".join(f"e{i}\tr{i % 2}\te{i + 1}\n" for i in range(12))


def named(triples):
    return [(triples.entities[h], triples.relations[r], triples.entities[t]) for h, r, t in triples.ids.tolist()]


@pytest.fixture
def load(tmp_path):
    def load(content, name="graph.txt", **options):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return named(load_triples(tmp_path / name, **options))

    return load


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.rstrip(),
        COMMAS,
        CLEAN.replace("\t", ";"),
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        "\n" + CLEAN.replace("\n", "\n \t\t\n\n"),
        COMMAS.replace("\n", ",,\n,,,,\n"),
        COMMAS.replace(",", " , "),
        '"a b","likes","007"\n"007", "sees",Zoë\n',
        '"head"\t"relation"\t"tail"\n"a b"\t"likes"\t"007"\n"007"\t"sees"\t"Zoë"\n',
        "Entity1,Relation,Entity2\n" + COMMAS,
        "My graph, version 2, final\n\nHEAD,RELATION,TAIL\n" + COMMAS,
        "Export;;\nsubject;predicate;object\n" + CLEAN.replace("\t", ";"),
        '"a b" , likes , "007" \n007,sees,Zoë\n',
        "head_id,relation,tail_id,source\n" + COMMAS.replace("\n", ",pubmed\n"),
        "source,type,target,p\n" + COMMAS.replace("\n", ",0.5\n"),
        "S,P,O\n" + COMMAS,
        "head_id:token\trelation_id:token\ttail_id:token\n" + CLEAN,
        "head_id:token\ttail_id:token\trelation_id:token\na b\t007\tlikes\n007\tZoë\tsees\n",
        'head,relation,tail,note\na b,likes,007,"two\nlines"\n007,sees,Zoë,\n',
        "# made today, by me, for you\nhead,relation,tail\n" + COMMAS,
        "source\tmetaedge\ttarget\n" + CLEAN,
        "head,relation,tail\na b,likes,007\n\ufeffhead,relation,tail\n007,sees,Zoë\n",
        ":START_ID(Person),:TYPE,:END_ID(Thing)\n" + COMMAS,
        '\ufeff# "head","relation","tail","label"\n' + COMMAS.replace("\n", ",x\n"),
        "x_name,relation,y_name,x_type,y_type\n" + COMMAS.replace("\n", ",drug,gene\n"),
        "?subject.uri\t?predicate.uri\t?object.uri\n" + CLEAN,
        '"a b"  likes 007 \n007 sees  Zoë\n',
        ',Tail ID,note,Head ID,Relation\n0,007,"x, y",a b,likes\n1,Zoë,,007,sees\n',
    ],
)
def test_every_form_gives_the_same_triples(load, content):
    assert load(content) == EXPECTED


def test_gzip(load):
    assert load(gzip.compress(CLEAN.encode()), "graph.tsv.gz") == EXPECTED
    with pytest.raises(ValueError, match="not a whole gzip file"):
        load(gzip.compress(CLEAN.encode())[:-9], "graph.tsv.gz")


@pytest.mark.parametrize("delimiter", ["\t", ",", ";"])
def test_names_stay_text(load, delimiter):
    names = ["nan", "NA", "null", "007", "7", "a b", '5" disk', "http://example.org/a#b?c=1"]
    triples = [(name, "is", name) for name in names]
    assert load("".join(delimiter.join(triple) + "\n" for triple in triples)) == triples


def test_quotes_and_commas_between_tabs(load):
    content = '"Weird Al" Yankovic\tp(a, "b", c)\t"5"" disk"\n"open\tr\t3" disk\n'
    assert load(content, header=False) == [
        ('"Weird Al" Yankovic', 'p(a, "b", c)', '5" disk'),
        ('"open', "r", '3" disk'),
    ]


@pytest.mark.parametrize(
    ("content", "columns"),
    [
        ("x\tlikes\ta b\t007\t{}\ny\tsees\t007\tZoë\t{}\n", (3, 2, 4)),
        ("gene,Drug,effect\n007,a b,likes\nZoë,007,sees\n", ("drug", "effect", "gene")),
        ("head,relation,tail\n" + COMMAS, (1, 2, 3)),
    ],
)
def test_chosen_columns(load, content, columns):
    assert load(content, columns=columns) == EXPECTED


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN + "\nx\ty\n", "line 4: expected 3 cells, found 2"),
        (COMMAS * 2 + "Smith, J.,knows,x\n", "line 5: expected 3 cells, found 4"),
        (CLEAN + "x\t \tz\n", "line 3: .* cell is empty"),
        (CLEAN + "\ty\tz\n", "line 3: .* cell is empty"),
        (CLEAN.encode("latin-1"), "line 2: this is not UTF-8"),
        (b"a\tb\tc\n" * 300 + b"a\tb\t\xe9\n", "line 301: this is not UTF-8"),
        ("h,r,t,note\n" + "a,b,c,\n" * 600 + ",b,c,\n" + 'a,b,c,"x\r\ny"\n' * 9, "line 602: .* cell is empty"),
        (CLEAN.encode("utf-16"), "line 1: this is not UTF-8"),
        (COMMAS + 'x,y,"open\nx,y,z\n', "line 4: bad quoting"),
        (COMMAS + 'x,y,"open\nx,y,z"\n', "line 4: .* quote left open"),
        ('a\tb\t"c"\na\tb\tc\n', "line 2: 'c' appears both with and without quotes"),
        ("<http://a> <http://b> <http://c> .\n", "line 1: this is N-Triples"),
        ('<http://a>\t<http://b>\t"c" .\n', "line 1: this is N-Triples"),
        ("2\n0 1 0\n1 2 0\n", "line 1: .*OpenKE"),
        ("".join(f"e{i}\te{i + 1}\tr{i % 2}\n" for i in range(12)), "line 1: the middle column .* 1,3,2"),
        ("a\tb\tc\t0.5\n", "line 1: there are 4 columns and no header"),
        ("drug\teffect\tgene\n" + CHAIN, "line 1: .'drug', 'effect', 'gene'. may be a header"),
        ("head,source,relation,tail,target\na,b,c,d,e\n", "line 1: 'head' and 'source' could each be the head"),
        ("source,target,kind\na,b,c\n", "line 1: .* may be a header"),
        ("".join(f"d{i}\tg{i}\tr{i % 2}\n" for i in range(12)), "line 1: the middle column"),
        ('"a" b,r,c\n', "line 1: bad quoting"),
        ("a,b;c,d;e\n", "separated by ';' or ','"),
        ("a b\n", "line 1: .* separated by tabs, commas, semicolons or spaces"),
        ("Ann Lee,Bob Ray\nBob Ray,Cy Fox\n", "line 1: expected three cells"),
        ("version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n", "line 1: .*Git LFS pointer"),
        ("x_id,x_name,relation,y_id\n1,a,r,2\n", "line 1: 'x_id' and 'x_name' could each be the head"),
        ("\n\n", "there are no triples"),
        ("head,relation,tail\n", "there are no triples"),
    ],
)
def test_a_doubtful_file_is_refused_with_its_line(load, content, message):
    with pytest.raises(ValueError, match=rf"graph\.txt.*{message}"):
        load(content)


def test_a_first_triple_that_resembles_a_header_is_kept(load):
    assert load("e1,r,e2\n") == [("e1", "r", "e2")]
    assert len(load("node1,knows,node2\nnode2,knows,node3\n")) == len(load("x,r,y\ny,s,z\n")) == 2


def test_columns_that_are_not_there(load):
    with pytest.raises(ValueError, match=r"no header row .* has the columns 'x'"):
        load(CLEAN, columns=("x", "y", "z"))
    with pytest.raises(ValueError, match="numbered 1 to 3"):
        load(CLEAN, columns=(0, 1, 2))


def test_frames():
    frame = pandas.DataFrame(EXPECTED)
    assert named(load_triples(frame)) == EXPECTED
    assert named(load_triples(frame.set_axis(["Subject", "Predicate", "Object"], axis=1).iloc[:, ::-1])) == EXPECTED
    assert named(load_triples(frame.assign(weight=1.0), columns=(0, 1, 2))) == EXPECTED
    assert load_triples(pandas.DataFrame({"head": [1, 2], "relation": "r", "tail": [2.0, 1.0]})).entities == ["1", "2"]
    for bad, message in ((None, "the frame, row 1: .* empty.*keep_default_na"), (" ", "the frame, row 1: .* empty")):
        with pytest.raises(ValueError, match=message):
            load_triples(pandas.DataFrame([EXPECTED[0], ("a", bad, "c"), EXPECTED[1]]))


def test_a_triple_that_equals_a_header_of_numbers_is_kept(load):
    frame = pandas.DataFrame([(0, 1, 2), (2, 1, 0), (0, 1, 2)])
    assert (
        named(load_triples(frame))
        == load(frame.to_csv(index=False), header=True)
        == [tuple("012"), tuple("210"), tuple("012")]
    )
    assert len(load_triples(frame.assign(vector=[numpy.ones(2)] * 3), columns=(0, 1, 2))) == 3


def test_arrays_and_lists_of_rows():
    for rows in (EXPECTED, iter(EXPECTED), numpy.array(EXPECTED), [["head", "relation", "tail"], *EXPECTED]):
        assert named(load_triples(rows)) == EXPECTED
    assert named(load_triples(numpy.array([[7, 8, 5]]), columns=(1, 3, 2))) == [("7", "5", "8")]
    with pytest.raises(ValueError, match="the rows, row 2: expected 3 cells, found 2"):
        load_triples([*EXPECTED, ("a", "b")])
    with pytest.raises(ValueError, match="there are no triples"):
        load_triples([])
    for wrong in (7, ["abc", "def"], {"head": [], "relation": [], "tail": []}):
        with pytest.raises(TypeError, match="a list of rows"):
            load_triples(wrong)


@pytest.mark.parametrize("spelling", ["e{},r{},e{}", "{},{},{}"], ids=["names", "numbers"])
@pytest.mark.parametrize(("entities", "relations"), [(4, 20), (30, 3)])
def test_the_order_is_judged_by_shared_names_and_the_advice_mends_it(load, spelling, entities, relations):
    ids = itertools.product(range(entities), range(relations))
    triples = [tuple(spelling.format(h, r, (h + r + 3) % entities).split(",")) for h, r in ids]

    def text(order):
        return "".join(",".join(triple[i] for i in order) + "\n" for triple in triples)

    assert load(text((0, 1, 2))) == triples
    for order in ((0, 2, 1), (1, 0, 2)):
        with pytest.raises(ValueError, match="the middle column shares names") as refusal:
            load(text(order))
        advised = re.search(r"(\d),(\d),(\d) if so", str(refusal.value)).groups()
        assert load(text(order), columns=list(map(int, advised))) == triples


def test_two_kinds_of_entity_and_a_schema_are_no_sign_of_another_order(load):
    assert len(load("".join(f"{i},{i % 3},{100 + i % 9}\n" for i in range(40)))) == 40
    assert len(load("".join(f"u{i},likes,f{i % 9}\n" for i in range(40)) + "likes,domain,person\n")) == 41


@pytest.mark.parametrize("columns", [None, (1, 2, 3)])
@pytest.mark.parametrize(
    "content",
    [
        "Item\tAttribute\tValue\n" + CHAIN,
        "Item\tAttribute\tValue\n" + CLEAN,
        "0,1,2\n" + "".join(f"{i},{i % 2},{i + 1}\n" for i in range(12)),
    ],
    ids=["long", "short", "pandas"],
)
def test_a_row_that_may_be_a_header_is_refused_until_it_is_settled(load, content, columns):
    with pytest.raises(ValueError, match=r"line 1: .* may be .*header.*--no-header"):
        load(content, columns=columns)
    assert load(content, columns=columns, header=False)[1:] == load(content, columns=columns, header=True)


def test_a_settled_header_keeps_the_roles_that_it_does_name_and_may_recur(load):
    for header in ("drug,gene,relation\n", "source,target,kind\n"):
        content = f"{header}a b,007,likes\n{header}007,Zoë,sees\n"
        with pytest.raises(ValueError, match="line 1"):
            load(content)
        assert load(content, header=True) == EXPECTED
    assert load("head,relation,tail\n", header=False) == [("head", "relation", "tail")]


def test_incomplete_rows_are_skipped_on_request_with_their_names(tmp_path):
    rows = [("a", "r", "b")] * 300 + [("gone", "r", ""), ("gone", "lost"), ("", "lost", "gone"), ("b", "r", "c")]
    (tmp_path / "g.csv").write_text("".join(",".join(row) + "\n" for row in rows))
    for source in (tmp_path / "g.csv", rows, pandas.DataFrame([(*row, None)[:3] for row in rows])):
        with pytest.raises(ValueError, match="--skip-incomplete"):
            load_triples(source)
        with pytest.warns(UserWarning, match="incomplete rows skipped: 3"):
            triples = load_triples(source, skip_incomplete=True)
        assert (len(triples), triples.entities, triples.relations, triples.skipped) == (301, ["a", "b", "c"], ["r"], 3)


def test_an_overlong_line_is_named_without_being_read(load):
    # The archive is cut short, which reading all of the line would report first.
    with pytest.raises(ValueError, match="line 3: this line has over 1,000,000 characters"):
        load(gzip.compress(CLEAN.encode() + b"a," * 10**7, 1)[:-99], "graph.tsv.gz")


@pytest.mark.parametrize(
    "missing", [pandas.NA, pandas.NaT, None, numpy.float32("nan"), numpy.datetime64("NaT")], ids=repr
)
def test_a_missing_value_is_refused_in_an_array_as_in_a_frame(missing):
    frame = pandas.DataFrame([*EXPECTED, ("a", "likes", missing)], dtype=object)
    for source in (frame, frame.to_numpy(), frame.to_numpy().tolist()):
        with pytest.raises(ValueError, match=r"row 2: .* cell is empty"):
            load_triples(source)


@pytest.mark.parametrize("separator", [" ", ",", "\t"])
def test_a_line_just_under_the_limit_is_read(load, separator):
    # Quadratic time in the run of spaces would take a quarter of an hour.
    assert load(separator.join(['"a b" ', "likes", " " * 999_000 + "007\n"])) == EXPECTED[:1]
    limit = csv.field_size_limit()
    rows = ("head", "relation", "tail", "note"), ("a", "likes", "b", "x" * 999_000)
    assert load("".join(separator.join(row) + "\n" for row in rows)) == [("a", "likes", "b")]
    assert csv.field_size_limit() == limit


def test_punctuation_in_names_is_no_separator(load):
    for row in (
        "ex:a ex:r ex:b",
        "http://x/a#1 http://x/b#2 http://x/c#3",
        "a@x r b@y",
        "a at 10:30:00",
        "a|b\tr\tc|d",
    ):
        assert load(f"{row}\n" * 3) == [tuple(row.split())] * 3


def test_a_header_of_clear_words_stands_though_they_are_entities_too(load):
    assert load("head,relation,tail\ntail,opposite,head\n") == [("tail", "opposite", "head")]
