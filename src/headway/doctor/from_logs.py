"""What a job's log lines and recorded collectives show. Each rule returns a finding, or None."""

from __future__ import annotations

import signal
from collections import defaultdict

from headway.doctor.case import Case, Collective, Finding, Sign, outliers, ranks_named

_RECOVERED_AFTER = 10  # lines of progress after a sign, by which the job evidently got over it
_ENDLESS_REFILLS = 10  # refills with no step between them
_CRASH_HINTS: dict[int, str] = {
    signal.SIGKILL: " Lack of memory is likely, not proven.",
    signal.SIGBUS: " Shared memory is often too small.",
    signal.SIGSEGV: "",
    signal.SIGILL: "",
}


def unresolved(case: Case, kind: str) -> list[Sign]:
    """Return the signs of this kind that the job did not get over, earliest first."""
    progress_lines = defaultdict[str, set[int]](set)
    for sign in case.signs["progress"]:
        progress_lines[sign.file].add(sign.line)
    # In each file, the job got over whatever comes before this line.
    cutoffs = {
        file: sorted(lines)[-_RECOVERED_AFTER]
        for file, lines in progress_lines.items()
        if len(lines) >= _RECOVERED_AFTER
    }
    cutoffs |= {sign.file: max(sign.line, cutoffs.get(sign.file, 0)) for sign in case.signs["finished"]}
    signs = [sign for sign in case.signs[kind] if sign.line >= cutoffs.get(sign.file, 0)]
    return sorted(signs, key=lambda sign: sign.line)


def _before_timeouts(case: Case, kind: str) -> list[Sign]:
    """Return the unresolved signs, except those after a time-out in the same file, which may be only its aftermath."""
    timeouts = unresolved(case, "watchdog")[:1] + unresolved(case, "mismatch")[:1]

    def follows_a_timeout(sign: Sign) -> bool:
        return any(timeout.file == sign.file and timeout.line < sign.line for timeout in timeouts)

    return [sign for sign in unresolved(case, kind) if not follows_a_timeout(sign)]


def _suspects(signs: list[Sign]) -> list[str]:
    named = (f"pid {sign.fields['pid']}" if "pid" in sign.fields else sign.who for sign in signs)
    return list(dict.fromkeys(filter(None, named)))


def _evidence(signs: list[Sign]) -> list[str]:
    """Quote a few of the signs. Of those that a process repeats, only the first is quoted."""
    distinct = {(sign.quote, sign.who): str(sign) for sign in reversed(signs[:50])}
    return list(reversed(distinct.values()))[:6]


def out_of_memory(case: Case) -> Finding | None:
    if signs := _before_timeouts(case, "memory"):
        return Finding("out-of-memory", "high", "A process ran out of memory.", _suspects(signs[:1]), _evidence(signs))
    return None


def dead_process(case: Case) -> Finding | None:
    """Find a data loader's worker, a rank or another worker that has died."""
    if signs := _before_timeouts(case, "producer"):
        return Finding("lost-producer", "high", "A data loader's worker died.", _suspects(signs), _evidence(signs))
    for sign in _before_timeouts(case, "exit"):
        code = int(sign.fields["code"])
        signal_number = -code if code < 0 else code - 128
        if signal_number in _CRASH_HINTS:
            summary = f"A rank was killed by {signal.Signals(signal_number).name}.{_CRASH_HINTS[signal_number]}"
            suspect = f"local rank {sign.fields['local']} (pid {sign.fields['pid']})"
            return Finding("dead-process", "high", summary, [suspect], [str(sign)])
    if signs := _before_timeouts(case, "death"):
        summary = "A worker died. These lines do not say why."
        return Finding("dead-process", "medium", summary, _suspects(signs), _evidence(signs))
    return None


def transport(case: Case) -> Finding | None:
    """Find a failure of the network, or of the links between GPUs."""
    if signs := _before_timeouts(case, "transport"):
        summary = "NCCL could not move data between ranks."
        return Finding("transport", "medium", summary, _suspects(signs), _evidence(signs))
    return None


def unplaceable(case: Case) -> Finding | None:
    """Find a request for resources that Ray cannot meet, or keeps waiting."""
    if infeasible := unresolved(case, "infeasible"):
        summary = "No node of the Ray cluster can hold what was asked."
        demand = infeasible[0].fields.get("demand", "the request")
        return Finding("unplaceable", "high", summary, [demand], _evidence(infeasible))
    pending = unresolved(case, "pending")
    if len(pending) > 1:
        summary = "A request to Ray has kept waiting. It might fit, but other things hold the resources."
        demand = pending[0].fields.get("demand", "the request")
        return Finding("unplaceable", "medium", summary, [demand], _evidence(pending))
    return None


def reported_by_torch(case: Case) -> Finding | None:
    """Find mismatched collectives or absent ranks that torch has itself detected."""
    if signs := unresolved(case, "mismatch"):
        summary = "The ranks entered different collectives."
        ranks = [f"rank {signs[0].fields[key]}" for key in ("a", "b") if key in signs[0].fields]
        return Finding("diverged-collectives", "high", summary, ranks, _evidence(signs))
    if signs := unresolved(case, "absent"):
        summary = "Not every rank came to a point at which all must meet."
        ranks = [f"rank {rank}" for rank in signs[0].fields.get("rank", "").split(",") if rank]
        return Finding("missing-rank", "high", summary, ranks, _evidence(signs))
    return None


def collectives(case: Case) -> Finding | None:
    """Compare the ranks' collectives, to find a rank that entered a different one or none.

    The ranks that report a time-out are those that waited. Sequence numbers are compared only within one group.
    """
    groups = defaultdict[str, list[Collective]](list)
    for collective in case.collectives:
        groups[collective.group].append(collective)
    results = [_within_group(case, calls) for calls in groups.values()]
    findings = [finding for finding in results if finding]
    priority = ["diverged-collectives", "missing-rank", "inconclusive"]
    return min(findings, key=lambda finding: priority.index(finding.verdict), default=None)


def _within_group(case: Case, calls: list[Collective]) -> Finding | None:
    by_number = defaultdict[int, dict[int, Collective]](dict)  # and then by rank
    for call in calls:
        by_number[call.number].setdefault(call.rank, call)
    latest_first = sorted(calls, key=lambda call: call.number)[::-1]
    stuck = {call.rank: call for call in latest_first if call.stuck}  # each rank's earliest unfinished call

    heard = {call.rank for call in calls}
    silent: list[int] = []
    if calls[0].group == "0":  # other groups number their ranks apart
        world_size = max(case.world, max(heard) + 1)
        silent = sorted(set(range(world_size)) - heard)

    places = defaultdict[tuple[int, str], list[int]](list)  # the ranks that are stuck at each number and operation
    for call in stuck.values():
        places[call.number, call.operation].append(call.rank)
    first_places = sorted(places.items())[:8]
    seen = _describe_places(first_places, silent)
    proofs = [stuck[ranks[0]].proof for _, ranks in first_places]

    for number, by_rank in sorted(by_number.items()):
        variants = _variants(list(by_rank.values()))
        if len(variants) > 1 and number >= 0:
            summary = f"{ranks_named(list(by_rank)).capitalize()} entered different collectives at number {number}."
            if stuck:
                summary += f" {seen}"
            odd_ranks = sorted(call.rank for call in outliers(variants))
            evidence = list(dict.fromkeys([variant[0].proof for variant in variants] + proofs))
            return Finding("diverged-collectives", "high", summary, [f"rank {rank}" for rank in odd_ranks], evidence)
    if not stuck:
        return None

    earliest = min(call.number for call in stuck.values())
    if behind := sorted(heard - stuck.keys() - by_number[earliest].keys()):
        summary = f"{ranks_named(behind).capitalize()} never entered collective {earliest}. {seen}"
        return Finding("missing-rank", "high", summary, [f"rank {rank}" for rank in behind], proofs)
    most_wait_together = len(stuck) >= max(2, len(silent)) and len(places) == 1
    if silent and most_wait_together and not case.partial:
        summary = f"{seen} The silent rank is the likely culprit, unless its lines were only cut off."
        return Finding("missing-rank", "medium", summary, [f"rank {rank}" for rank in silent], proofs)
    summary = f"A collective timed out, which shows who waited and not why. {seen}"
    return Finding("inconclusive", "low", summary, [], proofs)


def _describe_places(places: list[tuple[tuple[int, str], list[int]]], silent: list[int]) -> str:
    parts = []
    for (number, operation), ranks in places:
        at = f" at {number}" if number >= 0 else ""
        parts.append(f"{ranks_named(ranks)} in {operation}{at}")
    if silent:
        parts.append(f"nothing from {ranks_named(silent)}")
    return f"Seen: {'; '.join(parts)}."


def _variants(calls: list[Collective]) -> list[list[Collective]]:
    """Group the calls of one sequence number by operation and size. If the ranks agree, there is one group."""
    variants = defaultdict[tuple[str, str], list[Collective]](list)
    for call in calls:
        if call.operation in ("SEND", "RECV"):
            continue
        sizes_may_differ = "ALLTOALL" in call.operation or call.operation in ("GATHER", "SCATTER", "COALESCED")
        size = "" if sizes_may_differ else call.size
        variants[call.operation, size].append(call)
    return list(variants.values())


def livelock(case: Case) -> Finding | None:
    """Find dynamic sampling that keeps refilling a batch and never takes a step."""
    last_progress = max((sign.line for sign in case.signs["progress"]), default=0)
    refills = [sign for sign in case.signs["refill"] if sign.line > last_progress]
    if len(refills) >= _ENDLESS_REFILLS:
        summary = f"Dynamic sampling has refilled {len(refills)} times with no step."
        return Finding("livelock", "medium", summary, ["the filter on groups"], [str(refills[0]), str(refills[-1])])
    return None


def hints(case: Case) -> Finding | None:
    """Report what is too thin for a verdict but worth following up, or else that training has finished."""
    last_progress = max((sign.line for sign in case.signs["progress"] + case.signs["built"]), default=0)
    if builds := [sign for sign in case.signs["extension"] if sign.line > last_progress]:
        summary = (
            "The log ends as an extension starts to build. A stale lock looks like this, and so does a live build."
        )
        return Finding("inconclusive", "low", summary, [], _evidence(builds))
    kinds = ("watchdog", "timeout", "rendezvous", "pending", "remote", "thread-died", "exit", "memory", "death", "echo")
    if failures := [sign for kind in kinds for sign in unresolved(case, kind)[:2]]:
        summary = "Something failed, but these lines do not show its cause."
        return Finding("inconclusive", "low", summary, [], _evidence(failures))
    endings = [sign for sign in case.signs["finished"] if last_progress <= sign.line + 3]
    if endings and not case.live:
        return Finding("healthy", "medium", "The log ends with training finished.", [], _evidence(endings))
    return None
