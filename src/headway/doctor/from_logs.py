"""What a job's log lines and recorded collectives show. Each rule returns a finding, or None."""

from __future__ import annotations

import signal
from collections import defaultdict

from headway.doctor.case import Case, Collective, Finding, Sign, ranks_named

_SURVIVED = 10  # lines of progress after a sign, by which the job evidently got over it
_ENDLESS = 10  # refills with no step between them


def standing(case: Case, kind: str) -> list[Sign]:
    """Return the signs of this kind that the job did not get over, the first first."""
    lines = defaultdict[str, set[int]](set)
    for sign in case.signs["progress"]:
        lines[sign.file].add(sign.line)
    limits = {file: sorted(numbers)[-_SURVIVED] for file, numbers in lines.items() if len(numbers) >= _SURVIVED}
    limits |= {sign.file: max(sign.line, limits.get(sign.file, 0)) for sign in case.signs["finished"]}
    return sorted((sign for sign in case.signs[kind] if sign.line >= limits.get(sign.file, 0)), key=lambda s: s.line)


def _first_cause(case: Case, kind: str) -> list[Sign]:
    """A sign that follows a time-out in the same file may be only its aftermath."""
    timeouts = [sign for other in ("watchdog", "mismatch") for sign in standing(case, other)[:1]]
    return [s for s in standing(case, kind) if not any(t.file == s.file and t.line < s.line for t in timeouts)]


def _suspects(signs: list[Sign]) -> list[str]:
    named = (f"pid {sign.fields['pid']}" if "pid" in sign.fields else sign.who for sign in signs)
    return list(dict.fromkeys(filter(None, named)))


def _shown(signs: list[Sign]) -> list[str]:
    return list({(sign.quote, sign.who): str(sign) for sign in reversed(signs[:50])}.values())[::-1][:6]


def out_of_memory(case: Case) -> Finding | None:
    if signs := _first_cause(case, "memory"):
        return Finding("out-of-memory", "high", "A process ran out of memory.", _suspects(signs[:1]), _shown(signs))
    return None


def dead_process(case: Case) -> Finding | None:
    if signs := _first_cause(case, "producer"):
        return Finding("lost-producer", "high", "A data loader's worker died.", _suspects(signs), _shown(signs))
    for sign in _first_cause(case, "exit"):
        number = -code if (code := int(sign.fields["code"])) < 0 else code - 128
        if number in (signal.SIGKILL, signal.SIGSEGV, signal.SIGBUS, signal.SIGILL):
            hint = {9: " Lack of memory is likely, not proven.", 7: " Shared memory is often too small."}.get(
                number, ""
            )
            suspect = f"local rank {sign.fields['local']} (pid {sign.fields['pid']})"
            return Finding(
                "dead-process",
                "high",
                f"A rank was killed by {signal.Signals(number).name}.{hint}",
                [suspect],
                [str(sign)],
            )
    if signs := _first_cause(case, "death"):
        return Finding(
            "dead-process", "medium", "A worker died. These lines do not say why.", _suspects(signs), _shown(signs)
        )
    return None


def transport(case: Case) -> Finding | None:
    if signs := _first_cause(case, "transport"):
        return Finding(
            "transport", "medium", "NCCL could not move data between ranks.", _suspects(signs), _shown(signs)
        )
    return None


def unplaceable(case: Case) -> Finding | None:
    if signs := standing(case, "infeasible"):
        demand = signs[0].fields.get("demand", "the request")
        return Finding(
            "unplaceable", "high", "No node of the Ray cluster can hold what was asked.", [demand], _shown(signs)
        )
    if len(signs := standing(case, "pending")) > 1:
        summary = "A request to Ray has kept waiting. It might fit, but other things hold the resources."
        return Finding("unplaceable", "medium", summary, [signs[0].fields.get("demand", "the request")], _shown(signs))
    return None


def reported_by_torch(case: Case) -> Finding | None:
    if signs := standing(case, "mismatch"):
        ranks = [f"rank {signs[0].fields[key]}" for key in ("a", "b") if key in signs[0].fields]
        return Finding("diverged-collectives", "high", "The ranks entered different collectives.", ranks, _shown(signs))
    if signs := standing(case, "absent"):
        ranks = [f"rank {rank}" for rank in signs[0].fields.get("rank", "").split(",") if rank]
        return Finding(
            "missing-rank", "high", "Not every rank came to a point at which all must meet.", ranks, _shown(signs)
        )
    return None


def collectives(case: Case) -> Finding | None:
    """Ranks that report a time-out are the waiters. Numbers are compared only within one group."""
    groups = defaultdict[str, list[Collective]](list)
    for collective in case.collectives:
        groups[collective.group].append(collective)
    findings = [found for members in groups.values() if (found := _within_group(case, members))]
    order = ["diverged-collectives", "missing-rank", "inconclusive"]
    return min(findings, key=lambda finding: order.index(finding.verdict), default=None)


def _within_group(case: Case, members: list[Collective]) -> Finding | None:
    by_number = defaultdict[int, dict[int, Collective]](dict)
    for collective in members:
        by_number[collective.number].setdefault(collective.rank, collective)
    stuck = {one.rank: one for one in sorted(members, key=lambda one: one.number)[::-1] if one.stuck}
    heard, whole = {one.rank for one in members}, members[0].group == "0"  # other groups number their ranks apart
    unheard = sorted(set(range(max(case.world * whole, max(heard) + 1))) - heard) if whole else []
    places = defaultdict[tuple[int, str], list[int]](list)
    for one in stuck.values():
        places[one.number, one.operation].append(one.rank)
    where = [f"{ranks_named(ranks)} in {op}{f' at {n}' * (n >= 0)}" for (n, op), ranks in sorted(places.items())[:8]]
    where += [f"nothing from {ranks_named(unheard)}"] if unheard else []
    proofs = [stuck[ranks[0]].proof for _, ranks in sorted(places.items())[:8]]

    for number, ranks in sorted(by_number.items()):
        kinds = defaultdict[tuple[str, str], list[Collective]](list)
        for one in ranks.values():
            uneven = "ALLTOALL" in one.operation or one.operation in ("GATHER", "SCATTER", "COALESCED")
            if one.operation not in ("SEND", "RECV"):
                kinds[one.operation, "" if uneven else one.size].append(one)
        if len(kinds) > 1 and number >= 0:
            most = sorted(map(len, kinds.values()))
            odd = [one.rank for ones in kinds.values() if len(ones) < most[-1] or most[-2] == most[-1] for one in ones]
            summary = f"{ranks_named(list(ranks)).capitalize()} entered different collectives at number {number}."
            evidence = list(dict.fromkeys([*(ones[0].proof for ones in kinds.values()), *proofs]))
            summary += f" Seen: {'; '.join(where)}." * bool(stuck)
            return Finding("diverged-collectives", "high", summary, [f"rank {rank}" for rank in sorted(odd)], evidence)
    if not stuck:
        return None
    summary, earliest = f"Seen: {'; '.join(where)}.", min(one.number for one in stuck.values())
    if behind := sorted(heard - stuck.keys() - by_number[earliest].keys()):
        summary = f"{ranks_named(behind).capitalize()} never entered collective {earliest}. {summary}"
        return Finding("missing-rank", "high", summary, [f"rank {rank}" for rank in behind], proofs)
    if unheard and len(stuck) >= max(2, len(unheard)) and len(places) == 1 and not case.partial:
        summary += " The silent rank is the likely culprit, unless its lines were only cut off."
        return Finding("missing-rank", "medium", summary, [f"rank {rank}" for rank in unheard], proofs)
    summary = f"A collective timed out, which shows who waited and not why. {summary}"
    return Finding("inconclusive", "low", summary, [], proofs)


def livelock(case: Case) -> Finding | None:
    last = max((sign.line for sign in case.signs["progress"]), default=0)
    if len(signs := [sign for sign in case.signs["refill"] if sign.line > last]) >= _ENDLESS:
        summary = f"Dynamic sampling has refilled {len(signs)} times with no step."
        return Finding("livelock", "medium", summary, ["the filter on groups"], [str(signs[0]), str(signs[-1])])
    return None


def hints(case: Case) -> Finding | None:
    """What is too thin for a verdict, but worth following up."""
    last = max((sign.line for kind in ("progress", "built") for sign in case.signs[kind]), default=0)
    if signs := [sign for sign in case.signs["extension"] if sign.line > last]:
        summary = (
            "The log ends as an extension starts to build. A stale lock looks like this, and so does a live build."
        )
        return Finding("inconclusive", "low", summary, [], _shown(signs))
    kinds = ("watchdog", "timeout", "rendezvous", "pending", "remote", "thread-died", "exit", "memory", "death", "echo")
    if signs := [sign for kind in kinds for sign in standing(case, kind)[:2]]:
        return Finding(
            "inconclusive", "low", "Something failed, but these lines do not show its cause.", [], _shown(signs)
        )
    if signs := [sign for sign in case.signs["finished"] if not case.live and last <= sign.line + 3]:
        return Finding("healthy", "medium", "The log ends with training finished.", [], _shown(signs))
    return None
