"""Turns the rows of a run into a Markdown table."""

from collections import defaultdict
from statistics import geometric_mean
from typing import Any

from .job import LIMIT, OURS, UNSCREENED
from .markdown import markdown

Row = dict[str, Any]
HEADER = ["Job", "Shape", "ms", "vs eager", "vs fastest peer", "vs unscreened", "Of limit", "Peak MB (peer)", "Not run"]


Case = dict[str, Row]  # by contender


def cases_of(rows: list[Row]) -> dict[str, dict[str, Case]]:
    """By job, then by shape."""
    jobs: dict[str, dict[str, Case]] = defaultdict(lambda: defaultdict(dict))
    for row in rows:
        jobs[row["job"]][row["shape"]][row["contender"]] = row
    return jobs


def _ratios(case: Case) -> dict[str, float]:
    """Each contender's time over ours."""
    times = {name: row["seconds"] for name, row in case.items() if "seconds" in row}
    return {name: seconds / times[OURS] for name, seconds in times.items()} if OURS in times else {}


def fastest_peer(case: Case) -> tuple[str, float] | None:
    peers = [(name, ratio) for name, ratio in _ratios(case).items() if name not in (OURS, LIMIT, UNSCREENED)]
    return min(peers, key=lambda peer: peer[1], default=None)


def _megabytes(row: Row) -> str:
    return "?" if row["peak_bytes"] is None else f"{row['peak_bytes'] / 1e6:.0f}"


def _line(case: Case) -> list[str]:
    ours, ratios, best = case[OURS], _ratios(case), fastest_peer(case)
    notes = {name: row["note"] for name, row in case.items() if "note" in row}
    missing = notes.get(OURS) or "; ".join(f"{name}: {note}" for name, note in notes.items())
    if not ratios:
        return [ours["job"], ours["shape"], *[""] * 6, missing]
    return [
        ours["job"],
        ours["shape"],
        f"{ours['seconds'] * 1e3:.{3 if ours['seconds'] < 1e-3 else 1}f}",
        f"{ratios['eager']:.2f}x" if "eager" in ratios else "",
        f"{best[1]:.2f}x {best[0]}" if best else "",
        f"{ratios[UNSCREENED]:.2f}x" if UNSCREENED in ratios else "",
        f"{ratios[LIMIT]:.0%}" if LIMIT in ratios else "",
        _megabytes(ours) + (f" ({_megabytes(case[best[0]])})" if best else ""),
        missing,
    ]


def summary_table(rows: list[Row]) -> str:
    lines = []
    for job, cases in cases_of(rows).items():
        lines += [_line(case) for case in cases.values() if OURS in case]
        ratios = [best[1] for case in cases.values() if (best := fastest_peer(case))]
        if len(ratios) > 1:
            lines.append([job, "geometric mean", "", "", f"**{geometric_mean(ratios):.2f}x**", *[""] * 4])
    return markdown(HEADER, lines) if lines else ""
