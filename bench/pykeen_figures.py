"""The figures of docs/pykeen.md: KGSCORE_DATA=folder python -m bench.pykeen_figures PART [MODEL...]

evaluation  each interaction that has a formula, on FB15k-237
pipelines   whole runs, both ways
steps       training steps on FB15k-237
small       jobs near the sizes below which the adapter leaves the work to PyKEEN
configs     how many of PyKEEN's reproduction configurations are fused
"""

import copy
import logging
import sys
import warnings
from collections.abc import Callable, Iterator
from itertools import chain, repeat
from pathlib import Path
from time import perf_counter as clock
from typing import Any

import numpy
import pykeen
import torch
from pykeen import datasets, evaluation, models, training
from pykeen.pipeline import pipeline
from pykeen.triples import CoreTriplesFactory
from pykeen.utils import load_configuration

from kgscore.compat import pykeen as fused
from kgscore.compat.pykeen.interactions import FORMULAS

from .harness.data import dataset

Line = tuple[Any, ...]
QUIET = {"use_tqdm": False}


def splits(graph: str, inverse: bool = False) -> list[Any]:
    if graph == "Nations":
        data = datasets.Nations(create_inverse_triples=inverse)
        return [data.training, data.validation, data.testing]
    data = dataset(graph)
    sizes = len(data.entities), len(data.relations)
    return [CoreTriplesFactory.create(part, *sizes, inverse and part is data.train) for part in data.splits]


def seconds(call: Callable[[], Any]) -> float:
    start = clock()
    call()
    return clock() - start


def evaluator_call(evaluator: Any, model: Any, parts: list[Any], triples: torch.Tensor, **options: Any) -> Any:
    known = [part.mapped_triples for part in parts]
    return lambda: evaluator.evaluate(model, triples, additional_filter_triples=known, **QUIET, **options)


class TimedEvaluator(evaluation.RankBasedEvaluator):
    """Times only the part that grows with the number of triples, so that a sample can be scaled up."""

    def _evaluate_on_device(self, **options: Any) -> None:
        self.seconds = seconds(lambda: super(TimedEvaluator, self)._evaluate_on_device(**options))

    def finalize(self) -> None:
        pass


def evaluation_lines(names: list[str]) -> Iterator[Line]:
    """Each model with its defaults, untrained. PyKEEN ranks a sample, which is its default batch of 32 triples."""
    yield "Model", "PyKEEN, s (scaled up)", "Fused, s", "Gain", "Largest difference of a rank"
    for name in names or [interaction.removesuffix("Interaction") for interaction in FORMULAS]:
        parts = splits("FB15k-237", inverse=name in ("ConvE", "ERMLPE"))
        model, triples = getattr(models, name)(triples_factory=parts[0], random_seed=1), parts[2].mapped_triples
        # For CP, a batch of 32 would need 7.6 GB.
        sample = torch.arange(0, len(triples), len(triples) // 32)[: 8 if name == "CP" else 32]
        ours, theirs = fused.RankBasedEvaluator(clear_on_finalize=False), TimedEvaluator()
        evaluator_call(theirs, model, parts, triples[sample], batch_size=4 if name == "CP" else None)()
        fast, slow = seconds(evaluator_call(ours, model, parts, triples)), theirs.seconds * len(triples) / len(sample)
        gap = max(
            abs(ours.ranks[key][0][sample] - numpy.concatenate(ranks)).max() for key, ranks in theirs.ranks.items()
        )
        yield name, f"{slow:.0f}", f"{fast:.2f}", f"{slow / fast:.0f}x", f"{gap:g}"


def configuration(word: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """PyKEEN's reproduction configurations, without their graphs."""
    for path in sorted(Path(pykeen.__file__).parent.glob("experiments/*/*")):
        if path.suffix in (".json", ".yaml") and word in path.stem:
            options = load_configuration(path)["pipeline"]
            del options["dataset"]
            # PyKEEN 1.11.1 cannot build ConvE when it is given all three sizes of the image. It infers this one.
            options["model_kwargs"].pop("input_channels", None)
            yield path.stem, options


def on_graph(options: dict[str, Any], graph: str) -> dict[str, Any]:
    options = copy.deepcopy(options)
    train, valid, test = splits(graph, options.pop("dataset_kwargs", {}).get("create_inverse_triples", False))
    return {**options, "training": train, "validation": valid, "testing": test, "random_seed": 1, **QUIET}


def pipeline_lines(names: list[str]) -> Iterator[Line]:
    """PyKEEN's own configurations for FB15k-237, for one epoch on CoDEx-S. RotatE's is narrowed to fit in memory."""
    yield "Model", "PyKEEN, s", "Fused, s", "Gain", "Loss (PyKEEN's)", "MRR (PyKEEN's)"
    for name in names or ["ConvE", "TuckER", "RotatE"]:
        _, options = next(configuration(f"_{name.lower()}_fb15k237"))
        options["training_kwargs"]["num_epochs"] = 1
        if name == "RotatE":
            options["model_kwargs"]["embedding_dim"] = 100
        runs = []
        for run in (fused.pipeline, pipeline):
            arguments, start = on_graph(options, "CoDEx-S"), clock()
            runs.append((run(**arguments), clock() - start))
        (ours, fast), (theirs, slow) = runs
        losses = f"{ours.losses[-1]:.5f} ({theirs.losses[-1]:.5f})"
        mrrs = f"{ours.get_metric('mrr'):.4f} ({theirs.get_metric('mrr'):.4f})"
        yield name, f"{slow:.1f}", f"{fast:.1f}", f"{slow / fast:.1f}x", losses, mrrs


def step_seconds(name: str, data: Any, batch_size: int, negatives: int, steps: int, **options: Any) -> list[float]:
    """The best step of the fused loop and of PyKEEN's, taking turns, with the batch's making and Adam's update."""
    model, runs = getattr(models, name)(triples_factory=data, random_seed=1, **options), []
    for package in (fused, training):
        sampler = {"negative_sampler_kwargs": {"num_negs_per_pos": negatives}} if negatives else {}
        kind = package.SLCWATrainingLoop if negatives else package.LCWATrainingLoop
        loop = kind(model=copy.deepcopy(model).train(), triples_factory=data, optimizer="adam", **sampler)
        loader = loop._create_training_data_loader(data, sampler=None, batch_size=batch_size, drop_last=True)
        runs.append((loop, chain.from_iterable(repeat(loader))))

    def step(loop: Any, batches: Iterator[Any]) -> None:
        loop.optimizer.zero_grad()
        loop._forward_pass(next(batches), 0, batch_size, batch_size, 0.0, None)
        loop.optimizer.step()
        loop.model.post_parameter_update()

    times = [[seconds(lambda run=run: step(*run)) for run in runs] for _ in range(steps)]
    return numpy.min(times, 0).tolist()


def compared(label: str, fast: float, slow: float) -> Line:
    return label, f"{1000 * slow:.1f}", f"{1000 * fast:.1f}", f"{slow / fast:.2f}x"


def step_lines(names: list[str]) -> Iterator[Line]:
    yield "Step", "PyKEEN, ms", "Fused, ms", "Gain"
    data = splits("FB15k-237", inverse=True)[0]
    for name, loss in (
        ("ConvE", "bceaftersigmoid"),
        ("TuckER", "bceaftersigmoid"),
        ("RotatE", "crossentropy"),
        ("ComplEx", "softplus"),
        ("RESCAL", "crossentropy"),
        ("DistMult", "nssa"),
    ):
        if name in names or not names:
            yield compared(f"LCWA, {name}, {loss}", *step_seconds(name, data, 128, 0, 2, embedding_dim=200, loss=loss))
    for name in names or ["RotatE", "TransE", "ComplEx"]:
        for negatives in (64, 256):
            times = step_seconds(name, data, 512, negatives, 3, embedding_dim=200, loss="nssa")
            yield compared(f"sLCWA, {name}, {negatives} negatives", *times)


def small_lines(names: list[str]) -> Iterator[Line]:
    yield "Job", "PyKEEN, ms", "Fused, ms", "Gain"
    for graph in ("Nations", "Kinship"):
        for name in names or ["DistMult", "ComplEx", "RESCAL", "ConvE", "TransR"]:
            parts = splits(graph, inverse=name == "ConvE")
            options = {"embedding_dim": 64, "loss": "bcewithlogits"}
            model = getattr(models, name)(triples_factory=parts[0], random_seed=1, **options)
            kinds = (fused.RankBasedEvaluator, evaluation.RankBasedEvaluator)
            calls = [evaluator_call(kind(), model, parts, parts[2].mapped_triples) for kind in kinds]
            yield compared(f"{graph}, {name}, evaluation", *numpy.min([list(map(seconds, calls)) for _ in range(3)], 0))
            for batch_size, negatives in ((8, 0), (32, 0), (256, 1), (512, 40)):
                if negatives > 1 and name in ("RESCAL", "ConvE", "TransR"):
                    continue  # a matrix or a network for each negative is no small job
                times = step_seconds(name, parts[0], batch_size, negatives, 8, **options)
                yield compared(f"{graph}, {name}, B = {batch_size}, {negatives or 'no'} negatives", *times)


def config_lines(names: list[str]) -> Iterator[Line]:
    """An epoch on 1% of CoDEx-S's triples, in batches of at most 256, and the evaluation of 16 with one relation."""
    yield "Configuration", "Evaluation", "Training"
    log, reasons = logging.getLogger("kgscore.compat.pykeen"), []
    log.setLevel(logging.INFO)
    log.addFilter(lambda record: reasons.append(record.getMessage()))
    counts = numpy.zeros(3, dtype=int)
    for name, options in (found for word in names or [""] for found in configuration(word)):
        options = on_graph(options, "CoDEx-S")
        train, test = options["training"], options["testing"]
        kept = torch.arange(train.num_triples) % 100 == 0
        kept[train.mapped_triples[:, ::2].amax(1).argmax()] = True  # NodePiece counts entities by the largest id
        options["training"] = train.clone_and_exchange_triples(train.mapped_triples[kept])
        for tokenizer in options["model_kwargs"].get("tokenizers_kwargs") or ():
            tokenizer.get("selection_kwargs", {}).update(num_anchors=100)
        commonest = test.mapped_triples[test.mapped_triples[:, 1] == test.mapped_triples[:, 1].mode().values]
        options.update(testing=test.clone_and_exchange_triples(commonest[:16]), evaluation_kwargs={"batch_size": 1})
        batch_size = min(options["training_kwargs"]["batch_size"], 256)
        options["training_kwargs"].update(num_epochs=1, batch_size=batch_size, sub_batch_size=None)
        options["training_kwargs"].pop("sampler", None)  # R-GCN's needs a connected graph
        options["training_kwargs"].pop("gradient_clipping_max_norm", None)  # on which PyKEEN 1.11.1 raises
        options["training_loop_kwargs"] = {"automatic_memory_optimization": False}
        fused.guards._log_once.cache_clear()
        reasons.clear()
        fused.pipeline(**options)
        said = [[text for text in reasons if text.startswith("Evaluation") == wanted] for wanted in (True, False)]
        counts += [1, not said[0], not said[1]]
        yield name, *(texts[0].partition(": ")[2] if texts else "fused" for texts in said)
    yield f"All {counts[0]}", counts[1], counts[2]


PARTS = {
    "evaluation": evaluation_lines,
    "pipelines": pipeline_lines,
    "steps": step_lines,
    "small": small_lines,
    "configs": config_lines,
}

if __name__ == "__main__":
    if len(sys.argv) < 2 or sys.argv[1] not in PARTS:
        sys.exit(__doc__)
    warnings.simplefilter("ignore")
    logging.getLogger().addHandler(logging.NullHandler())
    for line in PARTS[sys.argv[1]](sys.argv[2:]):
        print("|", " | ".join(map(str, line)), "|", flush=True)
