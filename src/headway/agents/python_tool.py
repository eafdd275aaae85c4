"""The built-in tool `python`, which runs the model's program in the sandbox."""

from __future__ import annotations

from dataclasses import dataclass

from headway.agents.worker_calls import observed_error
from headway.config.sandbox import Sandbox
from headway.workers import sandbox
from headway.workers.calls import LoadedFunction, Spec
from headway.workers.signatures import signature_of


@dataclass(frozen=True, slots=True)
class PythonToolSpec(Spec):
    """Loads the tool, once the sandbox has been seen to work."""

    settings: Sandbox

    def load(self, name: str) -> LoadedFunction:
        sandbox.require(self.settings)

        def python(code: str) -> str:
            """Run a Python program, and return what it prints. Nothing is kept from one call to the next.

            Args:
                code: The whole program.
            """
            ran = sandbox.run(str(code), "", self.settings)
            if ran.succeeded:
                return ran.stdout + ran.stderr
            return observed_error("\n".join(filter(None, [ran.stdout.rstrip(), ran.why])))

        return LoadedFunction(python, signature_of(python))
