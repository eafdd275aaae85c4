"""The process that talks to the Hugging Face hub. Its client sets no timeouts, so it has to be killable."""

from __future__ import annotations

import os
import socket

from huggingface_hub import HfApi, get_token
from huggingface_hub.errors import HfHubHTTPError, OfflineModeIsEnabled

from headway.config.export import HubFailure, Reserve, Upload
from headway.errors import InputError
from headway.runtime.process import worker
from headway.utils.progress import Pace, phase
from headway.utils.text import keep_secret, scrub, summarize

_LOG_IN = "Put a token that may write in HF_TOKEN, or run `hf auth login`."
_PASSING = (408, 429)  # beside 5xx
# What an earlier push may have left. transformers would load an old adapter or old shards in place of the new weights.
_WEIGHTS = [
    "adapter_config.json",
    "adapter_model.safetensors",
    "config.json",
    "model.safetensors",
    "model.safetensors.index.json",
    "model-[0-9]*.safetensors",
]


def main(connection: socket.socket) -> None:
    worker.serve(connection, answer)


def answer(request: Reserve | Upload) -> object:
    """Return the request's answer, or a HubFailure that holds no token."""
    try:
        with phase("finding the token", Pace.OPAQUE):
            token = get_token()
        if not token:
            raise InputError(f"There is no token for the hub. {_LOG_IN}")
        keep_secret(token)
        hub = HfApi(token=token)
        return _reserve(hub, request) if isinstance(request, Reserve) else _upload(hub, request)
    except Exception as error:
        return _failure(error, request.push.repository)


def _reserve(hub: HfApi, request: Reserve) -> bool:
    repository = request.push.repository
    with phase(f"waiting for the hub to create {repository}"):
        hub.create_repo(repository, private=not request.push.public, exist_ok=True)
    with phase(f"waiting for the hub to allow writing to {repository}"):
        hub.auth_check(repository, write=True)
    with phase(f"waiting for the hub to describe {repository}"):
        return bool(hub.model_info(repository).private)


def _upload(hub: HfApi, request: Upload) -> str:
    repository = request.push.repository
    with phase(f"uploading to {repository}", Pace.PATIENT):
        hub.upload_folder(
            repo_id=repository, folder_path=request.folder, commit_message=request.message, delete_patterns=_WEIGHTS
        )
    return f"{hub.endpoint}/{repository}"


def _failure(error: BaseException, repository: str) -> HubFailure:
    if isinstance(error, InputError):
        return HubFailure(str(error), lasting=True)
    if isinstance(error, OfflineModeIsEnabled):
        variable = "HF_HUB_OFFLINE" if os.environ.get("HF_HUB_OFFLINE") else "TRANSFORMERS_OFFLINE"
        return HubFailure(f"{variable} forbids a push. Unset it.", lasting=True)
    if isinstance(error, RuntimeError) and error.__cause__:  # the client wraps what goes wrong with a large file
        error = error.__cause__
    if not isinstance(error, HfHubHTTPError):
        return HubFailure(f"The hub could not be used ({scrub(summarize(error))}).", lasting=False)

    status = error.response.status_code
    words = " ".join(scrub(error.server_message or error.response.reason_phrase).split())[:300]
    said = f"HTTP {status}: {words}"
    if status == 401:
        return HubFailure(f"The hub refused the token ({said}). {_LOG_IN}", lasting=True)
    if status == 403:
        return HubFailure(f"The token may not write to {repository} ({said}). Check the owner. {_LOG_IN}", lasting=True)
    if status >= 500 or status in _PASSING:
        return HubFailure(f"The hub failed ({said}).", lasting=False)
    return HubFailure(f"The hub refused the push to {repository} ({said}).", lasting=True)
