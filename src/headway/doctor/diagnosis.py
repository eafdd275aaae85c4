"""Choose one finding for a case.

The rules for causes come before those for their after-effects ("echoes"). A wrong verdict is worse than none.
"""

from __future__ import annotations

import re
from dataclasses import replace
from pathlib import Path

from headway.doctor import from_logs, from_stacks, sources
from headway.doctor.advice import advice
from headway.doctor.case import Case, Confidence, Finding, Verdict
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
# By the cause in the name of a run's last incident, gave-up-CAUSE.md.
_GAVE_UP: dict[str, Verdict] = {
    "memory": "out-of-memory",
    "outage": "remote-silent",
    "placement": "unplaceable",
    "tied": "livelock",
}


def diagnose(case: Case) -> Finding:
    """Return the finding of the first rule that reaches a verdict, with advice."""
    finding = _first_conclusive(case)
    evidence = finding.evidence
    if finding.verdict not in ("inconclusive", "healthy") and (echoes := from_logs.unresolved(case, "echo")):
        evidence = [*evidence, f"An echo, not a cause: {echoes[0]}"]
    return replace(finding, evidence=evidence, advice=[*case.notes, *advice(case, finding.verdict)])


def _first_conclusive(case: Case) -> Finding:
    results = [rule(case) for rule in _RULES]
    findings = [finding for finding in results if finding]
    for finding in findings:
        if finding.verdict != "inconclusive":
            return finding
    if findings:
        return findings[0]
    return Finding("inconclusive", "low", "Nothing here shows a cause. A log that simply stops proves nothing.")


def diagnose_run(case: Case, run: Path) -> Finding:
    """Return the finding for a headway run, from its status and incidents: it has diagnosed itself already."""
    current = status.read(run)
    incidents = [f"{Path(incident['file']).name}, {incident['count']}×" for incident in current["incidents"]]
    where = f"The run is {current['state']} at step {current['step']}."
    if current["state"] == "interrupted":
        summary = f"{where} It was killed from outside."
        return Finding("dead-process", "high", summary, [], incidents, ["The same command resumes it."])
    if current["state"] != "failed":
        doing = [f"{p['role']} (pid {p['pid']}): {p['doing']}, for {p['seconds']} s" for p in current["processes"]]
        summary = f"{where} Every wait in it has a deadline." if doing else where
        return Finding("healthy", "high", summary, [], doing + incidents)

    verdict = _verdict_of_failed_run(case, run, current["message"])
    confidence: Confidence = "low" if verdict == "inconclusive" else "high"
    stacks = [str(process) for process in case.processes if process.reading]
    return Finding(verdict, confidence, f"{where} {current['message']}", [], stacks + incidents)


def _verdict_of_failed_run(case: Case, run: Path, message: str) -> Verdict:
    """Add the incident that the run's last message names to the case, and return the verdict on it."""
    incident = re.search(r"gave-up-([\w-]+)\.md", message)
    if not incident:
        return "inconclusive"
    file_name, cause = incident.group(0, 1)
    sources.add_file(case, run / "incidents" / file_name, file_name)
    if cause in _GAVE_UP:
        return _GAVE_UP[cause]
    if re.search("was killed|exited with code|was lost with", message):
        return "dead-process"
    verdict = diagnose(case).verdict
    if verdict == "inconclusive" and "(rank " in message:
        return "missing-rank"
    return verdict
