"""Which step of a run "last", "best" or a number means."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from headway.errors import InputError
from headway.store import lock, metrics
from headway.store.checkpoints import Checkpoints
from headway.store.final import Final
from headway.store.journal import Journal


@dataclass(frozen=True, slots=True)
class Choice:
    step: int
    saved: bool  # whether it has a checkpoint; if not, the journal must be replayed to make one
    warnings: list[str]


def choose(run: Path, which: int | str) -> Choice:
    """Return the step that the user means. Raises InputError if its weights can be neither read nor rebuilt."""
    saved, lines, live = Checkpoints(run).steps(), list(metrics.read(run)), lock.is_held(run)
    last = max([*saved, *(line["step"] for line in lines)], default=0)
    reachable = set(saved) if live else _reachable(saved, set(Journal(run).steps()), last)
    if not reachable:
        raise InputError(f"{run} has no checkpoint{' yet' * (live or not last)}.{_other_way(run, saved)}")

    warnings: list[str] = []
    if which == "best":
        step, warnings = _best(run, lines, reachable)
    elif which == "last" and live:
        step = saved[-1]
        if step < last:
            warnings = [f"{run} is still training, and has done step {last}. Using its newest checkpoint, step {step}."]
    elif (number := str(last if which == "last" else which).removeprefix("step-")).isdecimal():
        step = int(number)
    else:
        raise InputError(f'{run} has no checkpoint "{which}". Choose "last", "best" or one of {saved}.')
    if step not in reachable:
        why = "the run is still training" if live else "the journal cannot rebuild it"
        why = why if 0 < step <= last else f"its steps are 1 to {last}"
        raise InputError(f'{run} has no checkpoint "{step}", and {why}.{_other_way(run, saved)}')
    return Choice(step, step in saved, warnings)


def _reachable(saved: list[int], journalled: set[int], last: int) -> set[int]:
    """Return the steps that have a checkpoint, or follow one (or the start) with no gap in the journal."""
    reachable = {0, *saved}
    for step in range(1, last + 1):
        if step - 1 in reachable and step in journalled:
            reachable.add(step)
    return reachable - {0}


def _best(run: Path, lines: list[dict[str, float]], reachable: set[int]) -> tuple[int, list[str]]:
    merits = {int(line["step"]): merit for line in lines if (merit := metrics.merit(line)) is not None}
    if not (scored := [(merit, step) for step, merit in merits.items() if step in reachable]):
        raise InputError(f'No checkpoint of {run} was evaluated, so none is the best. Use "last".')
    merit, step = max(scored)
    if merit >= merits.get(0, merit):
        return step, []
    return step, [f"The best checkpoint, step {step}, scored {merit:.4g}: below the untrained model's {merits[0]:.4g}."]


def _other_way(run: Path, saved: list[int]) -> str:
    final = Final(run)
    ways = [f" It has checkpoints of the steps {saved}."] if saved else []
    return "".join(ways + ([f" {final.path} holds the model of step {final.step()}."] if final.step() else []))
