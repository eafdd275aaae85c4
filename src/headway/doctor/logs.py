"""Read a log of any size and encoding in bounded memory: a small one whole, and of a large one only what may matter."""

from __future__ import annotations

import codecs
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import IO

from headway.doctor import signs
from headway.doctor.case import Case
from headway.utils.encoding import detect

_CHUNK, _BLOCK, _OVERLAP = 4 << 20, 32 << 10, 512
_BUDGET = 48  # blocks read for one keyword, after which it is looked for only at the log's end
_TAIL = 32  # blocks
_KEYWORDS = [start for _, start, _ in signs.SIGNS] + ["most recent call first", "(idle)", "(active"]


def read(case: Case, stream: IO[bytes], name: str, rank: int | None) -> None:
    chunks = _as_utf8(stream)
    first = list(itertools.islice(chunks, 2))
    for line, data in _sift(case, itertools.chain(first, chunks)) if len(first) > 1 else [(1, b"".join(first))]:
        signs.scan(case, data.decode(errors="replace"), name, line, rank)


def _as_utf8(stream: IO[bytes]) -> Iterator[bytes]:
    data = stream.read(_CHUNK)
    encoding = detect(data[:_BLOCK])
    # What is looked for is ASCII, which only UTF-16 writes otherwise.
    decoder = codecs.getincrementaldecoder(encoding)("replace") if encoding.startswith("utf-16") else None
    while data:
        yield decoder.decode(data).encode() if decoder else data
        data = stream.read(_CHUNK)


def _sift(case: Case, chunks: Iterable[bytes]) -> Iterator[tuple[int, bytes]]:
    """Yield the runs of blocks that hold a keyword, with their neighbours, each with its first line's number."""
    run: list[bytes] = []
    recent: list[tuple[int, bytes]] = []  # passed over, in case they turn out to be the end
    line = start = 1
    after = 0
    for block, hot in _blocks(case, chunks):
        if hot and not run:
            start, run = (recent[-1][0], [recent[-1][1]]) if recent else (line, [])
            recent = []
        after = 2 if hot else after - 1
        if after > 0:
            run.append(block)
        else:
            recent = [*recent[1 - _TAIL :], (line, block)]
        line += block.count(b"\n")
        if run and (after <= 0 or len(run) * _BLOCK > _CHUNK):
            yield start, b"".join(run)
            start, run = line, []
    if run or recent:
        yield (start, b"".join(run)) if run else (recent[0][0], b"".join(block for _, block in recent))


def _blocks(case: Case, chunks: Iterable[bytes]) -> Iterator[tuple[bytes, bool]]:
    """Arrow's regular expressions run at the speed of the disk, which Python's do not."""
    import pyarrow as pa
    import pyarrow.compute as pc

    def holding(words: list[str], blocks: list[bytes]) -> list[bool]:
        wrapped = (r"\s*".join(map(re.escape, word.replace(" ", "")[:20])) for word in words)
        return list(pc.match_substring_regex(pa.array(blocks, pa.binary()), "|".join(wrapped)).to_pylist())

    wanted, spent, before = list(_KEYWORDS), Counter[str](), b""
    for chunk in chunks:
        blocks = [chunk[at : at + _BLOCK] for at in range(0, len(chunk), _BLOCK)]
        padded = [earlier[-_OVERLAP:] + block for earlier, block in zip([before, *blocks], blocks, strict=False)]
        hot = [number for number, found in enumerate(holding(wanted, padded)) if found] if wanted and blocks else []
        chosen: set[int] = set()
        for word in list(wanted) if hot else ():
            own = list(itertools.compress(hot, holding([word], [padded[number] for number in hot])))
            chosen.update(own[: _BUDGET - spent[word]])
            spent[word] += len(own)
            if spent[word] >= _BUDGET:
                wanted.remove(word)
                case.partial = True
                case.notes.append(f'"{word}" occurs too often for every line with it to have been read.')
        yield from ((block, number in chosen) for number, block in enumerate(blocks))
        before = chunk
