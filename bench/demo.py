"""Trains ComplEx through the kernels, and times the same training step in plain PyTorch after every epoch.

python -m bench.demo [FOLDER] [--epochs N] [--dim D] [--batch-size B] [--n3 WEIGHT]
"""

import argparse
import copy
import time

import torch
from tqdm import tqdm

import kgscore
from kgscore.workflow import Recipe, Trainer, load_dataset

from .harness.data import generated_graph
from .harness.plain_trainer import PlainTrainer

SAMPLED_STEPS = 20


def step_seconds(trainer: Trainer, contenders: list[Trainer]) -> list[float]:
    """The median step of each contender, on the same batches from the trainer's present weights."""
    for contender in contenders:
        contender.model.load_state_dict(trainer.model.state_dict())
        contender.restore(copy.deepcopy(trainer.state_dict()), {})
    medians = []
    batches = trainer.batches()[:SAMPLED_STEPS]
    for contender in contenders:
        seconds = []
        for batch in batches:
            start = time.perf_counter()
            contender.step(batch)
            seconds.append(time.perf_counter() - start)
        medians.append(sorted(seconds)[len(seconds) // 2])
    return medians


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", help="holds train, valid and test files (default: a generated graph)")
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--dim", type=int, help="default: 200, or 64 for the generated graph")
    parser.add_argument("--batch-size", type=int, default=500)
    parser.add_argument("--n3", type=float, help="default: 0.05, or 0.005 for the generated graph")
    options = parser.parse_args()
    try:
        dataset = load_dataset(options.folder) if options.folder else generated_graph()
    except (OSError, ValueError) as error:
        parser.exit(1, f"error: {error}\n")
    dim, n3 = (200, 0.05) if options.folder else (64, 0.005)
    recipe = Recipe.of(
        "complex", dim=options.dim or dim, n3=n3 if options.n3 is None else options.n3, batch_size=options.batch_size
    )
    print(f"{len(dataset.entities):,} entities, {len(dataset.train):,} training triples; ComplEx of width {recipe.dim}")
    print(f"backend {kgscore.backend()}, {torch.get_num_threads()} threads")

    trainer, contenders = Trainer(dataset, recipe), [Trainer(dataset, recipe), PlainTrainer(dataset, recipe)]
    for epoch in range(1, options.epochs + 1):
        start = time.perf_counter()
        loss = trainer.run_epoch(lambda batches: tqdm(batches, leave=False, disable=None))
        seconds = time.perf_counter() - start
        fused, eager = step_seconds(trainer, contenders)
        print(
            f"epoch {epoch}: loss {loss:.3f} in {seconds:.1f} s; a step takes {fused * 1e3:.1f} ms, "
            f"and {eager * 1e3:.1f} ms in plain PyTorch ({eager / fused:.2f}x)",
            flush=True,
        )
    print("filtered test", trainer.evaluate(dataset.test))


if __name__ == "__main__":
    main()
