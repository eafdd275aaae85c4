"""Where workers run: the interface, and its implementation for this machine. The one for Ray is in ray_launcher.py."""

from __future__ import annotations

from typing import Protocol

from headway.runtime.process.child import Child
from headway.runtime.process.supervised import Launch, Supervised

LOOPBACK = "127.0.0.1"


class Site(Protocol):
    """Room for one learner, and for any user code beside it."""

    host: str

    def start(self, launch: Launch) -> Supervised: ...


class Launcher(Protocol):
    """Finds the sites at which workers are started."""

    async def sites(self) -> list[Site]:
        """Return a site for each learner, replacing any that has been lost. Raises InputError or GaveUpError."""

    def any_site(self) -> Site:
        """Return each site in turn."""

    async def close(self) -> None: ...


class LocalSite:
    """Starts workers as child processes on this machine."""

    host = LOOPBACK

    def start(self, launch: Launch) -> Supervised:
        return Child(launch)


class LocalLauncher:
    """Puts every learner on this machine."""

    def __init__(self, learners: int) -> None:
        self._learners = learners

    async def sites(self) -> list[Site]:
        return [LocalSite()] * self._learners

    def any_site(self) -> Site:
        return LocalSite()

    async def close(self) -> None:
        """Nothing is held here."""
