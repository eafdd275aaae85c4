"""Push an export to the Hugging Face hub, through a supervised worker."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from headway.config.export import HubFailure, Push, Reserve, Upload
from headway.errors import GaveUpError, InputError
from headway.events import Patience
from headway.runtime.process.child import Child
from headway.runtime.process.faults import ChildLostError
from headway.runtime.process.supervised import Launch
from headway.runtime.reporter import Reporter
from headway.runtime.waiting import pause

_BACKOFF = (1.0, 4.0)  # seconds before each further try
_ADVICE = "Check the network, any proxy and HF_ENDPOINT."


async def reserve(push: Push, patience: Patience, reporter: Reporter) -> None:
    """Make sure that the repository exists and can be written. Raises InputError or GaveUpError."""
    private = await _ask(Reserve(push), f"the right to write to {push.repository}", patience, reporter)
    if not (private or push.public):
        raise InputError(f"{push.repository} exists and is public. Add --public to push there, or choose another name.")
    if private and push.public:
        reporter.warn_once("private", f"{push.repository} exists and stays private. Change that in its settings.")


async def upload(push: Push, folder: Path, message: str, patience: Patience, reporter: Reporter) -> str:
    """Upload the folder, and return the repository's URL. Raises InputError or GaveUpError."""
    return str(await _ask(Upload(push, folder, message), f"the upload to {push.repository}", patience, reporter))


async def _ask(request: Reserve | Upload, what: str, patience: Patience, reporter: Reporter) -> Any:
    """Return the worker's answer. A hub that fails is tried again; one that is silent has had its time."""
    module = "headway.controller.shipping.hub_worker"
    child = Child(Launch(role="user-code", label="hub", module=module, patience=patience, folder=None))
    backoff = list(_BACKOFF)
    try:
        while isinstance(answer := await child.ask(request, what=what), HubFailure):
            if answer.lasting:
                raise InputError(answer.message)
            if not backoff:
                raise GaveUpError(f"{answer.message} Gave up after {len(_BACKOFF) + 1} tries. {_ADVICE}")
            reporter.warn_once(answer.message, f"{answer.message} Trying again.")
            await pause(backoff.pop(0))
        return answer
    except ChildLostError as error:
        raise GaveUpError(f"The hub's client {error.fault.happened} while {error.fault.doing}. {_ADVICE}") from None
    finally:
        await child.close()
