"""Read whatever the user has (logs, dumps, folders of them) into a case."""

from __future__ import annotations

import contextlib
import gzip
import io
import itertools
import json
import pickle
import re
import sys
import zlib
from pathlib import Path
from typing import Any

from headway.doctor import logs, signs
from headway.doctor.case import Case, Collective, Process
from headway.errors import InputError
from headway.stacks import read
from headway.utils.text import summarize

_LARGEST_DUMP = 32 << 20
_MOST_FILES = 5000
_PICKLE_MAGIC = b"\x80"
_GZIP_MAGIC = b"\x1f\x8b"
_NOT_LOGS = (
    ".safetensors",
    ".bin",
    ".pt",
    ".pth",
    ".ckpt",
    ".gguf",
    ".parquet",
    ".arrow",
    ".npy",
    ".py",
    ".pyc",
    ".so",
    ".md",
)
_RANK = re.compile(r"(?:rank|trace|worker)[-_.=]?(\d{1,6})(?!\d)|attempt_\d+/(\d{1,6})/", re.I)


def add(case: Case, name: str) -> None:
    """Read a file, a folder, or with `-` standard input. Raises InputError."""
    path = Path(name).expanduser()
    if name == "-":
        logs.read(case, sys.stdin.buffer, "stdin", None)
    elif path.is_dir():
        found = (inner for inner in path.rglob("*") if inner.suffix not in _NOT_LOGS and inner.is_file())
        files = sorted(itertools.islice(found, _MOST_FILES + 1))
        if len(files) > _MOST_FILES:
            raise InputError(f"{name} holds over {_MOST_FILES} files. Name the folder that has the logs.")
        for file in files:
            add_file(case, file, str(file.relative_to(path)))
    elif path.is_file():
        add_file(case, path, name)
    elif path.exists():
        raise InputError(f"{name} is not a file. Pipe it to `headway doctor -`.")
    else:
        raise InputError(f"{name} does not exist.")


def add_file(case: Case, path: Path, name: str, last_bytes: int | None = None) -> None:
    """Read a dump or a log, of which `last_bytes` takes only the end. If reading fails, note that in the case."""
    rank = _rank_in(name)
    try:
        with path.open("rb") as file:
            head = file.read(2)
            size = file.seek(0, io.SEEK_END)
            file.seek(0)
            may_be_a_dump = size < _LARGEST_DUMP and head[:1] in (b"{", b"[", _PICKLE_MAGIC)
            if may_be_a_dump and _add_dump(case, file.read(), name, rank):
                return
            file.seek(max(0, size - last_bytes) if last_bytes else 0)
            stream = gzip.GzipFile(fileobj=file) if head == _GZIP_MAGIC else file
            logs.read(case, stream, name, rank)  # type: ignore[arg-type]
    except (OSError, EOFError, zlib.error) as error:
        case.notes.append(f"{name} could not be read to its end ({summarize(error)}).")


def _rank_in(name: str) -> int | None:
    """Return the rank that a file's name, or that of the two folders above it, gives."""
    match = _RANK.search("/".join(Path(name).parts[-3:]))
    return int(match[1] or match[2]) if match else None


class _PlainData(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        raise pickle.UnpicklingError("a dump is only data, and may run no code")


def _add_dump(case: Case, data: bytes, name: str, rank: int | None) -> bool:
    """Add a flight recorder's dump or py-spy's JSON to the case, and return whether the data was either."""
    with contextlib.suppress(Exception):  # then it is read as a log
        dump = _PlainData(io.BytesIO(data)).load() if data[:1] == _PICKLE_MAGIC else json.loads(data)
        if isinstance(dump, list):
            process_name = name if rank is None else f"rank {rank}"
            case.processes.append(Process(name=process_name, rank=rank, threads=read.from_json(dump)))
            signs.note_frameworks(case, str(dump))
            return True
        if rank is None:
            rank = int(re.findall(r"\d{1,6}", name)[-1])
        case.collectives += [_collective(entry, name, rank) for entry in dump["entries"] if not entry.get("is_p2p")]
        case.ranks.add(rank)
        return True
    return False


def _collective(entry: dict[str, Any], name: str, rank: int) -> Collective:
    number = int(entry["collective_seq_id"])
    operation = str(entry["profiling_name"]).rpartition(":")[2][:40]
    stuck = not entry.get("retired") and entry.get("state") != "completed"
    sizes_may_differ = re.search("all_?to_?all|^scatter|^gather", operation)
    size = "" if sizes_may_differ else f"{entry.get('input_sizes')} {entry.get('input_dtypes')}"[:200]
    proof = f"{name}: collective {number}, {operation} of {size}, {'not finished' if stuck else 'finished'}"
    group = str(entry.get("process_group", "0")[0])
    return Collective(rank=rank, group=group, number=number, operation=operation, size=size, stuck=stuck, proof=proof)
