"""What the controller does for `train`, `eval` and `export`."""

from __future__ import annotations

import contextlib
import functools
import shutil
from dataclasses import dataclass, replace
from pathlib import Path

from headway.core import protocol
from headway.core.errors import InputError
from headway.core.events import Metrics, Outcome
from headway.core.orders import Order
from headway.core.types import Group
from headway.loop import inputs, resuming, tracking
from headway.loop.collecting import Collector
from headway.loop.controller import Controller
from headway.loop.keeping import Books
from headway.loop.link import LearnerLink
from headway.loop.sampling import BuiltinSampler, Source
from headway.rollout.scoring import Scorer
from headway.runtime.reporter import Reporter
from headway.runtime.waiting import offload
from headway.store import checkpoints, files
from headway.store.journal import Journal


@dataclass(frozen=True, slots=True)
class Crew:
    order: Order
    learner: LearnerLink
    scorer: Scorer
    reporter: Reporter
    restarted: bool
    shards: int  # that training would use, for `check`


async def train(crew: Crew) -> Outcome:
    config, scorer, reporter = crew.order.config, crew.scorer, crew.reporter
    tracking.require_clients(config)
    books = Books(config, crew.learner, reporter)
    folder, settings = books.folder, resuming.settings_of(config)
    earlier = await books.on_disk(folder.record, "run.json") if await books.open() else None
    changed: list[str] = []
    if earlier:
        changed, refused = resuming.changes(await books.on_disk(folder.settings, "config.toml"), settings)
        if refused:
            raise resuming.refusal(folder.path, refused)

    await crew.learner.placed()
    given = await inputs.gather(crew.order, scorer, earlier["revisions"] if earlier else {})
    record, done = resuming.record_of(given, scorer.code), max(books.log.last, 0)
    books.before_writing = functools.partial(folder.describe, settings, record)
    trackers = tracking.following(config, reporter, lambda: books.log.last)
    if not earlier:
        await books.on_disk(lambda: books.log.rewind(-1), "metrics.jsonl")  # a step 0 from other settings
    elif clashes := resuming.clashes(earlier, record):
        raise resuming.refusal(folder.path, clashes)
    elif given.steps < done:
        raise InputError(
            f"steps is {given.steps}, but {folder.path} has done {done}. Raise it, or choose another `out`."
        )
    elif given.steps == done == await books.on_disk(folder.final_step, str(folder.final)):
        async with trackers:
            return Outcome(
                0, f"Already finished at step {done}; a larger `steps` extends it. The result is in {folder.final}"
            )
    else:
        reporter.notice(f"Resuming after step {done}. {'; '.join(changed)}{'.' * bool(changed)}".strip())
        if earlier["code"] != scorer.code:
            reporter.warn_once("code", "The reward code has changed. The scores that the run already has are kept.")
        for runner in scorer.runners:
            runner.proven = earlier["code"] == scorer.code

    async with trackers, contextlib.AsyncExitStack() as stack:
        source: Source = BuiltinSampler(crew.learner, given)
        if config.sampler.name == "vllm":
            from headway.loop.vllm import VllmSampler

            source = await stack.enter_async_context(
                VllmSampler(crew.learner, given, reporter, restarted=crew.restarted)
            )
        await crew.learner.persist(given.load, Controller(given, books, crew.learner, source, scorer, reporter).train)
    return Outcome(0, f"Finished {given.steps} steps. The result is in {folder.final}")


async def evaluate(crew: Crew) -> Outcome:
    order = crew.order
    given = await inputs.gather(order, crew.scorer, order.pinned)
    await _verify(order)
    baseline: list[Group] = []
    if order.config.judge:
        if order.checkpoint:
            read = Journal(order.checkpoint.parents[1]).first_evaluation
            baseline = await offload(read, what="the first evaluation", seconds=order.config.deadlines.stall)
        if not baseline:
            raise InputError("A judge's scores are relative, so it can evaluate only a run that has held-out data.")

    async def work() -> Metrics:
        await _restore(crew)
        groups, measured = await Collector(
            given, BuiltinSampler(crew.learner, given), crew.scorer, crew.reporter
        ).held_out(0, baseline)
        if all(group.failed for group in groups):
            raise await crew.scorer.give_up("every episode failed")
        replies = [{"prompt": g.task.prompt, "reply": g.texts[0], "reward": g.scores[0].total} for g in groups]
        return measured | {"replies": replies}

    load = replace(given.load, purpose="eval-checkpoint" if order.checkpoint else "eval-model")
    return Outcome(0, result=await crew.learner.persist(load, work))


async def export(crew: Crew) -> Outcome:
    order, target = crew.order, crew.order.target
    assert target and order.checkpoint
    sources = await inputs.find_sources(order.config, order.pinned)
    await _verify(order)

    async def work() -> None:
        await _restore(crew)
        scratch = files.scratch_name(target)
        try:
            await crew.learner.ask(lambda: protocol.Export(scratch, order.merge, order.dtype), "the exported model")
            await offload(lambda: _commit(scratch, target), what=str(target), seconds=order.config.deadlines.stall)
        finally:
            shutil.rmtree(scratch, ignore_errors=True)

    load = protocol.Load(config=order.config, sources=sources, prompt_tokens=1, search_path=[], purpose="export")
    await crew.learner.persist(load, work)
    return Outcome(0, f"Exported {order.checkpoint.name} to {target}")


def _commit(scratch: Path, target: Path) -> None:
    scratch.rename(target)  # refuses a folder that has been filled meanwhile
    files.sync(target.parent)


async def _verify(order: Order) -> None:
    if path := order.checkpoint:
        check = functools.partial(checkpoints.damage, path)
        if problem := await offload(check, what=f"the check of {path}", seconds=order.config.deadlines.stall):
            raise InputError(f"{path} is damaged: {problem}. Choose another with --checkpoint.")


async def _restore(crew: Crew) -> None:
    if path := crew.order.checkpoint:
        await crew.learner.ask(lambda: protocol.Restore(path), str(path))
