"""The Python entrances. Each checks its settings here, then hands the work to a supervised tree of processes."""

from __future__ import annotations

import os
import pickle
import signal
import sys
from pathlib import Path
from typing import Any, Literal

from headway.core import settings as schema
from headway.core.config import Config
from headway.core.errors import GaveUpError, InputError, error_for, summarize
from headway.core.events import Job, Outcome
from headway.core.orders import Order
from headway.core.text import keep_secret, known_secrets, safe, scrub
from headway.report.display import Display
from headway.runtime import notify, tree
from headway.runtime.caller import Caller
from headway.store.checkpoints import Checkpoints
from headway.store.folder import RunFolder
from headway.store.run import Run
from headway.store.settings import secrets_in

PathLike = str | os.PathLike[str]


def train(file: PathLike | None = None, /, *, quiet: bool = False, **settings: Any) -> Run:
    """Train, or resume the run in `out`, and return it.

    Settings come from the TOML file, if one is given, and from the keywords, which win. A table is a dict or its
    config class. With `quiet`, only warnings are printed.

    Raises InputError for bad input, GaveUpError when recovery did not help, StoppedError on SIGTERM and
    KeyboardInterrupt on Ctrl-C. The same call resumes after any of them.
    """
    config = schema.load(file, settings, _script_name())
    _carry_out(Order(command="train", config=config, search_path=_search_path(file)), quiet=quiet)
    return Run(config.out)


def evaluate(
    target: PathLike, /, *, checkpoint: int | str = "last", quiet: bool = False, **settings: Any
) -> dict[str, Any]:
    """Score greedy replies from a run's checkpoint ("last", "best" or a step), or from a model or adapter.

    A run brings its own settings and held-out data; a model needs `data` and `rewards`. The result has `reward`,
    the other measures of a step's episodes, and `replies`.
    """
    is_run = (Path(target).expanduser() / "run.json").exists()
    earlier, weights, pinned = _from_run(target, checkpoint) if is_run else ({}, None, {})
    held_out = earlier.pop("eval", {})
    if is_run and not held_out and "data" not in settings:
        raise InputError(f"{target} has no held-out data. Name some with `data`.")
    held_out = {} if "data" in settings else held_out
    merged = schema.overlay(
        earlier | {key: held_out[key] for key in held_out.keys() & {"data"}},
        settings if is_run else {"model": target} | settings,
    )
    if "data" in merged:
        merged["eval"] = held_out | ({} if "share" in held_out else {"data": merged["data"]}) | merged.get("eval", {})
    order = Order(
        command="eval", config=schema.validate(merged), search_path=_search_path(), checkpoint=weights, pinned=pinned
    )
    return dict(_carry_out(order, quiet=quiet))


def export(
    run: PathLike,
    out: PathLike,
    *,
    merge: bool = False,
    checkpoint: int | str = "last",
    dtype: Literal["float32", "bfloat16", "float16"] = "float32",
    quiet: bool = False,
) -> Path:
    """Write a run's checkpoint as an adapter, or with `merge` as a whole model in `dtype`, and return the folder."""
    earlier, weights, pinned = _from_run(run, checkpoint)
    target = Path(out).expanduser().absolute()
    if dtype not in ("float32", "bfloat16", "float16"):
        raise InputError(f'dtype should be "float32", "bfloat16" or "float16", not {dtype!r}.')
    try:
        if target.exists() and any(target.iterdir()):
            raise InputError(f"{target} is not empty. Choose a new folder.")
        target.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"{target} cannot be made a folder: {error.strerror}.") from None
    whole = merge or not earlier["lora"]["rank"]  # then nothing may be rounded before the merge
    config = schema.validate(earlier | {"device": "cpu", "dtype": "float32" if whole else "bfloat16", "quantize": None})
    order = Order(
        command="export",
        config=config,
        search_path=[],
        checkpoint=weights,
        target=target,
        merge=merge,
        dtype=dtype,
        pinned=pinned,
    )
    _carry_out(order, quiet=quiet)
    return target


def check(file: PathLike | None, settings: dict[str, Any], card_gb: float | None) -> None:
    config = schema.load(file, settings)
    _carry_out(Order(command="check", config=config, search_path=_search_path(file), card_gb=card_gb), quiet=False)


def _carry_out(order: Order, *, quiet: bool) -> Any:
    config, training = order.config, order.command == "train"
    _refuse_wrong_launch()
    _refuse_missing_files(config if order.command != "export" and not order.card_gb else None)
    keep_secret(*_secrets_of(config))
    try:
        folder = config.out if training else None
        job = Job(order=pickle.dumps(order), folder=folder, patience=config.patience, secrets=known_secrets())
    except Exception as error:
        raise InputError(
            f"The settings hold something that cannot be sent to another process: {summarize(error)}"
        ) from None
    display = Display(sys.stderr if order.command == "eval" else sys.stdout, quiet=quiet)

    async def at_end(outcome: Outcome) -> None:
        if training and outcome.exit_code == GaveUpError.exit_code:
            text = safe(scrub(f"headway gave up on {config.out}. {outcome.message}"))
            news = {"text": text, "run": str(config.out), "exit_code": outcome.exit_code}
            await notify.tell(news, config.notify.webhook, config.notify.command, display.hear)

    last_words = ""
    try:
        outcome = Caller(job, display.hear, at_end).run()
        last_words = "" if outcome.exit_code else outcome.message
    finally:
        display.close(last_words)
    if not outcome.exit_code:
        return outcome.result
    message = safe(scrub(outcome.message)) + " The same command resumes." * (training and outcome.exit_code > 128)
    raise (
        KeyboardInterrupt(message)
        if outcome.exit_code == 128 + signal.SIGINT
        else error_for(outcome.exit_code, message)
    )


def _secrets_of(config: Config) -> set[str]:
    named = {os.environ.get(variable, "") for variable in config.secret_variables}
    return named | secrets_in(config.model_dump()) | secrets_in(config.notify.model_dump())


def _from_run(run: PathLike, checkpoint: int | str) -> tuple[dict[str, Any], Path, dict[str, str]]:
    folder = RunFolder.existing(os.fspath(run))
    return folder.settings(), Checkpoints(folder.path).choose(checkpoint), (folder.record() or {}).get("revisions", {})


def _refuse_wrong_launch() -> None:
    if "TORCHELASTIC_RUN_ID" in os.environ or "ACCELERATE_MIXED_PRECISION" in os.environ:
        raise InputError(
            "headway starts its own processes, and needs neither torchrun nor accelerate launch. Run it directly."
        )
    if tree.LINEAGE in os.environ:
        raise InputError(
            "headway was started from inside a run, probably because importing a reward's file starts training. "
            'Move the reward to a file of its own, or put that call under `if __name__ == "__main__":`.'
        )


def _refuse_missing_files(config: Config | None) -> None:
    for function in config.functions if config else ():
        if function.file and not function.file.is_file():
            raise InputError(f"There is no file {function.file}, in which to find {function.name}.")


def _search_path(file: PathLike | None = None) -> list[str]:
    near = [str(Path(file).expanduser().parent)] if file else []
    return list(dict.fromkeys(os.path.abspath(path) for path in (*near, *sys.path, "")))


def _script_name() -> str:
    return Path(getattr(sys.modules.get("__main__"), "__file__", "run")).stem.strip("<>_")
