"""Times the raw CPU kernels on NumPy arrays, for each instruction set: `make bench-kernels`."""

import argparse
import os

import kgscore_kernels
import numpy as np
from kgscore_kernels import INSTRUCTION_SETS, METRICS

from .harness.markdown import markdown

CHECKED_QUERIES = 4
SCORES = {
    "dot": lambda query, entities: entities @ query,
    "l1": lambda query, entities: -np.linalg.norm(entities - query, 1, axis=1),
    "l2": lambda query, entities: -np.linalg.norm(entities - query, 2, axis=1),
    "modulus": lambda query, entities: -np.abs((entities - query).view(np.complex128)).sum(1),
}


def expected_results(
    metric: str, queries: np.ndarray, entities: np.ndarray, targets: np.ndarray
) -> dict[str, np.ndarray]:
    """Of the first few queries, in float64."""
    rows = queries[:CHECKED_QUERIES].astype(np.float64)
    scores = np.stack([SCORES[metric](row, entities) for row in rows])
    own = scores[np.arange(len(rows)), targets[: len(rows)]]
    return {
        "score": scores,
        "bce_loss": np.logaddexp(0, scores).sum(1) - own,
        "cross_entropy": np.logaddexp.reduce(scores, 1) - own,
        "rank": (scores > own[:, None]).sum(1),
        "topk": -np.sort(np.pad(-scores, ((0, 0), (0, 10)), constant_values=np.inf))[:, :10],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", type=lambda text: [int(part) for part in text.split(",")], default="128,14541,200")
    parser.add_argument("--metric", action="append", choices=METRICS, help="default: all")
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--seconds", type=float, default=0.3, help="time spent on each kernel")
    options = parser.parse_args()
    if len(options.shape) != 3 or min(options.shape) < 1:
        parser.error("--shape must be B,N,d, with positive sizes")
    (b, n, d), random = options.shape, np.random.default_rng(0)
    queries, entities = (random.standard_normal((rows, d), dtype=np.float32) * d**-0.25 for rows in (b, n))
    arrays = queries, entities, random.integers(n, size=b)
    present = {name: isa for isa, name in enumerate(INSTRUCTION_SETS) if kgscore_kernels.supports(isa)}

    lines = []
    for metric in options.metric or METRICS:
        if metric == "modulus" and d % 2:
            continue
        for kernel, expected in expected_results(metric, *arrays).items():
            lines.append([kernel, metric])
            for isa in present.values():
                timer = kgscore_kernels.Timer(isa, METRICS.index(metric), *arrays, options.threads, options.seconds)
                seconds, result = getattr(timer, kernel)()
                np.testing.assert_allclose(
                    result[: len(expected)], expected, rtol=1e-3, atol=2 if kernel == "rank" else 1e-4
                )
                lines[-1].append(f"{seconds * 1e3:.3f}")
    print(f"B, N, d = {b}, {n}, {d} on {options.threads} threads. A loss includes both gradients.\n")
    print(markdown(["Kernel", "Metric", *(f"{name}, ms" for name in present)], lines))


if __name__ == "__main__":
    main()
