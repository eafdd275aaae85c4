"""`headway status`."""

from __future__ import annotations

import argparse
import json
from typing import Any

import headway
from headway.cli.arguments import RUN
from headway.utils.text import duration, safe


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help=RUN)
    parser.add_argument(
        "--json", action="store_true", help="print state, step, processes, features and incidents as JSON"
    )


def run(arguments: argparse.Namespace, _: dict[str, Any]) -> None:
    status = headway.open_run(arguments.run).status()
    if arguments.json:
        print(json.dumps(status, indent=1))
        return
    headline = f"{status['state']} at step {status['step']}"
    if status["steps"]:
        headline += f" of {status['steps']}"
    lines = [headline]
    if status["message"]:
        lines.append(status["message"])
    if fork := status["fork"]:
        lines.append(f"forked from {fork['run']} at step {fork['step']}")
    if (early_stop := status["early_stop"]) and early_stop["best_step"] is not None:
        lines.append(
            f"early_stop: {early_stop['without_best']} of {early_stop['patience']} evaluations without a new best; "
            f"the best is step {early_stop['best_step']}"
        )
    for process in status["processes"]:
        doing = ": ".join(filter(None, [process.get("label"), process["doing"]]))
        lines.append(f"  {process['role']:11} pid {process['pid']:<8} {duration(process['seconds']):>8}  {doing}")
    features = status["features"]
    if on := [name for name, feature in features.items() if feature["on"]]:
        lines.append(f"on:  {', '.join(on)}")
    lines += [f"off: {name}, because {feature['why']}" for name, feature in features.items() if not feature["on"]]
    lines += [f"incident, {incident['count']}×: {incident['file']}" for incident in status["incidents"]]
    print(safe("\n".join(lines)))
