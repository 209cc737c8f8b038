"""Markdown tables."""


def markdown(header: list[str], lines: list[list[str]]) -> str:
    """Empty columns are left out."""
    used = [i for i in range(len(header)) if any(line[i] for line in lines)]
    widths = {i: max(len(line[i]) for line in (header, *lines)) for i in used}
    table = [header, ["-" * widths.get(i, 0) for i in range(len(header))], *lines]
    return "\n".join("| " + " | ".join(line[i].ljust(widths[i]) for i in used) + " |" for line in table)
