"""Work out which step of a run "last", "best" or a number means."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from headway.errors import InputError
from headway.store import fork, lock, metrics
from headway.store.checkpoints import Checkpoints
from headway.store.final import Final
from headway.store.journal import Journal


@dataclass(frozen=True, slots=True)
class Choice:
    """The step to evaluate or export, with anything that the user should be told about it."""

    step: int
    saved: bool  # whether it has a checkpoint; if not, the journal must be replayed to make one
    warnings: list[str]


def choose(run: Path, which: int | str, *, elsewhere: bool = False) -> Choice:
    """Return the step that the user means. Raises InputError if its weights can be neither read nor rebuilt.

    A step that is rebuilt `elsewhere` needs no lock on the run, so that may still be training.
    """
    saved = Checkpoints(run).steps()
    lines = list(metrics.read(run))
    live = lock.is_held(run) and not elsewhere
    last = max([*saved, *(line["step"] for line in lines)], default=0)
    reachable = set(saved) if live else _reachable(saved, set(Journal(run).steps()), last)
    if not reachable:
        yet = " yet" if live or not last else ""
        raise InputError(f"{run} has no checkpoint{yet}.{_alternatives(run, saved)}")

    warnings: list[str] = []
    origin = fork.origin_of(run)
    first = max(1, origin.step) if origin else 1
    if which == "best":
        step, warnings = _best(run, lines, reachable)
        if origin and step == origin.step:
            warnings.append(f"The best is step {step}, at which {run} was forked. No later step scored as well.")
    elif which == "last" and live:
        step = saved[-1]
        if step < last:
            warnings = [f"{run} is still training, and has done step {last}. Using its newest checkpoint, step {step}."]
    else:
        number = str(last if which == "last" else which).removeprefix("step-")
        if not number.isdecimal():
            raise InputError(f'{run} has no checkpoint "{which}". Choose "last", "best" or one of {saved}.')
        step = int(number)

    if step not in reachable:
        if not first <= step <= last:
            why = f"its steps are {first} to {last}"
        elif live:
            why = "the run is still training"
        else:
            why = "the journal cannot rebuild it"
        raise InputError(f'{run} has no checkpoint "{step}", and {why}.{_alternatives(run, saved)}')
    return Choice(step, step in saved, warnings)


def rebuildable(run: Path) -> set[int]:
    """Return the trained steps that have a checkpoint, or that the journal can rebuild as far as its files show."""
    return _reachable(Checkpoints(run).steps(), set(Journal(run).steps()), metrics.last_step(run))


def _reachable(saved: list[int], journalled: set[int], last: int) -> set[int]:
    """Return the steps that have a checkpoint, or follow one (or the start) with no gap in the journal."""
    reachable = {0, *saved}
    for step in range(1, last + 1):
        if step - 1 in reachable and step in journalled:
            reachable.add(step)
    return reachable - {0}


def _best(run: Path, lines: list[dict[str, float]], reachable: set[int]) -> tuple[int, list[str]]:
    """Return the reachable step that evaluated best, with a warning if the starting model did better."""
    scores: dict[int, float] = {}
    for line in lines:
        score = metrics.merit(line)
        if score is not None:
            scores[int(line["step"])] = score
    candidates = [(score, step) for step, score in scores.items() if step in reachable]
    if not candidates:
        raise InputError(f'No checkpoint of {run} was evaluated, so none is the best. Use "last".')
    best, step = max(candidates)
    starting = scores.get(0, best)
    if best >= starting:
        return step, []
    return step, [f"The best checkpoint, step {step}, scored {best:.4g}: below the starting model's {starting:.4g}."]


def _alternatives(run: Path, saved: list[int]) -> str:
    """Return the sentences of an error message that say which weights the run does have."""
    text = ""
    if saved:
        text += f" It has checkpoints of the steps {saved}."
    final = Final(run)
    if final.step():
        text += f" {final.path} holds the model of step {final.step()}."
    return text
