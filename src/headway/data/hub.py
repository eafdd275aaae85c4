"""Data sets that the `datasets` library opens: those on the hub, and folders written by save_to_disk."""

from __future__ import annotations

import contextlib
import importlib.util
import re
import sys
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

from headway.content import PICTURE_COLUMNS
from headway.errors import InputError
from headway.utils.text import summarize

_PICTURES_AT_ONCE = 16
_URL = re.compile(
    r"hf://datasets/(?P<name>[^/@]+/[^/@]+)(?:@(?P<revision>refs/(?:convert|pr)/[^/]+|[^/]+))?/?(?P<path>.*)"
)


def open_dataset(name: str) -> Any:
    """Return the Dataset named by `hf:owner/name[:config][@split]`, an `hf://` URL or a folder. Raises InputError."""
    if importlib.util.find_spec("datasets") is None:
        raise InputError(f"{name} needs the datasets library. Install it with `pip install datasets`.")
    import datasets

    if name.startswith("hf:"):
        arguments = _arguments(name)
        advice = "Check its name, config and split, and the network; a private data set needs HF_TOKEN."
        with _using_datasets(name, advice):
            return datasets.load_dataset(**arguments)
    with _using_datasets(name, f'Give a folder written by save_to_disk, or files, as in "{name}/*.jsonl".'):
        saved = datasets.load_from_disk(name)
    if isinstance(saved, datasets.DatasetDict):
        first = next(iter(saved), "train")
        raise InputError(f"{name} has the splits {', '.join(saved)}. Name one, as in {name}/{first}.")
    return saved


def rows_of(dataset: Any, name: str) -> Iterator[object]:
    """Yield a Dataset's rows. Raises InputError."""
    with _using_datasets(name, "Check that `datasets` itself can read every row."):
        columns = _picture_columns(dataset)
        if not columns:
            yield from dataset
            return
        # As Arrow, a picture is its file's bytes or its path. `datasets` would decode it, and download a URL.
        batches = dataset.select_columns(columns).with_format("arrow").iter(_PICTURES_AT_ONCE)
        pictures = (row for batch in batches for row in batch.to_pylist())
        others = dataset.remove_columns(columns) if len(columns) < len(dataset.column_names) else [{}] * len(dataset)
        for row, own in zip(others, pictures, strict=True):
            yield row | own


def _picture_columns(dataset: Any) -> list[str]:
    """Return the columns with Image features that the model may see. A transform of the user's gets them decoded."""
    if getattr(dataset, "format", {}).get("type") == "custom":
        return []
    features = {name: repr(feature) for name, feature in (getattr(dataset, "features", None) or {}).items()}
    return [
        name for name, text in features.items() if "Image(" in text and (name in PICTURE_COLUMNS or "'role'" in text)
    ]


def _arguments(name: str) -> dict[str, str | None]:
    """Return what to call load_dataset with."""
    if not name.startswith("hf://"):
        source, _, split = name.removeprefix("hf:").partition("@")
        path, _, config = source.partition(":")
        return {"path": path, "name": config or None, "split": split or "train"}
    url = _URL.fullmatch(name)
    if not url:
        raise InputError(f'{name} names no data set. Write "hf://datasets/owner/name/file", or "hf:owner/name".')
    revision = unquote(url["revision"]) if url["revision"] else None
    return {"path": url["name"], "revision": revision, "data_files": url["path"] or None, "split": "train"}


@contextlib.contextmanager
def _using_datasets(name: str, advice: str) -> Iterator[None]:
    """Explain the library's errors, and hide the controller's ban on torch from it.

    The ban is a None in sys.modules. `datasets` takes any entry there for a loaded torch, and imports from it.
    """
    banned = "torch" in sys.modules and sys.modules["torch"] is None
    if banned:
        del sys.modules["torch"]
    try:
        yield
    except Exception as error:
        cause = f" ({summarize(error.__cause__)})" if error.__cause__ else ""
        raise InputError(f"{name} cannot be loaded: {summarize(error).rstrip('.')}{cause}. {advice}") from None
    finally:
        if banned:
            sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
