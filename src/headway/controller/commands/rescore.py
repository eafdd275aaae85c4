"""What the controller does for `rescore`."""

from __future__ import annotations

from headway.controller import inputs
from headway.controller.commands.context import Context
from headway.controller.rescoring.rescorer import Rescorer, tokenizer_for_rewards
from headway.events import Outcome
from headway.runtime.waiting import now, offload

_NOTICE_SECONDS = 10.0  # between lines of progress


async def rescore(context: Context) -> Outcome:
    """Score the journal's episodes again, in the same workers and under the same deadlines as training does."""
    command, reporter, manager = context.command, context.reporter, context.user_code.rewards
    config = command.config
    seconds = config.deadlines.startup  # a step may be the first to need the data or the tokenizer
    tokenizer = await offload(
        lambda: tokenizer_for_rewards(command), what="the tokenizer", whom="the hub or the disk", seconds=seconds
    )
    reward_models = await inputs.find_reward_models(config, command.pinned)
    await context.user_code.start(command.search_path, reward_models, tokenizer)

    warnings: dict[str, None] = {}  # collected, since some come from other threads

    def show_warnings() -> None:
        for warning in warnings:
            reporter.warn_once(warning, warning)

    rescorer = Rescorer(command, [runner.requests for runner in manager.runners], warnings.setdefault)
    manager.runners = [runner for runner in manager.runners if runner.requests in rescorer.rewards]
    batches = rescorer.batches()
    broken_in_a_row = 0
    noticed_at = now()
    while batch := await offload(lambda: next(batches, None), what="the journal's next step", seconds=seconds):
        show_warnings()
        scores = rescorer.add(batch, await manager.run_all(batch.to_score, batch.state, batch.rivals))

        worked_before = any(not score.failure for group in batch.journalled for score in group.scores)
        if not all(score.failure for score in scores):
            broken_in_a_row = 0
        elif worked_before:
            broken_in_a_row += 1
        if broken_in_a_row >= config.recovery.patience:
            raise await manager.give_up("every episode failed, in as many steps as recovery.patience allows")
        if now() - noticed_at > _NOTICE_SECONDS:
            reporter.notice(f"Scored up to step {batch.step}.")
            noticed_at = now()
    try:
        result = rescorer.result()
    finally:
        show_warnings()
    if result["failed"] == result["episodes"] and reporter.last_failure:
        raise await manager.give_up("every episode failed")
    return Outcome(0, result=result)
