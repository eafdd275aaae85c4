"""Data that the user's code makes while the run goes on."""

from headway.controller.streams.opening import begin, open_all

__all__ = ["begin", "open_all"]
