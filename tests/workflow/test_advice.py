"""A doubtful table is refused, and the option that the refusal names gives the right triples."""

import argparse
import random
import re
import shlex

import pandas
import pytest

from kgscore import load_triples
from kgscore.cli.common import add_reading, reading_of

from .test_triples import named

pytestmark = pytest.mark.filterwarnings("error")

PEOPLE = ["Ada", "Bram", "Cleo", "Dov", "Eve", "Finn"]
GRAPH = [(name, "knows", PEOPLE[i - 1]) for i, name in enumerate(PEOPLE)]
GRAPH += [(name, "lives_in", ("Oslo", "Lima")[i % 2]) for i, name in enumerate(PEOPLE)]
SPACED = [(f"{h} X", r, f"{t} X") for h, r, t in GRAPH]
NODES = [(f"node{i}", "link", f"node{i + 1}") for i in range(1, 12)]
WORDY = [(f"Dr {h}", r.replace("_", " "), t) for h, r, t in GRAPH[6:]]
LONE = ("Zed", "invented", "Zork")
PROPERTIES = [(f"d{i // 2}", f"r{i % 2}", f"g{i}") for i in range(12)]


def text(rows, form="{},{},{}", top=""):
    return top + "".join(form.format(*row, i=i) + "\n" for i, row in enumerate(rows))


def options(command_line):
    parser = argparse.ArgumentParser()
    add_reading(parser)
    return reading_of(parser.parse_args(shlex.split(command_line)))


def ragged(separator):
    return "".join(separator.join(row + ("since", "2019") * (i % 3 == 1)) + "\n" for i, row in enumerate(GRAPH))


# Each case has a file, the options that its refusal must name, and its right triples.
CASES = {
    "a first triple of header words": (text(NODES), "--no-header", NODES),
    "a reversed one": (text([("node2", "link", "node1"), *NODES]), "--no-header", [("node2", "link", "node1"), *NODES]),
    "one with a lone relation": (
        text([("node2", "p", "node1"), *NODES]),
        "--no-header",
        [("node2", "p", "node1"), *NODES],
    ),
    "one numbered like the rest": (
        "node2,rel,node1\nnode3,r,node4\n",
        "--no-header",
        [("node2", "rel", "node1"), ("node3", "r", "node4")],
    ),
    "one alone": ("to,link,from\n", "--no-header", [("to", "link", "from")]),
    "a header whose word is a relation": ("source,target,type\na,b,type\n", "--header", [("a", "type", "b")]),
    "a rare first relation": (text([("Ada", "x", "y"), *GRAPH]), "--no-header", [("Ada", "x", "y"), *GRAPH]),
    "two unrelated triples": ("a,r,b\nc,s,d\n", "--no-header", [tuple("arb"), tuple("csd")]),
    "those under a header": ("drug,effect,gene\na,r,b\nc,s,d\n", "--header", [tuple("arb"), tuple("csd")]),
    "gephi": (text(GRAPH, "{0},{2},Directed,{i},{1}", "Source,Target,Type,Id,Label\n"), "--columns 1,5,2", GRAPH),
    "gephi with no label": (text(GRAPH, "{0},{2},Directed,{1}", "Source,Target,Type,How\n"), "--columns 1,4,2", GRAPH),
    "edge ids": (text(GRAPH, "{i},{0},{2},{1}", "edge_id,source,target,how\n"), "--columns 2,4,3", GRAPH),
    "a class label": (text(GRAPH, "{},{},{},1", "subject,verb,object,label\n"), "--columns 1,2,3", GRAPH),
    "the relation last": (text(GRAPH, "{0},{2},{1}"), "--columns 1,3,2", GRAPH),
    "the relation first": (text(PROPERTIES, "{1},{0},{2}"), "--columns 2,1,3", PROPERTIES),
    "ragged tabs": (ragged("\t"), "--columns 1,2,3", GRAPH),
    "ragged commas": (ragged(","), "--columns 1,2,3", GRAPH),
    "ragged spaces": (ragged(" "), "--separator ' ' --columns 1,2,3", GRAPH),
    "a note like a row": ('head,relation,tail,note\na,r,b,"1,2\n3,4,5"\n', "--separator ,", [tuple("arb")]),
    "a relation of two words": (text(WORDY, "{}|{}|{}"), "--separator '|'", WORDY),
}
for mark in ("|", "#", "::", "~", "\x1f", "§"):
    option = f"--separator {mark!r}"
    CASES[f"{mark!r} alone"] = (text(GRAPH, mark.join(["{}"] * 3)), option, GRAPH)
    CASES[f"{mark!r} between spaces"] = (text(GRAPH, f" {mark} ".join(["{}"] * 3)), option, GRAPH)
    CASES[f"{mark!r} and names with spaces"] = (text(SPACED, mark.join(["{}"] * 3)), option, SPACED)


@pytest.mark.parametrize(("content", "advice", "expected"), CASES.values(), ids=CASES)
def test_the_advice_leads_to_the_right_triples(tmp_path, content, advice, expected):
    (path := tmp_path / "graph.txt").write_text(content, "utf-8")
    with pytest.raises(ValueError, match=re.escape(advice.split()[0])) as refusal:
        load_triples(path)
    # A message that spells out a value must offer the right one.
    if re.search(r"\d,\d,\d|separated by", str(refusal.value)):
        assert advice.split()[-1] in str(refusal.value)
    assert named(load_triples(path, **options(advice))) == expected


@pytest.mark.parametrize(
    "form",
    [
        "Gene::{} {} Gene::{}",
        "Gene::{} Hetionet::{}::Gene:Gene Gene::{}",
        "wd:{} wdt:{} wd:{}",
        "{} rdf:{} ex:{}",
        "ex:{} ex:{} {}",
        "urn:x:{} {} {}",
        "sp|{}|HUMAN {} {}",
        "{} {} sp|{}|HUMAN",
        "9606|{} {} 9606|{}",
    ],
)
@pytest.mark.parametrize("separator", [" ", ",", "\t"])
def test_regular_punctuation_in_names_casts_no_doubt_on_the_separator(tmp_path, form, separator):
    content = text(GRAPH, form)
    (path := tmp_path / "graph.txt").write_text(content.replace(" ", separator))
    assert named(load_triples(path)) == [tuple(line.split()) for line in content.splitlines()]


def test_a_rare_mark_casts_no_doubt_on_commas(tmp_path):
    (path := tmp_path / "graph.csv").write_text(text(GRAPH, "{},Hetionet::{}::Gene,{}"))
    assert named(load_triples(path)) == [(h, f"Hetionet::{r}::Gene", t) for h, r, t in GRAPH]


def test_a_copy_of_the_header_is_not_dropped_if_it_may_be_a_triple():
    rows = [("source", "type", "target"), ("a", "type", "source"), ("source", "type", "target")]
    with pytest.raises(ValueError, match="remove any header rows and add --no-header"):
        load_triples(rows, header=True)
    assert named(load_triples(rows[1:], header=False)) == rows[1:]


def test_a_triple_of_header_words_below_another_triple_is_kept():
    rows = [GRAPH[0], ("head", "link", "tail"), *GRAPH]
    assert named(load_triples(rows)) == rows


def test_a_title_that_may_be_a_triple_is_dropped_only_when_the_header_is_named(tmp_path):
    (path := tmp_path / "graph.csv").write_text(text([LONE, ("drug", "effect", "gene"), *GRAPH]))
    with pytest.raises(ValueError, match="--header"):
        load_triples(path)
    with pytest.raises(ValueError, match=r"'gene'. may be a header.* --columns .* by name"):
        load_triples(path, header=True)
    assert named(load_triples(path, columns=("drug", "effect", "gene"))) == GRAPH
    path.write_text(text([GRAPH[0], ("drug", "effect", "gene"), *GRAPH]))
    with pytest.raises(ValueError, match="no header row above the triples"):
        load_triples(path, columns=("drug", "effect", "gene"))


@pytest.mark.parametrize("row", ["Ada,lives_in,Washington, D.C.", "Smith, J.,knows,Ada", "1,000,knows,Ada"])
def test_a_comma_in_a_name_is_never_taken_for_an_extra_cell(tmp_path, row):
    (path := tmp_path / "graph.csv").write_text(text(GRAPH) + row)
    for columns in (None, (1, 2, 3)):
        with pytest.raises(ValueError, match="line 13: expected 3 cells, found 4; put quotes") as refusal:
            load_triples(path, columns=columns)
        assert "--columns" not in str(refusal.value)


def test_a_name_of_two_lines_is_skipped_on_request_but_swallowed_rows_are_not(tmp_path):
    (path := tmp_path / "graph.csv").write_text(text(GRAPH) + 'Ada,motto,"Measure twice.\nCut once."\n')
    with pytest.raises(ValueError, match=r"line 14: .*--skip-incomplete"):
        load_triples(path)
    with pytest.warns(UserWarning, match="incomplete rows skipped: 1"):
        assert named(load_triples(path, skip_incomplete=True)) == GRAPH
    path.write_text('a,knows,"b\n' + text(GRAPH) + 'c,knows,d"\n')
    with pytest.raises(ValueError, match="is a quote left open"):
        load_triples(path, skip_incomplete=True)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ('Ada\tmotto\t"Measure twice.\nCut once."', "run over several lines"),
        ('"Ada\nLee"\tknows\tBram', "run over several lines"),
        ("Ada\tLee\tknows\tBram", "may have shifted"),
    ],
)
def test_no_option_makes_a_triple_of_a_broken_row_between_tabs(tmp_path, rows, message):
    (path := tmp_path / "graph.tsv").write_text(text(GRAPH, "{}\t{}\t{}") + rows)
    for given in ("", "--skip-incomplete --columns 1,2,3 --separator '\\t'"):
        with pytest.raises(ValueError, match=message):
            load_triples(path, **options(given))


def test_advice_about_a_frame_gives_its_labels():
    for labels, advised in (([0, 1, 2], (0, 2, 1)), (["a", "b", "c"], ("a", "c", "b"))):
        frame = pandas.DataFrame([(h, t, r) for h, r, t in GRAPH], columns=labels)
        with pytest.raises(ValueError, match=f"{','.join(map(repr, advised))} if so"):
            load_triples(frame)
        assert named(load_triples(frame, columns=advised)) == GRAPH


def test_an_option_that_fits_only_some_of_the_files_is_refused(tmp_path):
    files = [tmp_path / "a.csv", tmp_path / "b.csv"]
    for first, second, header, message in (
        (text(GRAPH, top="drug,effect,gene\n"), text(GRAPH), True, r"b\.csv, line 1: .*--header would drop"),
        (text(GRAPH, top="head,relation,tail\n"), text([LONE, *GRAPH]), False, "--no-header would keep"),
        (text(GRAPH), "x,y,knows\n", None, r"b\.csv, line 1: the last column starts with a known relation"),
    ):
        files[0].write_text(first)
        files[1].write_text(second)
        with pytest.raises(ValueError, match=f"{message}.*Options apply to every file"):
            load_triples(files, header=header)


def test_rows_of_header_words_are_read_as_written_or_refused():
    generator, loaded = random.Random(0), 0
    ends = ["node1", "node2", "source", "target", "from", "to", "s", "o", "head", "tail"]
    for _ in range(300):
        kinds = generator.sample(["link", "type", "p", "label", "edge", "knows"], 2)
        rows = [(h, generator.choice(kinds), t) for h, t in (generator.sample(ends, 2) for _ in range(12))]
        try:
            assert named(load_triples(rows)) == rows
            loaded += 1
        except ValueError as refusal:
            assert "--no-header" in str(refusal)
            assert named(load_triples(rows, header=False)) == rows
    assert 200 < loaded < 300
