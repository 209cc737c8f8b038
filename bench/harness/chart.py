"""The README's chart, and the same as a table: each job's ratios to its fastest peer, with the worst shape named."""

from pathlib import Path
from statistics import geometric_mean

import matplotlib
from matplotlib.figure import Figure

from .job import OURS
from .markdown import markdown
from .report import Row, cases_of, fastest_peer

CHARTED = {
    "dot_scores": "Dot scores",
    "bce_step": "BCE step",
    "cross_entropy_step": "Cross-entropy step",
    "l2_step": "TransE L2 step",
    "l1_step": "TransE L1 step",
    "rank": "Filtered rank, untrained",
    "trained_rank": "Filtered rank, trained",
    "trained_l1_rank": "TransE L1 rank, trained",
    "trained_topk": "Top-10, trained",
    "single_topk": "Top-10, one query",
    "prepared_topk": "Top-10, one query, prepared",
    "aggregate": "Aggregation",
    "aggregate_step": "Aggregation with backward",
    "relational_step": "Relational aggregation with backward",
    "training_step": "Whole training step",
}
INK, ACCENT, FAINT = "#24292f", "#0b5cad", "#d0d7de"


def _gains(jobs: dict[str, list[Row]], job: str) -> dict[str, float]:
    return {shape: best[1] for shape, case in cases_of(jobs[job])[job].items() if (best := fastest_peer(case))}


def overview_table(jobs: dict[str, list[Row]]) -> str:
    lines = []
    for job, title in CHARTED.items():
        gains, cases = _gains(jobs, job), cases_of(jobs[job])[job].values()
        eager = [case["eager"]["seconds"] / case[OURS]["seconds"] for case in cases if "eager" in case]
        worst = min(gains, key=gains.__getitem__)
        means = f"{geometric_mean(eager):.1f}x" if eager else "", f"**{geometric_mean(gains.values()):.1f}x**"
        lines.append([title, *means, f"{gains[worst]:.2f}x at {worst}"])
    return markdown(["Job", "vs eager", "vs fastest peer", "Least gain"], lines)


def draw_chart(jobs: dict[str, list[Row]], caption: str, path: Path) -> None:
    figure = Figure(figsize=(9, 5.4), layout="constrained")
    axes, least, most = figure.subplots(), 1.0, 1.0
    for y, job in enumerate(CHARTED):
        ratios = _gains(jobs, job)
        worst, mean = min(ratios, key=ratios.__getitem__), geometric_mean(ratios.values())
        least, most = min(least, ratios[worst]), max(most, *ratios.values())
        axes.plot(list(ratios.values()), [y] * len(ratios), "o", color=ACCENT, alpha=0.45, markeredgewidth=0)
        axes.plot(mean, y, "|", color=INK, markersize=14, markeredgewidth=2)
        for x, text in ((1.02, f"{mean:.1f}x"), (1.16, f"{ratios[worst]:.1f}x at {worst}")):
            axes.text(x, y, text, transform=axes.get_yaxis_transform(), va="center", size=9)
    for x, text in ((1.02, "Mean"), (1.16, "Least gain, and its shape")):
        axes.text(x, 1.01, text, transform=axes.transAxes, size=9, weight="bold")
    ticks = [2.0**power for power in range(-1, 8)]
    axes.set_xscale("log")
    axes.set_xticks(ticks, [f"{tick:g}x" for tick in ticks])
    axes.set_yticks(range(len(CHARTED)), list(CHARTED.values()))
    axes.set(xlim=(0.85 * least, 1.15 * most), ylim=(len(CHARTED) - 0.5, -0.5), axisbelow=True, frame_on=False)
    axes.set_xlabel(f"A dot is one shape, and a bar their geometric mean.\n{caption}", size=9)
    axes.set_title("Times as fast as the fastest peer", loc="left", size=11, weight="bold")
    axes.tick_params(which="both", length=0)
    axes.minorticks_off()
    axes.grid(color=FAINT, linewidth=0.6)
    axes.axvline(1, color=INK, linewidth=1)
    with matplotlib.rc_context({"svg.hashsalt": "kgscore"}):  # so that the same figures give the same file
        figure.savefig(path, bbox_inches="tight", metadata={"Date": None})
