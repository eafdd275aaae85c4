"""The result of `headway eval`, as text for a terminal."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from headway.utils.text import safe

Figures = Mapping[str, Any]

_IN_THE_HEADING = ("samples", "temperature", "solved_at")
_SHARES = {"always_solved": "always", "sometimes_solved": "sometimes", "never_solved": "never"}
_ALL = "(all)"
_MISSING = "-"


def text_of(result: Figures) -> str:
    """Return the episode metrics, a table of the sets, and then the comparison or else any advice."""
    if "sets" not in result:  # a supervised run with no rewards has only its loss
        return safe(_measures(result))
    parts = [_measures(result), _heading(result)]
    if comparison := result.get("comparison"):
        parts.append(f"{comparison['name']}\n{_sets(result)}")
        parts.append(f"{comparison['against']}\n{_sets(result['against'])}")
        parts.append(f"{comparison['name']} against {comparison['against']}\n{_differences(comparison)}")
    else:
        parts.append(_sets(result))
    parts.append("\n".join(_closing_lines(result)))
    return safe("\n\n".join(filter(None, parts)))


def _measures(result: Figures) -> str:
    lines = [f"{'checkpoint':24} {result['checkpoint']}"] if "checkpoint" in result else []
    for name, value in result.items():
        if isinstance(value, int | float) and name not in _IN_THE_HEADING:
            lines.append(f"{name:24} {round(value, 4)}")
    return "\n".join(lines)


def _heading(result: Figures) -> str:
    replies = "One greedy reply to each prompt"
    if result["temperature"]:
        count = f"{result['samples']} replies" if result["samples"] > 1 else "One reply"
        replies = f"{count} to each prompt, at temperature {result['temperature']:g}"
    return f"{replies}. A reward of {result['solved_at']:g} or more counts as solved."


def _sets(result: Figures) -> str:
    overall = result["overall"]
    rates = [key for key in overall if "@" in key]
    shares = [key for key in _SHARES if key in overall]

    def row(label: str, figures: Figures) -> list[str]:
        cells = [label, str(figures["prompts"]), _number(figures["reward"]), _interval(figures, "reward")]
        return cells + [_number(figures[key]) for key in rates] + [_number(figures[key], ".0%") for key in shares]

    rows = [["set", "prompts", "reward", "95% interval", *rates, *(_SHARES[key] for key in shares)]]
    for name, figures in result["sets"].items():
        rows.append(row(name, figures))
        rows += [row(f"  {result['by']}={value}", part) for value, part in figures.get("by", {}).items()]
    if len(result["sets"]) > 1:
        rows.append(row(_ALL, overall))
    return _aligned(rows)


def _differences(comparison: Figures) -> str:
    named = dict(comparison["sets"])
    if len(named) > 1:
        named[_ALL] = comparison["overall"]
    rows = [["set", "prompts", "difference", "95% interval", "won", "lost", "tied", "verdict"]]
    for name, figures in named.items():
        difference = [_number(figures["difference"], "+.3f"), _interval(figures, "difference", "+.3f")]
        counts = [str(figures[key]) for key in ("won", "lost", "tied")]
        rows.append([name, str(figures["prompts"]), *difference, *counts, figures["verdict"] or _MISSING])
    return _aligned(rows)


def _closing_lines(result: Figures) -> Iterator[str]:
    comparison = result.get("comparison")
    sides = {f" of {comparison['name']}": result} if comparison else {"": result}
    if comparison:
        sides[f" of {comparison['against']}"] = result["against"]
    for whose, side in sides.items():
        if unscored := sum(sample["reward"] is None for entry in side["replies"] for sample in entry["samples"]):
            yield f"Left out for having no reward: {unscored} of the {side['episodes']} replies{whose}."
    if comparison and comparison["unpaired"]:
        yield f"Prompts that only one side or neither could score, which are not compared: {comparison['unpaired']}."
    if result["advice"]:
        yield result["advice"]
    if comparison:
        yield comparison["summary"]


def _number(value: float | None, style: str = ".3f") -> str:
    return _MISSING if value is None else format(value, style)


def _interval(figures: Figures, name: str, style: str = ".3f") -> str:
    low, high = figures[f"{name}_low"], figures[f"{name}_high"]
    return _MISSING if low is None else f"{low:{style}} to {high:{style}}"


def _aligned(rows: list[list[str]]) -> str:
    """Return a table whose first column is aligned to the left, and the others to the right."""
    from rich.cells import cell_len

    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    lines = []
    for row in rows:
        gaps = [" " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True)]
        others = [gap + cell for gap, cell in zip(gaps[1:], row[1:], strict=True)]
        lines.append("  ".join([row[0] + gaps[0], *others]))
    return "\n".join(lines)
