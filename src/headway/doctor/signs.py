"""The lines that mean something in a training log. Stock text that merely lists possible causes is not among them."""

from __future__ import annotations

import re

from headway.doctor.case import Case, Collective, Process, Sign
from headway.stacks import read
from headway.stacks.normalized_log import NormalizedLog, pattern

_DEMAND = r"(?P<demand>(?:defaultdict\([^{]{0,40})?\[?\{[^}]{0,200}\})?"
# Each starts with plain text, by which a large log is sifted.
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
    case.frameworks |= {name for name, rule in _FRAMEWORKS.items() if re.search(rule, text)}


def scan(case: Case, text: str, file: str, first_line: int, file_rank: int | None) -> None:
    """Add the signs and stacks in this text to the case."""
    for passage in NormalizedLog.split(text, first_line):
        rank = file_rank if passage.rank is None else passage.rank
        case.ranks |= {rank} if rank is not None and passage.text else set()
        note_frameworks(case, passage.text)
        for kind, expression in _COMPILED:
            for match in expression.finditer(passage.text):
                if len(case.signs[kind]) >= _MOST_OF_A_KIND:
                    case.partial |= kind == "watchdog"
                    del case.signs[kind][_MOST_OF_A_KIND // 4 : _MOST_OF_A_KIND // 2]  # keep the first and the latest
                _note(case, kind, match, passage, file, file_rank)
        _note_stacks(case, passage, file, rank)


def _note(
    case: Case, kind: str, match: re.Match[str], passage: NormalizedLog, file: str, file_rank: int | None
) -> None:
    fields, start = {name: value for name, value in match.groupdict().items() if value}, match.start()
    before = passage.text[max(0, start - 160) : start]
    if match[0].startswith("Workers(") and re.search(
        r"(?<!\d)0$", passage.text[passage.line_around(max(0, start - 1))[0] : start][-9:]
    ):
        return
    if kind == "absent" and (late := re.search(r"Ranks?([\d,]{1,100})$", before)):
        fields["rank"], start = late[1], start - len(late[0])
    if kind == "watchdog" and (tag := _TAG.search(before[max(0, before.rfind("[")) :])):
        fields, start = fields | {"rank": tag["rank"], "group": tag["group"] or ""}, start - len(tag[0])
    own = passage.process if passage.has_prefix(start) else "" if file_rank is None else f"rank {file_rank}"
    quote = "" if kind == "progress" else passage.quote(start, match.end())
    sign = Sign(kind=kind, file=file, line=passage.line_number(start), quote=quote, who=own, fields=fields)
    case.signs[kind].append(sign)
    case.partial |= kind == "folded"
    if kind == "world":
        case.world = max(case.world, int(fields.get("size") or fields["world"]))
    elif kind == "watchdog" and "rank" in fields and len(case.collectives) < 20 * _MOST_OF_A_KIND:
        operation, size = fields["op"].upper(), int(fields.get("size", 0))
        if "ALLGATHER" in operation and size and fields["group"] in ("", "0"):
            case.world = max(case.world, min(int(fields["out"]) // size, 1 << 20))
        wait = Collective(
            rank=int(fields["rank"]),
            group=fields["group"] or "0",
            number=int(fields.get("number", -1)),
            operation=operation,
            size=fields.get("size", ""),
            stuck=True,
            proof=str(sign),
        )
        case.collectives.append(wait)


def _note_stacks(case: Case, passage: NormalizedLog, file: str, rank: int | None) -> None:
    """A second main thread starts another process; or, under the same pid, a later sample of that one."""
    current: Process | None = None
    last_pid = None
    for pid, thread in read.threads(passage):
        has_main = current and any(other.is_main for other in current.threads)
        ended = has_main and (
            thread.is_main or (thread.running is None and not thread.name)
        )  # faulthandler ends with it
        if current is None or pid != last_pid or ended:
            name = f"pid {pid}" if pid else passage.process or file
            name = name if rank is None or name == f"rank {rank}" else f"rank {rank} ({name})"
            known = next((p for p in case.processes if p.name == name and (pid or passage.process)), None)
            if known:
                case.processes.remove(known)
            elif len(case.processes) >= _MOST_OF_A_KIND:
                return
            case.processes.append(current := Process(name=name, rank=rank, earlier=known.threads if known else None))
        current.threads.append(thread)
        last_pid = pid
