"""What `headway.start` returns."""

from __future__ import annotations

import atexit
import contextlib
import signal
from collections import deque
from typing import Any, Self

from headway.api.running import Execution
from headway.run import Run
from headway.store import metrics
from headway.store.settings import storable


class LiveRun(Run):
    """A `Run` that this process is training. Iterating over it gives each new step's metrics as the step ends.

    Training does not wait for the loop: steps that it has not yet taken are kept for it. Leaving the `with` block
    waits for the run to end. An exception or Ctrl-C in the block interrupts the run instead, and it can be resumed.
    """

    def __init__(self, execution: Execution) -> None:
        """Begin the run, and return once it is training or has ended. Raises whatever refuses it."""
        self._execution = execution
        self._caller = execution.caller
        self._cursor = metrics.Cursor()
        self._unread = deque[dict[str, Any]]()
        self._end_was_seen = False  # so that an error is not raised a second time by the block's end
        self._in_block = contextlib.ExitStack()
        self._caller.run(until=lambda: self._caller.first_step is not None)
        if self._caller.first_step is None or self._caller.signalled:
            execution.result()
        super().__init__(execution.command.config.out)
        self._last_step = self.step if self._caller.first_step is None else self._caller.first_step
        atexit.register(self._interrupt_at_exit)

    @property
    def config(self) -> dict[str, Any]:
        """As `Run.config`, even before the first step has written config.toml."""
        if (self.path / "config.toml").exists():
            return super().config
        return dict(storable(self._execution.command.config.model_dump()))

    def stop(self) -> None:
        """End the run after the step under way, with a checkpoint and `final`, and wait for that. Raises like `wait`.

        From a callback it returns at once, since the run is waiting for the callback.
        """
        self._caller.ask_to_finish()
        if not self._execution.callbacks.in_a_callback:
            self._await_end()

    def wait(self) -> None:
        """Return once the run has finished. Raises what `headway.train` would."""
        self._await_end()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> dict[str, Any]:
        """Return the next step's metrics. After the last, raise what ended the run if it did not finish."""
        if not self._has_unread_step():
            self._caller.run(until=self._has_unread_step)
        if self._caller.signalled or not self._has_unread_step():
            self._await_end()
        if not self._unread:
            raise StopIteration
        return self._unread.popleft()

    def __enter__(self) -> Self:
        self._in_block.enter_context(self._caller.suspending_too())
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        with self._in_block:
            if kind is None:
                if not self._end_was_seen:
                    self._await_end()
            elif issubclass(kind, KeyboardInterrupt):
                self._interrupt(signal.SIGINT)
            else:
                self._interrupt(signal.SIGTERM, f"Stopped by {kind.__name__} in the `with` block.")

    def _has_unread_step(self) -> bool:
        if self._unread:
            return True
        with contextlib.suppress(OSError):  # the controller reports a bad disk
            update = metrics.follow(self.path, self._cursor)
            self._cursor = update.cursor
            self._unread += [line for line in update.lines if line["step"] > self._last_step]
        if self._unread:
            self._last_step = self._unread[-1]["step"]
        return bool(self._unread)

    def _await_end(self) -> None:
        atexit.unregister(self._interrupt_at_exit)
        self._end_was_seen = True
        self._execution.result()

    def _interrupt(self, number: int, message: str = "") -> None:
        """Stop the run as this signal would, and return once its processes have gone."""
        atexit.unregister(self._interrupt_at_exit)
        self._caller.interrupt(number, message)
        self._caller.run()

    def _interrupt_at_exit(self) -> None:
        if not self._caller.ended:
            message = "Stopped, because Python exited. To wait for a run, use `with` or call its wait()."
            self._execution.warn(message)
            self._interrupt(signal.SIGTERM, message)
