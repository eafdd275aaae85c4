"""What a job's stacks show. Each rule returns a finding, or None. One dump shows a place; two show whether it moves."""

from __future__ import annotations

from collections import defaultdict

from headway.doctor.case import Case, Confidence, Finding, Process, Verdict
from headway.doctor.from_logs import standing
from headway.stacks.meaning import Doing

_BUSY = 0.2  # of a core
_WORK = (Doing.MODEL, Doing.BACKWARD, Doing.ENGINE, Doing.PYTHON, Doing.COLLECTIVE)
_MEETING = (Doing.COLLECTIVE, Doing.RENDEZVOUS)


def _doing(case: Case, *kinds: Doing) -> list[Process]:
    """Return the processes that do this, in both samples if there are two."""
    return [
        p
        for p in case.processes
        if p.reading and p.reading.doing in kinds and (not p.before or p.before.doing is p.reading.doing)
    ]


def _named(processes: list[Process]) -> list[str]:
    return [f"{p.name}, in {p.reading.caller}" if p.reading and p.reading.caller else p.name for p in processes]


def _found(processes: list[Process]) -> list[str]:
    return [str(process) for process in processes[:8]]


def _sure(processes: list[Process]) -> Confidence:
    return "high" if all(process.unmoved for process in processes) else "medium"


def moving(case: Case) -> list[Process]:
    """Return the processes that are computing and getting somewhere."""
    return [
        process
        for process in case.processes
        if process.cpu > _BUSY
        and process.reading
        and process.before
        and (not process.unmoved or (process.allocating and process.reading.doing in (Doing.MODEL, Doing.BACKWARD)))
        and any(
            r.doing in _WORK and not (r.scoring and r.doing is Doing.PYTHON) for r in (process.reading, process.before)
        )
    ]


def halted(case: Case) -> Finding | None:
    if not (stopped := [process for process in case.processes if process.state in ("stopped", "tracing-stop")]):
        return None
    names, evidence = [p.name for p in stopped], [f"{p.name}: {p.state}" for p in stopped]
    if len(stopped) == len(case.processes):
        return Finding("inconclusive", "low", "The whole job is suspended: `kill -CONT` continues it.", [], evidence)
    verdict: Verdict = "dead-process" if stopped[0].rank is None else "missing-rank"
    return Finding(verdict, "high", "A signal or a debugger has stopped a process.", names, evidence)


def busy_user_code(case: Case) -> Finding | None:
    parsing = _doing(case, Doing.REGEX, Doing.SYMBOLIC)
    if case.live:
        parsing = [process for process in parsing if process.before and process.cpu > _BUSY]
        looping = [p for p in _doing(case, Doing.PYTHON) if p.before and p.cpu > _BUSY and p.before.scoring]
    else:  # one dump must catch it running
        parsing = [p for p in parsing if p.reading and (p.unmoved or p.reading.thread.running is not False)]
        looping = [process for process in _doing(case, Doing.PYTHON) if process.unmoved]
    # torch's compiler uses sympy too, so but for a stack that stands still this must be inside scoring.
    busy = [p for p in parsing + looping if p.reading and (p.reading.scoring or (p.unmoved and p in parsing))]
    if not busy:
        return None
    return Finding(
        "user-code-busy",
        _sure(busy),
        "Code that reads the model's output is not returning.",
        _named(busy),
        _found(busy),
    )


def working(case: Case) -> Finding | None:
    if not (active := moving(case)):
        return None
    evidence = [
        f"{p.name} used {p.cpu:.1f} cores, and went from {p.before.frame} to {p.reading.frame}"
        for p in active[:8]
        if p.before and p.reading
    ]
    if case.repeating:
        return Finding(
            "livelock", "medium", "It keeps computing, and its output only repeats.", _named(active), evidence
        )
    in_a_model = any(p.reading and p.reading.doing is not Doing.PYTHON for p in active)
    return Finding("healthy", "high" if in_a_model else "medium", "It is computing, and getting on.", [], evidence)


def stale_lock(case: Case) -> Finding | None:
    waiting = [p for p in case.processes if p.lock_holder] or _doing(case, Doing.FILE_LOCK)
    if not waiting:
        return None
    holders = [process.lock_holder for process in waiting if process.lock_holder]
    if case.building or any("(running)" in holder for holder in holders) or not (case.live or waiting[0].unmoved):
        summary = "It waits for a file lock, which a live build or download may rightly hold."
        return Finding("inconclusive", "low", summary, holders, _found(waiting))
    summary = (
        "It waits for a lock whose holder is not working."
        if holders
        else "It waits for a lock file, and no build is running here."
    )
    return Finding("stale-lock", "medium", summary, holders or _named(waiting), _found(waiting))


def unplaced(case: Case) -> Finding | None:
    if waiting := [process for process in _doing(case, Doing.PLACEMENT) if process.unmoved]:
        return Finding(
            "unplaceable", "medium", "It waits for Ray to place a request.", _named(waiting), _found(waiting)
        )
    return None


def weight_sync(case: Case) -> Finding | None:
    waits = _doing(case, *_MEETING, Doing.SOCKET, Doing.THREAD, Doing.RAY)
    syncing = [p for p in waits if p.reading and p.reading.syncing_weights]
    timed_out = standing(case, "timeout") or standing(case, "watchdog") or standing(case, "rendezvous")
    if syncing and (timed_out or any(process.unmoved for process in syncing)):
        summary = "The trainer and the inference engine are waiting for each other in a weight update."
        return Finding("weight-sync", "medium", summary, _named(syncing), _found(syncing))
    return None


def silent_remote(case: Case) -> Finding | None:
    waiting = [p for p in _doing(case, Doing.SOCKET) if p.unmoved or (_doing(case, Doing.COLLECTIVE) and not case.live)]
    waiting += [
        p
        for p in _doing(case, Doing.EVENT_LOOP)
        if p.unmoved and p.connections and not p.cpu and p.reading and p.reading.scoring
    ]
    if not waiting:
        return None
    servers = list(dict.fromkeys(link for process in waiting for link in process.connections))
    evidence = _found(waiting) + [
        f"{p.name} is connected to {', '.join(p.connections[:8])}" for p in waiting if p.connections
    ]
    summary = "It is waiting for a server's answer. A server that is only slow looks the same for a while."
    return Finding("remote-silent", "medium", summary, servers[:8] + _named(waiting), evidence)


def ranks(case: Case) -> Finding | None:
    if not (waiting := _doing(case, *_MEETING)) or (case.live and not all(p.unmoved for p in waiting)):
        return None
    numbered = any(process.rank is not None for process in case.processes)
    peers = [
        p
        for p in case.processes
        if p not in waiting and (p.rank is not None if numbered else p.reading and not case.live)
    ]
    gone = sorted(set(range(case.world)) - case.ranks) if case.live else []
    if gone:
        return Finding(
            "dead-process",
            "high",
            "Ranks wait for one that no longer exists.",
            [f"rank {n}" for n in gone],
            _found(waiting),
        )
    if peers:
        idle = all(
            p.reading and (p.unmoved or p.reading.doing in (Doing.SLEEP, Doing.QUEUE, Doing.THREAD, Doing.CHILD))
            for p in peers
        )
        if not idle and not (standing(case, "watchdog") or standing(case, "timeout")):
            summary = "Some ranks wait for others, which may only be slower."
            return Finding("inconclusive", "low", summary, _named(peers), _found(peers + waiting))
        certain = all(p.unmoved and p.cpu < _BUSY for p in peers) and case.live
        summary = "Some ranks wait in a collective for one that is elsewhere."
        return Finding("missing-rank", "high" if certain else "medium", summary, _named(peers), _found(peers + waiting))
    places = defaultdict[object, list[Process]](list)
    for process in waiting:
        assert process.reading
        if "send" not in process.reading.frame.function and "recv" not in process.reading.frame.function:
            places[process.reading.frame.function].append(process)
    if len(places) > 1:
        most = sorted(map(len, places.values()))
        odd = [p for group in places.values() if len(group) < most[-1] or most[-2] == most[-1] for p in group]
        return Finding(
            "diverged-collectives",
            _sure(waiting),
            "The ranks are in different collectives.",
            _named(odd),
            _found(odd + [p for p in waiting if p not in odd]),
        )
    summary = (
        "Every rank seen is in the same kind of collective: one that is not seen may be absent, or the network broken."
    )
    return Finding("inconclusive", "low", summary, [], _found(waiting))


def lost_producer(case: Case) -> Finding | None:
    if not (waiting := _doing(case, Doing.QUEUE)):
        return None
    dead = [p.name for p in case.processes if p.state == "zombie"] + [
        str(sign) for sign in standing(case, "thread-died")[:2]
    ]
    alone = case.live and len(case.processes) == 1 and len(waiting[0].threads) == 1 and waiting[0].unmoved
    if alone or (dead and (waiting[0].unmoved or not case.live)):
        summary = "It waits on a queue, and " + (
            "nothing is left that could fill it." if alone else "a producer has died."
        )
        return Finding("lost-producer", "high" if alone else "medium", summary, _named(waiting), _found(waiting) + dead)
    return None


def places(case: Case) -> Finding | None:
    if not (seen := [process for process in case.processes if process.reading]):
        return None
    if any(process.state == "disk-sleep" for process in case.processes):
        return Finding(
            "inconclusive",
            "low",
            "A process is in uninterruptible sleep: suspect a disk or a network mount.",
            [],
            _found(seen),
        )
    summary = "The stacks show where it is, but not that it is stuck there, or why."
    if len(seen) == 1 and not case.live and (reading := seen[0].reading):
        summary = f"One dump shows only where it was: {reading.doing.value}. The other ranks' stacks are needed."
    return Finding("inconclusive", "low", summary, [], _found(seen))
