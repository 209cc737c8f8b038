"""`torch.save` records each object's module and attributes, so moving or changing a public class can strand a user's
files. This one was written by version 0.1.0, with the results that that version gave."""

from pathlib import Path

import torch

import kgscore


def test_objects_saved_by_the_first_release_load_and_give_its_results():
    saved = torch.load(Path(__file__).with_name("saved_by_0.1.0.pt"), weights_only=False)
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
