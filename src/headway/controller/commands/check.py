"""`headway check`: try everything that a run needs, once, and write nothing."""

from __future__ import annotations

import itertools
import os
import shutil
import time
from collections.abc import Callable
from dataclasses import replace

from headway import protocol
from headway.config.config import Config
from headway.config.streams import Stream
from headway.controller import forking, identity, inputs
from headway.controller.commands.context import Context
from headway.controller.commands.train import warn_of_unused_settings
from headway.controller.rollouts.collector import PromptToSample, RolloutCollector
from headway.controller.samplers.builtin import BuiltinSampler
from headway.controller.teachers import teacher as teachers
from headway.errors import InputError
from headway.events import Incident, Outcome
from headway.learner.client.limits import SMALLER
from headway.model_ref import ModelRef
from headway.runtime.waiting import offload
from headway.trackers import following
from headway.types import DataCursor, Group, Task
from headway.utils.text import duration, gigabytes, scrub, shorten

_SAMPLE_TOKENS = 64
_USUAL_PROMPT = 512


async def check(context: Context) -> Outcome:
    """Check the inputs, the memory and the disk, and then sample and score one group. Raises InputError."""
    config = context.command.config
    following.require_clients(config)
    if context.command.card_gb:
        return await _check_memory_only(context)

    context.user_code.outages.patient = False
    parent = None
    if config.fork:
        parent = await offload(lambda: forking.Parent.of(config), what="the parent run", seconds=config.deadlines.stall)
    given = await (parent.gather(context) if parent else inputs.gather(context, {}))
    if parent:
        record = identity.record_of(given, context.user_code.code.fingerprint)
        parent.require_same_models(given, record)
        context.reporter.notice(f"fork      of {parent.describe(context, record)}")
    warn_of_unused_settings(context, given)
    drawn, _ = given.loader.draw(DataCursor(), 1)
    _, task = drawn[0]
    _describe_inputs(context, given, task)
    if config.sampler.name == "vllm":
        from headway.controller.samplers import vllm

        vllm.check_support(given, context.reporter)
    plan = await _plan_memory(context, given.load)
    disk = await offload(lambda: _check_disk(config, plan), what="its free space", seconds=config.deadlines.stall)
    context.reporter.notice(disk)
    await _try_one_group(context, given, task)
    return Outcome(0, "Ready to train.")


async def _check_memory_only(context: Context) -> Outcome:
    """Plan memory for GPUs of the size that the user gave. No data or weights are read."""
    config = context.command.config
    sources = await inputs.find_sources(config, {}, with_teacher=True)
    reward_models: dict[str, ModelRef] = {}
    try:
        reward_models = await inputs.find_reward_models(config, {})
    except InputError as error:
        context.reporter.notice(f"The plan leaves out the reward models. {error}")
    load = inputs.load_for(context.command, sources, reward_models, config.max_prompt_tokens or _USUAL_PROMPT)
    plan = await _plan_memory(context, load)
    return Outcome(0, "It should fit.", {"peak_bytes": [sum(device.parts.values()) for device in plan.devices]})


def _describe_inputs(context: Context, given: inputs.Inputs, task: Task) -> None:
    say = context.reporter.notice
    rows = given.loader.rows
    size = "a stream of" if isinstance(given.config.data, Stream) else len(rows)
    say(f"data      {size} rows with columns {', '.join(rows.columns)}; {given.held_out.describe()}")
    say(f"length    {given.steps} steps")
    _describe_schedule(given.config, say)
    say(f"prompts   up to {given.prompt_tokens} tokens in a sample, limit {given.renderer.limit}")
    ids = task.prompt_ids.tolist()
    if processor := given.renderer.processor:
        ids = processor.collapsed(ids, task.pictures)
    if given.picture_tokens:
        least, most = min(given.picture_tokens), max(given.picture_tokens)
        each = f"{least} to {most}" if least < most else str(most)
        say(f"pictures  {each} tokens each in a sample; images.processor can change that")
    say(f"template  {shorten(given.renderer.decode(ids), 600)!r}")
    if completion := task.demonstration:
        runs = itertools.groupby(zip(completion.ids.tolist(), completion.sampled, strict=True), lambda pair: pair[1])
        trained = [given.renderer.decode([token for token, _ in run]) for is_trained, run in runs if is_trained]
        say(f"trained   {shorten(' … '.join(trained), 600)!r}")
    if given.chat:
        say(f"calls     in {'a prompted' if given.chat.prompted else 'the template’s own'} format")


def _describe_schedule(config: Config, say: Callable[[str], None]) -> None:
    if config.max_lag:
        groups = (config.max_lag + 1) * config.prompts_per_step
        say(f"lag       up to {groups} groups under way, from weights up to {config.max_lag} steps old")
    if config.curriculum.adaptive:
        screen = config.screening_replies
        how = (
            f"doubtful ones are screened with {screen} of {config.group_size} replies" if screen else "none is screened"
        )
        say(f"order     adaptive: prompts that keep tying are mostly skipped; {how}")


async def _try_one_group(context: Context, given: inputs.Inputs, task: Task) -> None:
    """Load the model, sample and score two short completions, and report. Raises InputError if an episode fails."""
    config = context.command.config
    say = context.reporter.notice
    max_new_tokens = min(config.sampling.max_new_tokens, _SAMPLE_TOKENS)
    sampling = config.sampling.model_copy(update={"max_new_tokens": max_new_tokens})
    brief_config = config.model_copy(update={"sampling": sampling})
    brief = replace(given, command=replace(context.command, config=brief_config))
    collector = RolloutCollector(brief, BuiltinSampler(context.learner, brief), context.user_code)
    began = time.monotonic()

    async def one_group() -> list[Group]:
        rollouts = await collector.sample([PromptToSample(task, seeds=[0, 1])], what="the replies of step 1")
        groups, _ = await collector.score(rollouts, steps_done=0)
        async with teachers.opened(given, context.job, context.reporter) as teacher:
            return await teacher.grade(groups, {}, step=1) if teacher else groups

    fits_alone = True
    if context.shards != 1:
        unsharded = await context.learner.run_with_restarts(None, lambda: context.learner.plan(given.load, 1))
        fits_alone = unsharded.fits
    load = replace(given.load, purpose="check" if fits_alone else "eval-model")
    (group,) = await context.learner.run_with_restarts(load, one_group)
    took = duration(time.monotonic() - began)
    for verdict in context.learner.verdicts:
        say(f"{'on ' if verdict.on else 'off'}       {verdict.feature}: {verdict.why}")
    if not fits_alone:
        say("          Gradients do not fit on one device, so they are checked once training has sharded the model.")
    say(f"sample    {shorten(group.texts[0], 300)!r} (loaded, sampled and scored in {took})")
    if failure := context.reporter.last_failure:
        raise InputError(f"{failure.summary} {failure.advice}{_stack_of(failure)}")
    for name, score in group.scores[0].parts.items():
        say(f"reward    {name} = {score}")
    completion = group.completions[0]
    if completion.teacher_logprobs is not None:
        gap = (completion.logprobs - completion.teacher_logprobs)[completion.sampled].mean()
        say(f"teacher   teacher_kl = {gap:.3f} on that reply")


def _stack_of(failure: Incident) -> str:
    """Return the stack as part of the message, since `check` writes no incident to point to."""
    stack = failure.evidence.get("Stack") or failure.evidence.get("Last output") or ""
    stack = stack.replace("Traceback (most recent call last):", "Its stack, most recent call last:")
    return f"\n\n{shorten(scrub(stack), 6000)}".rstrip()


async def _plan_memory(context: Context, load: protocol.Load) -> protocol.MemoryPlan:
    """Report the memory plan, and return it. Raises InputError if the run does not fit."""
    gpu_bytes = int(context.command.card_gb * 2**30) if context.command.card_gb else None
    plan = await context.learner.run_with_restarts(None, lambda: context.learner.plan(load, context.shards, gpu_bytes))
    for device in plan.devices:
        parts = ", ".join(f"{name} {gigabytes(size)}" for name, size in device.parts.items())
        total = f"{gigabytes(sum(device.parts.values()))} of {gigabytes(device.capacity)} usable"
        context.reporter.notice(f"memory    {device.device}: about {total} ({parts})")
    limits = plan.limits
    context.reporter.notice(
        f"batches   {limits.micro_batch_tokens} tokens to learn, up to {limits.sampling_rows} rows to sample, "
        f"from a cache of {max(limits.cache_tokens, load.prompt_tokens + load.config.reply_tokens)} tokens; "
        f"activation checkpointing {'on' if limits.activation_checkpointing else 'off'}, "
        f"merged copy {'on' if limits.merge else 'off'}"
    )
    if not plan.fits:
        raise InputError(f"By this estimate the run does not fit in memory. {SMALLER.partition(';')[0]}.")
    return plan


def _check_disk(config: Config, plan: protocol.MemoryPlan) -> str:
    """Return a line on the space for checkpoints. Raises InputError if there is too little, or `out` is unwritable."""
    existing = next(path for path in (config.out, *config.out.parents) if path.exists())
    if not (existing.is_dir() and os.access(existing, os.W_OK)):
        raise InputError(f"{existing} cannot be written to. Choose another `out`.")
    free = shutil.disk_usage(existing).free
    # Those kept, the best, the one being written, and the final weights, which are a third of a checkpoint.
    needed = plan.checkpoint_bytes * (config.checkpoint.keep + 2 + 1 / 3)
    if free < needed:
        raise InputError(
            f"Checkpoints need {gigabytes(needed)}, and {existing} has {gigabytes(free)} free. "
            "Make room, lower checkpoint.keep, or choose another `out`."
        )
    return f"disk      {gigabytes(needed)} for checkpoints, {gigabytes(free)} free"
