"""A column of weights: how it is read, what it does to each loss, and that it survives splits, saving and resuming."""

import json
import shlex
from dataclasses import replace

import pandas
import pytest
import torch
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy

import kgscore
from kgscore import load_triples
from kgscore.workflow import Dataset, Recipe, Trainer, load_dataset, new_trainer
from kgscore.workflow.training.recipe import LOSSES, MODELS

from ..support import PLAIN_SCORES, assert_near
from .test_checkpoint import save_edited
from .test_dataset import RING, named, write
from .test_triples import named as named_triples

ROWS = [(*triple, (1 + i % 7) / 4) for i, triple in enumerate(RING)]
WEIGHTS = {row[:3]: row[3] for row in ROWS}
HEADER = "head,relation,tail,confidence\n"
TINY = ("--dim", 4, "--batch-size", 16)


def text(form, top="", rows=ROWS):
    return top + "".join(form.format(*row, comma=str(row[3]).replace(".", ",")) + "\n" for row in rows)


def assert_read(triples, repeats=1):
    assert named_triples(triples) == RING * repeats
    assert triples.weights.tolist() == list(WEIGHTS.values()) * repeats


def weights_by_name(data):
    return dict(zip(named(data)[0], data.weights.tolist(), strict=True))


@pytest.mark.parametrize(
    ("content", "options"),
    [
        (text("{},{},{},{}", HEADER) * 10, {"weights": "Confidence"}),
        (text("{},{},{},{}", HEADER), {"weights": 4}),
        (text("{}\t{}\t{}\t{}") * 10, {"weights": 4}),
        (text("{3:e} {0} {1} {2}"), {"weights": 1}),
        (text('{}\t{}\t{}\t "{}"'), {"weights": 4}),
        (text("{};{};{};{comma}"), {"weights": 4}),
        (text("{},{},{},{}", "h,r,t,p\n"), {"weights": "p"}),
        (text("{0},{3},{1},{2}", "drug,p,effect,gene\n"), {"weights": "p"}),
        (text("{},{},{},{}", "drug,effect,gene,p\n"), {"weights": 4, "header": True}),
        (text("x,{3},{2},{1},{0}", "Title\n\nnote,w,b,r,a\n"), {"weights": "w", "columns": ("a", "r", "b")}),
        (text("x,{3},{2},{1},{0}", "note,w,b,r,a\n"), {"weights": "w", "columns": (5, 4, 3)}),
    ],
    ids=range(11),
)
def test_every_form_of_text_gives_the_same_weights(tmp_path, content, options):
    (tmp_path / "g.txt").write_text(content)
    assert_read(load_triples(tmp_path / "g.txt", **options), content.count("\n") // len(ROWS))


@pytest.mark.parametrize("kind", ["frame", "rows", "jsonl", "parquet", "two files"])
def test_every_format_gives_the_same_weights(tmp_path, kind):
    frame, path = pandas.DataFrame(ROWS, columns=["h", "r", "t", "w"]).iloc[:, ::-1], tmp_path / f"g.{kind}"
    source = {"frame": frame, "rows": [list("hrtw"), *ROWS]}.get(kind, path)
    if kind == "jsonl":
        path.write_text("\n".join(map(json.dumps, frame.to_dict("records"))))
    elif kind == "parquet":
        pytest.importorskip("pyarrow")
        frame.to_parquet(path)
    elif kind == "two files":
        source = [write(tmp_path / "a.csv", ROWS[:9], ",", "h,r,t,w\n"), tmp_path / "b.csv"]
        frame[9:].to_csv(source[1], index=False)
    assert_read(load_triples(source, weights="w"))
    assert load_triples(source).weights is None


def test_a_frames_column_is_given_by_its_label():
    assert_read(load_triples(pandas.DataFrame(ROWS, columns=[3, 2, 1, 0]), weights=0))
    with pytest.raises(ValueError, match="the frame, row 1: the weight is empty"):
        load_triples(pandas.DataFrame([ROWS[0], (*RING[1], None)]), weights=3)
    with pytest.raises(TypeError, match="a column's name or number, got a list"):
        load_triples(RING, weights=[1.0] * len(RING))


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        *((f",{cell}", f"from 0 to 1e+38, got '{cell}'") for cell in ("-0.5", "high", "nan", "inf", "1e39", "50%")),
        (", ", "the weight is empty; --skip-incomplete"),
        ("", "expected 4 cells, found 3; --skip-incomplete"),
        (',"1,250"', "may mark decimals or thousands"),
    ],
)
def test_a_bad_weight_is_named_with_its_line(run, tmp_path, cell, message):
    (path := tmp_path / "g.csv").write_text(HEADER + text("{},{},{},{}") * 10 + f"e0,plus1,e9{cell}\n")
    error = run("train", path, "--weights", "confidence", status=1).err
    assert "g.csv, line 602: " in error and message in error


def test_a_row_with_no_weight_is_skipped_on_request(tmp_path):
    (path := tmp_path / "g.csv").write_text(text("{},{},{},{}", HEADER + "gone,plus1,e1,\ngone,plus1,e2\n"))
    with pytest.warns(UserWarning, match="incomplete rows skipped: 2"):
        assert_read(load_triples(path, weights=4, skip_incomplete=True))


@pytest.mark.parametrize(
    ("name", "content", "column", "message"),
    [
        ("g.csv", text("{},{},{},{}", HEADER), "score", "but 'score' is not one in ['head', "),
        ("g.csv", text("{},{},{},{}", HEADER), "tail", "apart from the head, relation and tail"),
        ("g.csv", text("{},{},{},{}", HEADER), 5, "but 5 is not one"),
        ("g.csv", text("{},{},{},{}", HEADER), 0, "but 0 is not one"),
        ("g.csv", text("{},{},{},{},1", "h,r,t,w,w\n"), "w", "but 'w' is not one"),
        ("g.csv", "1,0,2\n2,0,3\n", 3, "but 3 is not one"),
        ("g.csv", text("{},{},{},{}", "drug,effect,gene,p\n"), 4, "got 'p'; if this row is a header, add --header"),
        ("g.csv", text("{},{},{},0"), 4, "every training triple has a weight of 0"),
        ("g.nt", "<urn:a> <urn:r> <urn:b> .", 4, "RDF has no column"),
    ],
    ids=range(9),
)
def test_a_column_that_cannot_be_the_weights_is_refused(run, tmp_path, name, content, column, message):
    (tmp_path / name).write_text(content)
    assert message in run("train", tmp_path / name, "--weights", column, status=1).err


def test_weights_follow_their_triples_through_the_split_and_repeats_take_the_mean(tmp_path):
    again = [(*triple, weight + 1) for triple, weight in WEIGHTS.items() if triple[1] == "plus1"]
    data = load_dataset(write(tmp_path / "g.tsv", ROWS + again), weights=4, seed=3)
    assert data.same_as(load_dataset(write(tmp_path / "plain.tsv", RING), seed=3))
    assert weights_by_name(data) == {x: WEIGHTS[x] + 0.5 * (x[1] == "plus1") for x in named(data)[0]}


@pytest.mark.parametrize("weights", [4, "w"])
def test_only_the_files_that_are_trained_on_need_weights(tmp_path, weights):
    top = "h\tr\tt\tw\n" * (weights == "w")
    write(tmp_path / "train.txt", ROWS[:40], top=top)
    write(tmp_path / "facts.txt", ROWS[40:50], top=top)
    write(tmp_path / "valid.txt", [(*triple, "unknown") for triple in RING[50:55]], top=top)
    write(tmp_path / "test.txt", RING[55:])
    data = load_dataset(tmp_path, weights=weights)
    assert named(data) == [RING[:50], RING[50:55], RING[55:]]
    assert data.weights.tolist() == list(WEIGHTS.values())[:50]
    write(tmp_path / "valid.txt", ROWS[50:55], top=top)
    with pytest.raises(ValueError, match=r"test\.txt, line 1: --weights"):
        load_dataset(tmp_path, weights=weights, holdout=0)
    write(tmp_path / "test.txt", ROWS[55:], top=top)
    assert weights_by_name(load_dataset(tmp_path, weights=weights, holdout=0)) == WEIGHTS


def plain_loss(run, batch):
    """With dense scores, and a dense table of the weights that is indexed by the triple."""
    (entities, relations), decoder, options, data = run.model.tables(), run.model.decoder, run.recipe, run.dataset
    table, (h, r, t) = torch.full((30, 6, 30), torch.nan), data.train.T
    table[h, r, t] = table[t, r + 3, h] = data.weights / data.weights.mean()
    heads, kinds = batch[:, 0], batch[:, 1]
    among, truth, bias = run.candidates(batch)
    ids = torch.arange(30) if among is None else among
    scores = PLAIN_SCORES[decoder.metric](decoder.query(entities[heads], relations[kinds])[:, None], entities[ids])
    scores, smoothing = scores + (0 if bias is None else bias), options.label_smoothing
    if options.loss == "ce":
        losses = cross_entropy(scores, truth, label_smoothing=smoothing, reduction="none")
        ends = decoder.score_triples(entities[heads, None], relations[kinds, None], entities[batch[:, [2, 0]]])
        losses = losses - options.anchor_weight * ends.log_softmax(1)[:, 0]
        loss, tails = (losses * table[heads, kinds, batch[:, 2]]).mean(), batch[:, 2]
    else:
        pairs = table[heads, kinds][:, ids]
        labels = pairs.isfinite() * (1 - smoothing) + smoothing / len(ids)
        loss = binary_cross_entropy_with_logits(scores, labels, pairs.nan_to_num(1), reduction="sum") / len(batch)
        answers = [row.isfinite().nonzero()[:, 0] for row in table[heads, kinds]]
        draws = torch.randint(2**62, (len(batch),))
        tails = torch.stack([own[draw % len(own)] for own, draw in zip(answers, draws, strict=True)])
    scores = decoder.score_triples(entities[heads, None], relations[None], entities[tails, None])
    losses = cross_entropy(-scores.square() / 2 if options.model == "rotate" else scores, kinds, reduction="none")
    return loss + options.relation_weight * (losses * table[heads, kinds, tails]).mean()


def weighted_graph():
    triples = torch.stack([torch.randint(size, (200,)) for size in (30, 3, 30)], 1).unique(dim=0)
    triples, weights = triples[torch.randperm(len(triples))], (torch.randn(len(triples)) + 1).clamp(min=0) * 7
    return Dataset([f"e{i}" for i in range(30)], ["a", "b", "c"], triples, triples[:0], triples[:0], weights=weights)


@pytest.mark.parametrize("negatives", ["all", 3])
@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize(("model", "encoder"), [*((model, "none") for model in MODELS), ("distmult", "compgcn")])
def test_a_step_has_the_loss_and_the_gradients_of_plain_pytorch(monkeypatch, model, encoder, loss, negatives):
    options = {"encoder": encoder, "loss": loss, "negatives": negatives, "label_smoothing": 0.1}
    options |= {"relation_weight": 2, "anchor_weight": 0.5}
    recipe, data = Recipe.of(model, **options, dim=6, batch_size=8, n3=0, p=2), weighted_graph()
    run = Trainer(data, recipe, "cpu", {k: torch.randn(shape) / 2 for k, shape in recipe.weight_shapes(data).items()})
    run.epoch, parameters = 1, list(run.model.parameters())
    monkeypatch.setattr(run.optimizer, "step", lambda: None)
    monkeypatch.setattr(run.optimizer, "zero_grad", lambda: None)
    batch = run.batches()[0]
    torch.manual_seed(0)
    expected = plain_loss(run, batch.long())
    torch.manual_seed(0)
    assert_near(run.step(batch), expected.detach())
    for parameter, gradient in zip(parameters, torch.autograd.grad(expected, parameters), strict=True):
        assert_near(parameter.grad.to_dense(), gradient)


@pytest.mark.parametrize("loss", LOSSES)
def test_equal_weights_train_as_none_do(loss):
    data, recipe = weighted_graph(), Recipe.of(loss=loss, dim=6, batch_size=50, negatives=5, relation_weight=1)
    runs = (Trainer(replace(data, weights=x), recipe) for x in (None, torch.full((len(data.train),), 3)))
    plain, equal = ([run.run_epoch() for _ in range(2)] for run in runs)
    assert equal == pytest.approx(plain, rel=1e-4)


@pytest.mark.parametrize("loss", LOSSES)
def test_the_heavier_answer_of_a_query_is_predicted_first(tmp_path, loss):
    rows = [(f"e{i}", "r", f"e{(i + step) % 12}", 9 if step == 1 + i % 2 else 1) for i in range(12) for step in (1, 2)]
    options = {"dim": 32, "loss": loss, "n3": 0.05, "holdout": 0, "batch_size": 48, "lr": 0.3}
    trainer = new_trainer(write(tmp_path / "g.tsv", rows), reading={"weights": 4}, **options)
    for _ in range(40):
        trainer.run_epoch()
    trained = kgscore.workflow.TrainedModel(trainer.model, trainer.dataset)
    for head, relation, tail, _ in (row for row in rows if row[3] == 9):
        assert trained.predict(head=head, relation=relation, include_known=True)[0][0] == tail


@pytest.mark.parametrize("weights", [torch.ones(3), -torch.ones(1), torch.tensor([torch.nan])], ids=str)
def test_a_datasets_own_weights_are_checked(weights):
    triples = torch.tensor([[0, 0, 1]])
    with pytest.raises(ValueError, match="the dataset's weights must hold a number"):
        Trainer(Dataset(["a", "b"], ["r"], triples, triples[:0], triples[:0], weights=weights), Recipe(dim=2))


@pytest.mark.parametrize("options", [(), ("--loss", "bce", "--negatives", 3), ("--holdout", 0)], ids=str)
def test_a_weighted_run_is_saved_and_resumes_to_the_same_bits(run, tmp_path, options):
    path, whole, parts = write(tmp_path / "g.csv", ROWS, ",", HEADER), tmp_path / "whole.pt", tmp_path / "parts.pt"
    output = run("train", path, "--weights", "confidence", *TINY, *options, "--epochs", 3, "--out", whole).out
    (line,) = [line for line in output.splitlines() if "kgscore train" in line]
    run(*shlex.split(line.partition("kgscore ")[2]), "--epochs", 1, "--out", parts)
    run("train", path, "--resume", "--epochs", 2, "--out", parts)
    run("train", path, "--resume", "--epochs", 3, "--out", parts, "--weights", 4)
    for key in ("weights", "triple_weights"):
        torch.testing.assert_close(torch.load(parts)[key], torch.load(whole)[key], rtol=0, atol=0)
    assert weights_by_name(kgscore.load_model(parts).dataset).items() <= WEIGHTS.items()


def test_other_weights_are_refused_on_resuming_and_taken_by_a_new_run(run, tmp_path):
    path, weighted, plain = write(tmp_path / "g.csv", ROWS, ",", HEADER), tmp_path / "w.pt", tmp_path / "p.pt"
    run("train", path, *TINY, "--epochs", 1, "--out", weighted, "--weights", 4)
    run("train", path, *TINY, "--epochs", 1, "--out", plain)
    write(path, [(*row[:3], 1 / row[3]) for row in ROWS], ",", HEADER)
    for model in (weighted, plain):
        assert (
            "not trained with the weights"
            in run("train", path, "--resume", "--out", model, "--weights", 4, status=1).err
        )
    assert "but this run has none" in run("train", path, "--from", weighted).out
    run("train", path, "--from", weighted, "--weights", 4, "--out", plain, "--force")
    assert all(x == 1 / WEIGHTS[triple] for triple, x in weights_by_name(kgscore.load_model(plain).dataset).items())


def test_damaged_weights_in_a_model_file_are_named(run, tmp_path):
    run("train", write(tmp_path / "g.tsv", ROWS), *TINY, "--epochs", 1, "--weights", 4, "--out", tmp_path / "m.pt")
    content = torch.load(tmp_path / "m.pt")
    for wrong in (None, content["triple_weights"][1:], content["triple_weights"].float(), -content["triple_weights"]):
        with pytest.raises(ValueError, match="is damaged: triple_weights must"):
            kgscore.load_model(save_edited(tmp_path / "bad.pt", content, ["triple_weights"], wrong))
