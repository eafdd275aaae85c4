"""Put a fault into a real process at an exact moment. FAULTS is JSON: a list of {at, call, do, times, after, rank}.

`at` is "module:function". Its `call`-th call in a process, and those after, run the statement `do`, up to `times`
times in the whole run. Each firing leaves its time in FAULT_LOG, and `kit.runs` fails a test whose fault never fired.
"""

import functools
import importlib.machinery
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace


def read_faults():
    global FAULTS, RANK
    FAULTS, RANK = json.loads(os.environ.get("FAULTS", "[]")), os.environ.get("HEADWAY_RANK")


def fire(number, fault, arguments):
    log = Path(os.environ["FAULT_LOG"])
    if (log.read_text() if log.exists() else "").count(f"#{number} ") < fault.get("times", 1):
        with log.open("a") as file:
            file.write(f"#{number} {time.time()}\n")
        exec(fault["do"], {"os": os, "signal": signal, "sys": sys, "time": time, "args": arguments})


def wrap(number, fault, function):
    calls = 0

    @functools.wraps(function)
    def wrapper(*arguments, **keywords):
        nonlocal calls
        calls += 1
        due = calls >= fault.get("call", 1) and fault.get("rank", RANK) == RANK
        if due and not fault.get("after"):
            fire(number, fault, arguments)
        result = function(*arguments, **keywords)
        if due and fault.get("after"):
            fire(number, fault, arguments)
        return result

    return wrapper


def after_import(name, path, action, before=lambda: None):
    """Return a module's spec, such that before() precedes its execution and action(module) follows it."""
    spec = importlib.machinery.PathFinder.find_spec(name, path)
    execute = spec.loader.exec_module

    def execute_and_act(module):
        before()
        execute(module)
        action(module)

    spec.loader.exec_module = execute_and_act
    return spec


class Finder:
    @staticmethod
    def find_spec(name, path, target=None):
        faults = [(number, fault) for number, fault in enumerate(FAULTS) if fault["at"].startswith(f"{name}:")]

        forks = name == "headway.runtime.process.child" and "PRELOADED_FOLDER" in os.environ

        def inject(module):
            if forks:
                module.subprocess = SimpleNamespace(
                    Popen=importlib.import_module("preloaded").popen, DEVNULL=subprocess.DEVNULL
                )
            for number, fault in faults:
                *owners, function = fault["at"].partition(":")[2].split(".")
                owner = functools.reduce(getattr, owners, module)
                setattr(owner, function, wrap(number, fault, getattr(owner, function)))

        return after_import(name, path, inject) if faults or forks else None


class SimulatedGpu:
    """Installs `simcuda` as torch is first imported, so that processes with no torch stay without it."""

    @staticmethod
    def find_spec(name, path, target=None):
        if name == "headway.utils.machine":
            return after_import(name, path, simcuda.show_gpus_to_headway)
        return after_import(name, path, simcuda.attach, before=simcuda.load_shim) if name == "torch" else None


read_faults()
sys.meta_path.insert(0, Finder)
if os.environ.get("SIMCUDA") == "1":
    sys.path.append(str(Path(__file__).parents[2]))
    import simcuda

    sys.meta_path.insert(0, SimulatedGpu)
