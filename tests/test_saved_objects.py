"""`torch.save` records each object's module and attributes, so moving or changing a public class can strand a user's
files. Each file here was written by the release in its name, with the results that the release gave."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

import kgscore

FOLDER = Path(__file__).parent


def test_objects_saved_by_the_first_release_load_and_give_its_results():
    saved = torch.load(FOLDER / "saved_by_0.1.0.pt", weights_only=False)
    (heads, relations, tails), x, index = saved["triples"][:4].T, saved["x"], saved["index"]
    results = {
        "losses": {name: model.bce_loss(heads, relations, saved["answers"]) for name, model in saved["models"].items()},
        "aggregate": kgscore.aggregate(saved["graph"].reversed(), x),
        "topk": kgscore.topk(x[:4], saved["prepared"], 3, exclude=index.heads(relations, tails)),
        "mrr": saved["models"]["complex"].evaluate(saved["triples"], known=index).head.mrr,
    }
    torch.testing.assert_close(results, saved["results"])
    assert saved["metrics"].head.mrr == results["mrr"]
    for model in saved["models"].values():
        model.reset_parameters()
        model.cross_entropy(heads, relations, tails).backward()
        assert all(parameter.grad is not None for parameter in model.parameters())


def decoder_results(saved):
    x, (heads, relations, tails), results = saved["x"], saved["triples"].ids[:4].T, {}
    for name, (decoder, prepared) in saved["decoders"].items():
        vectors = x[heads], x[relations, : decoder.relation_width(x.shape[1])]
        results[name] = (
            decoder(*vectors, x),
            decoder.bce_loss(*vectors, x, saved["answers"]),
            decoder.topk(*vectors, prepared, 3, exclude=saved["index"].tails(heads, relations)),
            decoder.rank(*vectors, prepared, tails, side="head", exclude=saved["index"].heads(relations, tails)),
        )
    return results


def graph_results(saved):
    x, results = saved["x"], {}
    for name, graph in saved["graphs"].items():
        typed = {"relations": x[:2]} if "typed" in name else {}
        forms = graph, graph.reversed(), graph.masked(torch.arange(graph.num_edges) % 4 > 0)
        leaf = x.clone().requires_grad_()
        sums = [kgscore.aggregate(form, leaf, **typed) for form in forms]
        results[name] = sums, torch.autograd.grad(sums[0], leaf, x)
    return results


def model_results(saved):
    triples, results = saved["triples"].ids, {}
    for name, model in saved["models"].items():
        loss = model.cross_entropy(*triples.T)
        gradients = torch.autograd.grad(loss, [model.entities.weight, model.relations.weight])
        results[name] = loss, gradients, model.evaluate(triples, known=saved["index"]).head.mrr
    return results


def trained_results(saved):
    trained, dataset = saved["trained"], saved["dataset"]
    report = trained.evaluate()
    return (
        dict(trained.predict(head="e0", relation="next", k=3)),
        trained.score([saved["scored"][:3]])[0].score,
        [report.metrics.mrr, report.trained_on, saved["report"].by_relation["next"].tail.mrr, saved["metrics"].hits(3)],
        dataset.known.tails(*dataset.test[:, :2].T).to_dense(len(dataset.entities)),
    )


def trainer_results(saved):
    """Each saved trainer goes on for an epoch, and a new one starts from the saved dataset and recipe."""
    trainers = saved["trainers"] | {"new": kgscore.workflow.Trainer(saved["dataset"], saved["recipe"])}
    return {name: (run.run_epoch(), run.validate().mrr, run.epoch) for name, run in trainers.items()}


RESULTS = [decoder_results, graph_results, model_results, trained_results, trainer_results]


@pytest.fixture
def saved():
    return torch.load(FOLDER / "saved_by_0.2.0.pt", weights_only=False)


@pytest.mark.parametrize("results_of", RESULTS)
def test_objects_saved_by_the_second_release_give_its_results(saved, results_of):
    torch.testing.assert_close(results_of(saved), saved["results"][results_of.__name__], rtol=1e-4, atol=1e-5)


def test_a_saved_trainer_writes_a_model_file(saved, tmp_path):
    for trainer in saved["trainers"].values():
        with kgscore.workflow.reserve(tmp_path / "model.pt") as destination:
            destination.save(trainer)
        loaded = kgscore.load_model(tmp_path / "model.pt")
        assert loaded.recipe == trainer.recipe
        torch.testing.assert_close(loaded.model.state_dict(), trainer.best_weights)


def test_saved_objects_load_in_a_program_that_has_not_imported_kgscore():
    code = "import sys, torch; print(torch.load(sys.argv[1], weights_only=False)['scored'].relation)"
    command = [sys.executable, "-c", code, FOLDER / "saved_by_0.2.0.pt"]
    assert subprocess.run(command, capture_output=True, text=True).stdout == "next\n"


def test_weights_only_allows_the_classes_that_have_moved():
    refused = torch.serialization.get_unsafe_globals_in_checkpoint(FOLDER / "saved_by_0.2.0.pt")
    assert [name for name in refused if name.startswith("kgscore.workflow")] == []
