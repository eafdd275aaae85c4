"""What the controller does with a run's saved steps: `replay` up to one, `eval` it and `export` it."""

from __future__ import annotations

import functools
import shutil
from dataclasses import replace
from pathlib import Path

from headway import protocol
from headway.config.command import Order
from headway.controller import identity, inputs
from headway.controller.checkpoints import Books
from headway.controller.commands.train import Crew
from headway.controller.rollouts import Collector
from headway.controller.samplers.builtin import BuiltinSampler
from headway.controller.update import Teacher
from headway.errors import InputError
from headway.events import Metrics, Outcome
from headway.runtime.waiting import offload
from headway.store import checkpoints, files
from headway.store.journal import Journal
from headway.types import Group


async def replay(crew: Crew) -> Outcome:
    """Learn the journalled steps again, from the checkpoint before the order's step, and save that step."""
    order, config, reporter = crew.order, crew.order.config, crew.reporter
    books = Books(config, crew.learner, reporter)
    await books.open()
    sources = await inputs.find_sources(config, order.pinned)
    identity.require_same_model(order, sources, reporter)
    await crew.scorer.start(order.search_path, {}, sources.tokenizer)  # for an advantage of the user's own
    teacher = Teacher(config, crew.learner, crew.scorer.advantages)

    async def work() -> None:
        state = await books.restore(up_to=order.step)
        while state.step < order.step:
            reporter.notice(f"Replaying step {state.step + 1} of {order.step} from the journal.")
            state, learned = await teacher.teach(await books.journalled(state.step + 1), state)
            state = replace(state, line=books.compare(state.step, learned))
        await books.checkpoint(state, prune=False)

    tokens = order.record.get("prompt_tokens")  # the same plan for memory gives the same bits
    tokens = tokens or max(len(group.task.prompt_ids) for group in (await books.journalled(order.step)).groups)
    await crew.learner.placed()
    await crew.learner.persist(inputs.load_for(order, sources, {}, tokens), work)
    return Outcome(0)


async def evaluate(crew: Crew) -> Outcome:
    order = crew.order
    given = await inputs.gather(order, crew.scorer, order.pinned, crew.reporter, order.record)
    identity.require_same_model(order, given.sources, crew.reporter)
    _warn_of_changes(crew, given)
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
        collector = Collector(given, BuiltinSampler(crew.learner, given), crew.scorer, crew.reporter)
        groups, measured = await collector.held_out(order.step, baseline)
        if all(group.failed for group in groups):
            raise await crew.scorer.give_up("every episode failed")
        replies = [{"prompt": g.task.prompt, "reply": g.texts[0], "reward": g.scores[0].total} for g in groups]
        scored = {"checkpoint": str(order.checkpoint), "step": order.step} if order.checkpoint else {}
        return scored | measured | {"replies": replies}

    load = replace(given.load, purpose="eval-checkpoint" if order.checkpoint else "eval-model")
    return Outcome(0, result=await crew.learner.persist(load, work))


async def export(crew: Crew) -> Outcome:
    order, target = crew.order, crew.order.target
    assert target and order.checkpoint
    sources = await inputs.find_sources(order.config, order.pinned)
    identity.require_same_model(order, sources, crew.reporter)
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


def _warn_of_changes(crew: Crew, given: inputs.Inputs) -> None:
    """Warn if this score cannot be compared with the run's own, for a reason that the user has not chosen."""
    order, tables = crew.order, {name.partition(".")[0] for name in crew.order.given}
    if not order.record:
        return
    record = identity.record_of(given, crew.scorer.code)
    changed = []
    if not tables & {"rewards", "tools", "mcp", "agent", "environment", "environments"}:
        changed += identity.changed_rewards(order.record, record, crew.scorer)
    if not tables & {"data", "eval"} and record["identity"]["eval.data"] != order.record["identity"]["eval.data"]:
        changed.append("the held-out data has changed")
    if changed:
        text = f"Since the run was trained, {' and '.join(changed)}. This score may not compare with the run's own."
        crew.reporter.warn_once("changed", text)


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
