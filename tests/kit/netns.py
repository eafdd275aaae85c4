"""PolicyModel namespaces with no route out, in which Ray and vLLM cannot reach anything but each other."""

import contextlib
import os
import signal
import subprocess

import pytest


def ip(*words):
    return subprocess.run(["ip", *words], check=True, capture_output=True, text=True, timeout=30).stdout


class Namespace:
    def __init__(self, label):
        self.name = f"headway-{os.getpid()}-{label}"
        try:
            ip("netns", "add", self.name)
        except (OSError, subprocess.CalledProcessError):
            pytest.skip("making a network namespace needs root and iproute2")
        self.enter = ["ip", "netns", "exec", self.name]
        self.ip("link", "set", "lo", "up")

    def ip(self, *words):
        ip("-n", self.name, *words)

    def pids(self):
        return list(map(int, ip("netns", "pids", self.name).split()))

    def kill_all(self):
        for number in (signal.SIGSTOP, signal.SIGKILL):
            for pid in self.pids():
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, number)

    def close(self):
        self.kill_all()
        ip("netns", "delete", self.name)
