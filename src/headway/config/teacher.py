"""The settings of on-policy distillation."""

from __future__ import annotations

from typing import Self

from pydantic import model_validator

from headway.config.agents import Url, Variable
from headway.config.schema import Count, Device, Positive, Table, Text


class Teacher(Table):
    """A model with the policy's vocabulary, which grades every sampled token. A string stands for `model` or `url`."""

    model: Text | None = None
    """A hub name, a folder or a finished run. With `url`: its name on that server, by default the first listed."""
    url: Url | None = None
    """A vLLM server that you run, such as `http://localhost:8000/v1`. Default: headway loads the model."""
    weight: Positive = 1.0
    """Each token's advantage gains this × (its log-prob under the teacher − under the policy)."""
    device: Device | None = None
    """Where a model that headway loads lives. Default: with the first learner."""
    key_env: Variable | None = None
    """The environment variable that holds the server's API key."""
    concurrency: Count = 16
    """Requests under way at once on the server."""

    @model_validator(mode="before")
    @classmethod
    def _expand(cls, given: object) -> object:
        return cls.table_of(given) if isinstance(given, str) else given

    @staticmethod
    def table_of(name: str) -> dict[str, str]:
        return {"url" if "://" in name else "model": name}

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not (self.model or self.url):
            raise ValueError("give model, or the url of a vLLM server")
        if self.url and self.device:
            raise ValueError("a server has its own devices. Remove device")
        if self.key_env and not self.url:
            raise ValueError("key_env is for a server. Give its url, or remove key_env")
        return self
