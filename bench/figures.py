"""Rewrites the docs' tables and the README's chart from saved runs: python -m bench.figures RUN.json...

A page asks for a table with ``<!-- jobs: NAME... -->`` and ``<!-- end -->``, and for the chart's
jobs in one table with ``<!-- overview -->``. Each contender gets its best time in
any of the runs, so give only runs of one build on one machine. A table or chart that lacks a job is left as it is.
"""

import json
import re
import sys
from pathlib import Path

from .harness.chart import CHARTED, draw_chart, overview_table
from .harness.job import OURS
from .harness.report import Row, summary_table

DOCS = Path(__file__).resolve().parent.parent / "docs"


def rows_by_job(runs: list[dict]) -> dict[str, list[Row]]:
    best: dict[tuple[str, str, str], Row] = {}
    for row in (benchmark["extra_info"] for run in runs for benchmark in run["benchmarks"] if benchmark["extra_info"]):
        key = row["job"], row["shape"], row["contender"]
        best[key] = min(best.get(key, row), row, key=lambda row: row["seconds"])
    return {job: [row for row in best.values() if row["job"] == job] for job, _, name in best if name == OURS}


def with_tables(page: str, jobs: dict[str, list[Row]]) -> str:
    def replace(block: re.Match[str]) -> str:
        names = block[1].split()
        if missing := [name for name in names if name not in jobs]:
            print(f"kept a table, because the runs lack {', '.join(missing)}")
            return block[0]
        return (
            f"<!-- jobs: {block[1]} -->\n{summary_table([row for name in names for row in jobs[name]])}\n<!-- end -->"
        )

    return re.sub(r"<!-- jobs: (.*?) -->.*?<!-- end -->", replace, page, flags=re.DOTALL)


def main(paths: list[str]) -> None:
    runs = [json.loads(Path(path).read_text()) for path in paths]
    jobs, machine = rows_by_job(runs), runs[-1]["machine_info"]
    for page in DOCS.glob("*.md"):
        text = with_tables(page.read_text(), jobs)
        if all(job in jobs for job in CHARTED):
            text = re.sub(r"(?s)(<!-- overview -->\n).*?(<!-- end -->)", rf"\1{overview_table(jobs)}\n\2", text)
        page.write_text(text)
    if all(job in jobs for job in CHARTED):
        caption = "{threads} threads of an {name} ({backend}), float32, torch {torch}".format(
            name=machine["cpu"]["brand_raw"], **machine["kgscore"]
        )
        draw_chart(jobs, caption, DOCS / "speed.svg")


if __name__ == "__main__":
    main(sys.argv[1:] or sys.exit(__doc__))
