"""From a case to one finding. Causes are tried before their echoes, and a wrong verdict is worse than none."""

from __future__ import annotations

import re
from dataclasses import replace
from pathlib import Path

from headway.doctor import from_logs, from_stacks, sources
from headway.doctor.advice import advice
from headway.doctor.case import Case, Finding, Verdict
from headway.store import status

_RULES = (
    from_stacks.halted,
    from_stacks.busy_user_code,
    from_stacks.working,
    from_logs.out_of_memory,
    from_logs.dead_process,
    from_logs.unplaceable,
    from_logs.transport,
    from_stacks.stale_lock,
    from_stacks.unplaced,
    from_stacks.weight_sync,
    from_stacks.silent_remote,
    from_logs.reported_by_torch,
    from_logs.collectives,
    from_stacks.ranks,
    from_stacks.lost_producer,
    from_logs.livelock,
    from_logs.hints,
    from_stacks.places,
)
_GAVE_UP: dict[str, Verdict] = {
    "memory": "out-of-memory",
    "outage": "remote-silent",
    "placement": "unplaceable",
    "tied": "livelock",
}


def diagnose(case: Case) -> Finding:
    findings = [found for rule in _RULES if (found := rule(case))]
    nothing = Finding("inconclusive", "low", "Nothing here shows a cause. A log that simply stops proves nothing.")
    finding = next(
        (found for found in findings if found.verdict != "inconclusive"), findings[0] if findings else nothing
    )
    evidence = finding.evidence
    if finding.verdict not in ("inconclusive", "healthy") and (echoes := from_logs.standing(case, "echo")):
        evidence = [*evidence, f"An echo, not a cause: {echoes[0]}"]
    return replace(finding, evidence=evidence, advice=[*case.notes, *advice(case, finding.verdict)])


def diagnose_run(case: Case, run: Path) -> Finding:
    """A headway run has diagnosed itself already."""
    now = status.read(run)
    seen = [f"{Path(incident['file']).name}, {incident['count']}×" for incident in now["incidents"]]
    where = f"The run is {now['state']} at step {now['step']}."
    if now["state"] == "interrupted":
        return Finding(
            "dead-process", "high", f"{where} It was killed from outside.", [], seen, ["The same command resumes it."]
        )
    if now["state"] != "failed":
        doing = [f"{p['role']} (pid {p['pid']}): {p['doing']}, for {p['seconds']} s" for p in now["processes"]]
        return Finding(
            "healthy", "high", f"{where} Every wait in it has a deadline." if doing else where, [], doing + seen
        )
    verdict: Verdict = "inconclusive"
    if named := re.search(r"gave-up-([\w-]+)\.md", now["message"]):
        sources.add_file(case, run / "incidents" / named[0], named[0])
        died = re.search("was killed|exited with code|was lost with", now["message"])
        verdict = _GAVE_UP.get(named[1]) or ("dead-process" if died else diagnose(case).verdict)
        verdict = "missing-rank" if verdict == "inconclusive" and "(rank " in now["message"] else verdict
    stacks = [str(process) for process in case.processes if process.reading]
    return Finding(
        verdict, "low" if verdict == "inconclusive" else "high", f"{where} {now['message']}", [], stacks + seen
    )
