"""The lines that mean something in a training log. Stock text that merely lists possible causes is not among them."""

from __future__ import annotations

import re

from headway.doctor.case import Case, Collective, Process, Sign
from headway.stacks import read
from headway.stacks.normalized_log import NormalizedLog, pattern
from headway.stacks.read import Thread

_DEMAND = r"(?P<demand>(?:defaultdict\([^{]{0,40})?\[?\{[^}]{0,200}\})?"
# Each is a kind, the plain text that the sign starts with, and a pattern for the rest.
# A large log is sifted by the plain text.
SIGNS: list[tuple[str, str, str]] = [
    (
        "watchdog",
        "Watchdog caught collective operation timeout",
        r": WorkNCCL\((?:SeqNum=(?P<number>\d{1,12}),)? OpType=(?P<op>\w{1,40}),"
        r"(?: NumelIn=(?P<size>\d{1,18}), NumelOut=(?P<out>\d{1,18}),)?",
    ),
    ("timeout", "failure detected by watchdog at work sequence id", r": \d{1,12}"),
    ("timeout", "Timed out waiting", r" \d{1,12}ms for (?:recv|send) operation to complete"),
    ("timeout", "watchdog got stuck for", r" \d{1,9} seconds"),
    ("timeout", "No available shared memory broadcast block found", r" in \d{1,9} second"),
    ("timeout", "RPC call to", r" (?P<method>\w{1,60}?) timed out"),
    (
        "mismatch",
        "Detected mismatch between collectives on ranks",
        r"\.(?: Rank (?P<a>\d{1,6}) is running collective: CollectiveFingerPrint\(.{0,400}?but Rank (?P<b>\d{1,6}))?",
    ),
    ("mismatch", "Cannot apply desired operation due to shape mismatches", ""),
    ("mismatch", "Culprit rank", r" (?P<a>\d{1,6}); Error type: \w{0,40}MISMATCH"),
    ("absent", "failed to pass monitoredBarrier", r" in \d{1,12} ms"),
    ("absent", "seconds waiting for clients", r"\. \d{1,6}/\d{1,6} clients joined"),
    ("absent", "Timed out initializing process group in store based barrier", ""),
    (
        "absent",
        "retrieving ncclUniqueId from",
        r" \[(?P<rank>\d{1,6})\].{0,300}?got error: (?:Socket Timeout|wait timeout)",
    ),
    ("rendezvous", "RendezvousTimeoutError", ""),
    ("rendezvous", "The client socket has timed out after", r" \d{1,12}m?s while trying to connect"),
    ("rendezvous", "wait timeout after", r" \d{1,12}ms, keys"),
    ("transport", "NET/IB : Got completion from peer", ""),
    ("transport", "socketStartConnect", r": Connect to [\w.:<>\[\]]{1,80} failed"),
    ("transport", "peer access is not supported", ""),
    ("echo", "Connection closed by peer", ""),
    ("echo", "Connection reset by peer", ""),
    ("echo", "EngineCore encountered a", r"(?:n issue|fatal error)"),
    ("echo", "Some NCCL operations have failed or timed out", ""),
    ("memory", "CUDA out of memory", r"(?:\. Tried to allocate [\d.]{1,12} \wiB)?"),
    ("memory", "CUDA Error: out of memory", ""),
    ("memory", "CUDA error: out of memory", ""),
    ("memory", "Task was killed due to the node running low on memory", ""),
    ("memory", "Workers (tasks / actors) killed due to memory pressure", ""),
    ("memory", "NODE_OUT_OF_MEMORY", ""),
    ("memory", "Out of memory: Killed process", r" (?P<pid>\d{1,9})"),
    ("memory", "oom-kill event", ""),
    ("memory", "oom_kill event", ""),
    ("memory", "DefaultCPUAllocator: can't allocate memory", ""),
    ("exit", "failed (exitcode:", r" (?P<code>-?\d{1,3})\) local_rank: (?P<local>\d{1,4}) \(pid: (?P<pid>\d{1,9})\)"),
    ("death", "The actor died unexpectedly before finishing this task", ""),
    ("death", "A worker died or was killed while executing a task", ""),
    ("death", "died unexpectedly, shutting down executor", ""),
    ("death", "Fatal Python error:", r" (?:Segmentation fault|Bus error|Illegal instruction)"),
    (
        "producer",
        "DataLoader worker (pid",
        r"(?:\(s\))? (?P<pid>\d{1,9})\) (?:exited unexpectedly|is killed by signal)",
    ),
    ("thread-died", "Exception in thread", ""),
    ("thread-died", "Task exception was never retrieved", ""),
    ("infeasible", "No available node types can fulfill resource request", rf"s? {_DEMAND}"),
    ("infeasible", "infeasible resource requests", ""),
    ("pending", "The following resource request cannot be scheduled right now", rf": {_DEMAND}"),
    ("pending", "Waiting for creating a placement group of specs for", r" \d{1,9} seconds"),
    ("pending", "+ pending placement groups", ""),
    ("refill", "Keep generating", ""),
    ("remote", "APITimeoutError", ""),
    ("remote", "ReadTimeout", ""),
    ("remote", "RequestTimeoutError", ""),
    ("extension", "as PyTorch extensions root", ""),
    ("built", "Loading extension module", ""),
    ("finished", "'train_runtime'", ""),
    ("folded", "x across cluster]", ""),
]
# Too common to sift by, so in a large log they are seen only near other signs, and at its end.
_COMMON = [
    ("progress", pattern(r"'loss': '?-?\d|[Ss]tep[:=] ?\d|\d(?:it/s|s/it)")),
    (
        "world",
        pattern(r"NCCL INFO comm \w{1,20} rank \d{1,6} n[Rr]anks (?P<size>\d{1,6})|world_size=(?P<world>\d{1,6})[,)]"),
    ),
]
_COMPILED = [(kind, pattern(re.escape(start.replace(" ", "")) + rest)) for kind, start, rest in SIGNS] + _COMMON
_TAG = pattern(r"\[(?:PG (?:ID)? (?P<group>\d{1,6}).{0,120}?)?Rank (?P<rank>\d{1,6})\]$")
_FRAMEWORKS = {
    "TRL": r"trl/trainer|GRPOTrainer",
    "verl": r"verl/|WorkerDict",
    "ms-swift": r"swift/(?:cli|llm|trainers|rlhf)|INFO:swift",
    "OpenRLHF": r"openrlhf/",
    "ART": r"/art/|trajectoriesinto\d+sequences",
    "trlX": r"trlx/|\[rollout\d+/\d+\]",
}
_MOST_OF_A_KIND = 5000


def note_frameworks(case: Case, text: str) -> None:
    """Add the training frameworks that this text shows to the case."""
    case.frameworks |= {name for name, rule in _FRAMEWORKS.items() if re.search(rule, text)}


def scan(case: Case, text: str, file: str, first_line: int, file_rank: int | None) -> None:
    """Add the signs and stacks in this text to the case."""
    for log in NormalizedLog.split(text, first_line):
        rank = file_rank if log.rank is None else log.rank
        if rank is not None and log.text:
            case.ranks.add(rank)
        note_frameworks(case, log.text)
        for kind, expression in _COMPILED:
            for match in expression.finditer(log.text):
                _make_room(case, kind)
                if sign := _sign(kind, match, log, file, file_rank):
                    _add_sign(case, sign)
        _note_stacks(case, log, file, rank)


def _make_room(case: Case, kind: str) -> None:
    """If there are too many signs of this kind, drop some from the middle, and keep the first and the latest."""
    if len(case.signs[kind]) >= _MOST_OF_A_KIND:
        del case.signs[kind][_MOST_OF_A_KIND // 4 : _MOST_OF_A_KIND // 2]
        if kind == "watchdog":
            case.partial = True


def _sign(kind: str, match: re.Match[str], log: NormalizedLog, file: str, file_rank: int | None) -> Sign | None:
    """Return the sign for a match, with any ranks that are named just before it, or None for a false alarm."""
    start = match.start()
    if match[0].startswith("Workers(") and _follows_a_zero(log, start):  # "0 Workers (tasks / actors) killed"
        return None

    fields = {name: value for name, value in match.groupdict().items() if value}
    before = log.text[max(0, start - 160) : start]
    if kind == "absent":
        if late_ranks := re.search(r"Ranks?([\d,]{1,100})$", before):
            fields["rank"] = late_ranks[1]
            start -= len(late_ranks[0])
    elif kind == "watchdog":
        last_bracket = max(0, before.rfind("["))
        if tag := _TAG.search(before[last_bracket:]):
            fields["rank"] = tag["rank"]
            fields["group"] = tag["group"] or ""
            start -= len(tag[0])

    if log.has_prefix(start):
        who = log.process
    elif file_rank is not None:
        who = f"rank {file_rank}"
    else:
        who = ""
    quote = "" if kind == "progress" else log.quote(start, match.end())
    return Sign(kind=kind, file=file, line=log.line_number(start), quote=quote, who=who, fields=fields)


def _follows_a_zero(log: NormalizedLog, at: int) -> bool:
    line_start, _ = log.line_around(max(0, at - 1))
    before = log.text[line_start:at]
    return bool(re.search(r"(?<!\d)0$", before[-9:]))


def _add_sign(case: Case, sign: Sign) -> None:
    case.signs[sign.kind].append(sign)
    if sign.kind == "folded":
        case.partial = True
    elif sign.kind == "world":
        case.world = max(case.world, int(sign.fields.get("size") or sign.fields["world"]))
    elif sign.kind == "watchdog" and "rank" in sign.fields and len(case.collectives) < 20 * _MOST_OF_A_KIND:
        _add_timed_out_collective(case, sign)


def _add_timed_out_collective(case: Case, sign: Sign) -> None:
    fields = sign.fields
    operation = fields["op"].upper()
    group = fields["group"] or "0"
    size = int(fields.get("size", 0))
    if "ALLGATHER" in operation and size and group == "0":
        world_size = int(fields["out"]) // size  # its output holds one input from each rank
        case.world = max(case.world, min(world_size, 1 << 20))
    collective = Collective(
        rank=int(fields["rank"]),
        group=group,
        number=int(fields.get("number", -1)),
        operation=operation,
        size=fields.get("size", ""),
        stuck=True,
        proof=str(sign),
    )
    case.collectives.append(collective)


def _note_stacks(case: Case, log: NormalizedLog, file: str, rank: int | None) -> None:
    """Add the log's stack dumps to the case as processes. A second dump of one process is a later sample of it."""
    current: Process | None = None
    last_pid = None
    for pid, thread in read.threads(log):
        if current is None or pid != last_pid or _starts_another_dump(current, thread):
            name = f"pid {pid}" if pid else log.process or file
            if rank is not None and name != f"rank {rank}":
                name = f"rank {rank} ({name})"
            known = None
            if pid or log.process:  # a file's name alone does not identify a process
                known = next((process for process in case.processes if process.name == name), None)
            if known:
                case.processes.remove(known)
            elif len(case.processes) >= _MOST_OF_A_KIND:
                return
            current = Process(name=name, rank=rank, earlier=known.threads if known else None)
            case.processes.append(current)
        current.threads.append(thread)
        last_pid = pid


def _starts_another_dump(current: Process, thread: Thread) -> bool:
    """Return whether the thread is past the current dump, which has one main thread: faulthandler's last."""
    has_main = any(other.is_main for other in current.threads)
    from_faulthandler = thread.running is None and not thread.name
    return has_main and (thread.is_main or from_faulthandler)
