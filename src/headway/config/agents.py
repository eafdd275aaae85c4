"""The settings for episodes with turns: tools, MCP servers, their bounds, and the judge."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, BeforeValidator, Field, PlainValidator, model_validator

from headway.config.functions import Function
from headway.config.schema import SPEC, Code, Count, Table, Text, Texts, as_function, not_a_flag
from headway.errors import InputError

PYTHON_TOOL = "python"  # the built-in tool


def _as_url(url: str) -> str:
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError('should be a URL such as "http://localhost:8000/v1"')
    return url


def _as_variable(name: str) -> str:
    if not (name.isidentifier() and name.isascii()) or name.startswith("hf_"):
        raise ValueError("should be the name of an environment variable, not its value")
    return name


def _as_gym(value: object) -> Function | str:
    return _as_url(value) if isinstance(value, str) and "://" in value else as_function(value)


Gym = Annotated[Function | str, PlainValidator(_as_gym), SPEC]
Url = Annotated[str, AfterValidator(_as_url)]
Variable = Annotated[str, AfterValidator(_as_variable)]


def address(url: str) -> str:
    """Return a URL without the parts that may hold a secret."""
    parts = urlsplit(url)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"


def secret(variable: str, setting: str) -> str:
    """Return the secret in the environment variable that `setting` names. Raises InputError if it is unusable."""
    value = os.environ.get(variable, "").strip()
    if not value:
        raise InputError(f"{setting} names the environment variable {variable}, which is not set. Set it.")
    if not (value.isascii() and value.isprintable()):
        raise InputError(f"{setting}: {variable} holds characters that cannot be sent in a header. Copy it again.")
    return value


class Tool(Table):
    """A Python function that the model may call. In `tools`, a string or a function stands for `use`."""

    use: Code
    """`file.py:name`, `module:name` or a callable, whose signature and docstring give the schema. Or `python`."""
    retry: bool = False
    """Whether a call that was lost may be made once more, though it may have had its effect."""

    @model_validator(mode="before")
    @classmethod
    def _expand(cls, given: object) -> object:
        table = given if isinstance(given, dict) else {"use": given}
        return table | {"use": Function(PYTHON_TOOL)} if table.get("use") == PYTHON_TOOL else table


class Mcp(Table):
    """An MCP server, all of whose tools the model may call. Needs the `mcp` extra."""

    command: Texts = []
    """A program and its arguments, to start and speak to over stdio."""
    url: Url | None = None
    """Instead of `command`: a server that speaks streamable HTTP."""
    cwd: str | None = None
    """Where `command` runs. Default: the settings file's folder."""
    pass_env: list[Variable] = []
    """Environment variables that `command` gets, beside the few that any program needs."""
    key_env: Variable | None = None
    """The environment variable that holds a bearer token for `url`."""
    headers_env: dict[Text, Variable] = {}
    """More headers for `url`, each with the environment variable that holds its value."""
    only: Texts = []
    """Offer only these of its tools."""
    retry: bool | list[Text] = False
    """Whether a call that was lost may be made once more, though it may have had its effect; or for which tools."""
    session: Literal["shared", "episode"] = "shared"
    """`episode` gives each episode a session of its own, for a server with state. With `command`, that is a process."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if bool(self.command) == bool(self.url):
            raise ValueError("give exactly one of command and url")
        if self.command and (self.key_env or self.headers_env):
            raise ValueError("headers belong to a url. Give a command its secrets with pass_env")
        return self

    @property
    def title(self) -> str:
        """The server's name in messages: its address, or the start of its command."""
        if self.url:
            return address(self.url)
        words = [Path(word).name for word in self.command[:3]]
        return f"`{' '.join(words)}`"

    def headers(self) -> dict[str, str]:
        """Return the HTTP headers for `url`, read from the environment. Raises InputError if one is not set."""
        bearer = {"Authorization": f"Bearer {secret(self.key_env, 'mcp.key_env')}"} if self.key_env else {}
        return bearer | {name: secret(variable, "mcp.headers_env") for name, variable in self.headers_env.items()}


class Episodes(Table):
    """Bounds on an episode with tools or an agent. `sampling.max_new_tokens` bounds each of its turns."""

    max_turns: Count = 8
    """Replies of the model in one episode."""
    max_tokens: Count | None = None
    """Tokens in one sequence, prompt and tool results included. Default: the model's context."""
    max_tool_chars: Annotated[Count, Field(ge=16)] = 4000
    """A longer tool result loses its middle."""
    concurrency: Count = 32
    """Episodes under way at once. Each may hold a process: for its agent, its environment or a Python tool."""
    per_process: Count = 1
    """Episodes of an async `agent` that share one process, and so its globals. 64 saves most of the memory."""
    bad_reply_score: Annotated[float, BeforeValidator(not_a_flag)] = -1.0
    """The agent's reward for an episode in which it raises because of what the model wrote."""
    tool_format: Literal["auto", "prompted"] = "auto"
    """`auto` uses the chat template's own format if headway can read it, and else describes one in the prompt."""
    host: Text = "127.0.0.1"
    """The address on which an agent's endpoint listens."""


class Judge(Table):
    """A model on an OpenAI-compatible server, which scores a group's episodes side by side."""

    url: Url
    """The base URL, such as `http://localhost:8000/v1`."""
    model: Text
    """The model's name on that server."""
    rubric: Text = "The best episode does what the user asked, correctly. Of two that do, prefer the more direct."
    """What to score by."""
    key_env: Variable | None = None
    """The environment variable that holds the API key."""
    weight: float = 1.0
    """What its score, from 0 to 1, is multiplied by in the total."""
    concurrency: Count = 8
    """Requests under way at once."""
    max_chars: Annotated[Count, Field(ge=1000)] = 60_000
    """The budget for a group's episodes in one request. The longest messages lose their middles to fit."""
    images: bool = True
    """Show it the episodes' pictures. Set it to false for a judge that reads only text."""
    args: dict[str, Any] = {}
    """More fields for the request's body, such as `temperature`."""
