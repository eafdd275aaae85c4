"""Parse a command line, run the command, and turn its end into an exit code."""

from __future__ import annotations

import argparse
import json
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn

import headway
from headway.cli import doctor, flags, report
from headway.errors import HeadwayError, InputError
from headway.report.writer import NonBlockingWriter
from headway.utils.text import duration, safe, scrub

_EXIT_CODES = "exit codes: 0 finished; 2 bad input; 3 gave up, with a diagnosis; 128 + n stopped by signal n, resumable"
_RUN = "the folder that `out` named"
_CHECKPOINT = {"default": "last", "metavar": "WHICH", "help": '"last" (the default), "best" or a step'}


def main() -> NoReturn:
    try:
        code, message = run(sys.argv[1:]), ""
    except HeadwayError as error:
        code, message = error.exit_code, str(error)
    except KeyboardInterrupt as interrupt:
        code, message = 130, str(interrupt) or "Stopped by SIGINT."
    except BrokenPipeError:
        code, message, sys.stdout = 141, "", None
    if message:
        outlet = NonBlockingWriter(sys.stderr)
        outlet.write(f"headway: {safe(scrub(message))}\n")
        outlet.finish()
    sys.exit(code)


def run(words: Sequence[str]) -> int:
    parser, commands = _parsers(with_settings="train" in words[:1] and bool({"-h", "--help"} & set(words)))
    arguments, settings = argparse.Namespace(words=words), {}
    if words and words[0] in ("train", "check", "eval"):
        settings = flags.parse(words[1:], commands[words[0]], arguments)
    else:
        parser.parse_args(words, arguments)
    command: Callable[[argparse.Namespace, dict[str, Any]], int | None] = arguments.command
    return command(arguments, settings) or 0


def _parsers(*, with_settings: bool) -> tuple[argparse.ArgumentParser, dict[str, argparse.ArgumentParser]]:
    """Return the parser of the whole command line, and that of each command."""
    parser = argparse.ArgumentParser(prog="headway", description=headway.__doc__, epilog=_EXIT_CODES)
    parser.add_argument("--version", action="version", version=f"headway {headway.__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def add(
        name: str, command: Callable[..., int | None], text: str, epilog: str | None = None
    ) -> argparse.ArgumentParser:
        formatter = argparse.RawDescriptionHelpFormatter
        inner = commands.add_parser(name, help=text, description=text, epilog=epilog, formatter_class=formatter)
        inner.set_defaults(command=command)
        return inner

    also = "Any setting may follow as --name VALUE; `headway train --help` lists them."
    train = add("train", _train, "train, or resume the run in `out`", flags.reference() if with_settings else None)
    train.add_argument("file", nargs="?", help="a TOML or YAML file of settings; flags override it")
    train.add_argument("--detach", action="store_true", help="return once training has begun, and outlive the terminal")
    train.add_argument("--quiet", action="store_true", help="print only warnings")

    check = add("check", _check, "try a configuration without training", also)
    check.add_argument("file", nargs="?", help="a TOML or YAML file of settings")
    check.add_argument("--card-gb", type=_positive, metavar="GB", help="only plan memory, for GPUs of this size")

    evaluate = add("eval", _evaluate, "score a run or a model on held-out prompts", also)
    evaluate.add_argument("target", metavar="RUN|MODEL", help="a model also needs --data and --rewards")
    evaluate.add_argument("--checkpoint", **_CHECKPOINT)  # type: ignore[arg-type]
    evaluate.add_argument("--json", action="store_true", help="print every measure and reply as JSON")
    evaluate.add_argument("--quiet", action="store_true", help="print only warnings and the result")

    export = add("export", _export, "write a checkpoint as an adapter or a whole model")
    export.add_argument("run", metavar="RUN", help=_RUN)
    export.add_argument("out", metavar="OUT", help="a new folder")
    export.add_argument("--merge", action="store_true", help="merge the adapter into its base model")
    export.add_argument("--model", metavar="FOLDER", help="where the model that the run began with is now")
    export.add_argument("--checkpoint", **_CHECKPOINT)  # type: ignore[arg-type]
    export.add_argument(
        "--dtype", default="float32", choices=["float32", "bfloat16", "float16"], help="of a whole model"
    )

    for traced in (train, check, evaluate, export):
        traced.add_argument("--verbose", action="store_true", help="also print a trace of what the controller does")

    status = add("status", _status, "show what each process of a run is doing")
    status.add_argument("run", metavar="RUN", help=_RUN)
    status.add_argument(
        "--json", action="store_true", help="print state, step, processes, features and incidents as JSON"
    )

    show = add("report", report.report, "write one offline page with the curves, incidents and replies of runs")
    show.add_argument("runs", nargs="+", metavar="RUN", help="several are compared")
    where = show.add_mutually_exclusive_group()
    where.add_argument(
        "--out", type=Path, metavar="FILE", help="default: report.html in the run, or here if there are several"
    )
    where.add_argument("--serve", action="store_true", help="keep the page live, with every step's replies")
    show.add_argument("--host", help="to serve on; the page has no password (default: 127.0.0.1)")
    show.add_argument("--port", type=int, help="to serve on (default: any free one)")

    convert = add("convert", _convert, "turn a TRL, verl, TinyZero, ms-swift or trlX job into headway's settings")
    convert.add_argument(
        "file",
        nargs="?",
        default="-",
        help="a launch script, a command or a YAML file, which is never run; default: standard input",
    )
    convert.add_argument(
        "--devices", type=int, metavar="N", help="how many the job trained on, where its batch sizes depend on that"
    )
    convert.add_argument("--peer", choices=["trl", "verl", "tinyzero", "swift", "trlx"], help="if it cannot be told")

    examine = add("doctor", doctor.doctor, "explain why a training job, of any framework, is or was stuck")
    examine.add_argument(
        "files",
        nargs="*",
        metavar="FILE",
        help="logs, stack or flight-recorder dumps, folders of them, or a run; default: standard input",
    )
    examine.add_argument("--pid", type=int, help="examine this running process and all below it, changing nothing")
    examine.add_argument("--seconds", type=_positive, help="between the two looks at it (default: 3)")
    form = examine.add_mutually_exclusive_group()
    form.add_argument("--json", action="store_true", help="print verdict, confidence, suspects, evidence and advice")
    form.add_argument("--markdown", action="store_true", help="a redacted report for a bug tracker")

    watch = add("watch", doctor.watch, "run any training command, and explain, end and restart it when it hangs")
    watch.add_argument(
        "--stall", type=_positive, default=120.0, metavar="SECONDS", help="with no progress (default: 120)"
    )
    watch.add_argument("--restarts", type=int, default=3, metavar="N", help="before giving up (default: 3)")
    watch.add_argument(
        "--resume-args", default="", metavar="WORDS", help="added at a restart: --resume-args='--resume last'"
    )
    watch.add_argument("--progress", metavar="REGEX", help="only a new match of this in the output is progress")
    watch.add_argument("--progress-file", type=Path, metavar="PATH", help="only a change to this file is progress")
    watch.add_argument(
        "--reports",
        type=Path,
        default=Path("headway-watch"),
        metavar="FOLDER",
        help="where diagnoses go (default: headway-watch)",
    )
    watch.add_argument("words_to_run", nargs=argparse.REMAINDER, metavar="-- COMMAND", help="the training command")
    return parser, commands.choices


def _positive(word: str) -> float:
    if not 0 < (number := float(word)) < 1e6:
        raise argparse.ArgumentTypeError("should be a number above 0")
    return number


def _train(arguments: argparse.Namespace, settings: dict[str, Any]) -> int:
    from headway.cli import detach
    from headway.config.settings import load

    settings = settings if arguments.file else {"out": "runs/run"} | settings
    if arguments.detach:
        return detach.start([word for word in arguments.words if word != "--detach"], load(arguments.file, settings))
    headway.train(arguments.file, quiet=arguments.quiet, verbose=arguments.verbose, **settings)
    return 0


def _check(arguments: argparse.Namespace, settings: dict[str, Any]) -> None:
    from headway import api

    api.check(arguments.file, settings, arguments.card_gb, verbose=arguments.verbose)


def _evaluate(arguments: argparse.Namespace, settings: dict[str, Any]) -> None:
    result = headway.evaluate(
        arguments.target,
        quiet=arguments.quiet,
        verbose=arguments.verbose,
        **{"checkpoint": arguments.checkpoint} | settings,
    )
    if arguments.json:
        print(json.dumps(result, indent=1))
        return
    if "checkpoint" in result:
        print(f"{'checkpoint':24} {safe(result['checkpoint'])}")
    for name, value in result.items():
        if isinstance(value, int | float):
            print(f"{safe(name):24} {round(value, 4)}")


def _export(arguments: argparse.Namespace, _: dict[str, Any]) -> None:
    headway.export(
        arguments.run,
        arguments.out,
        merge=arguments.merge,
        checkpoint=arguments.checkpoint,
        dtype=arguments.dtype,
        model=arguments.model,
        verbose=arguments.verbose,
    )


def _convert(arguments: argparse.Namespace, _: dict[str, Any]) -> None:
    from headway.compat.convert.main import convert
    from headway.config import documents

    piped = arguments.file == "-"
    text = sys.stdin.read(documents.LARGEST_FILE + 1) if piped else documents.read_text(Path(arguments.file))
    if len(text) > documents.LARGEST_FILE:
        raise InputError("The input is over 1 MB, too large for a job's settings. Give only the command or its YAML.")
    sys.stdout.buffer.write(convert(text, arguments.peer, arguments.devices).encode(errors="replace"))


def _status(arguments: argparse.Namespace, _: dict[str, Any]) -> None:
    status = headway.open_run(arguments.run).status()
    if arguments.json:
        print(json.dumps(status, indent=1))
        return
    lines = [f"{status['state']} at step {status['step']}" + (f" of {status['steps']}" if status["steps"] else "")]
    lines += [status["message"]] if status["message"] else []
    for p in status["processes"]:
        doing = ": ".join(filter(None, [p.get("label"), p["doing"]]))
        lines.append(f"  {p['role']:11} pid {p['pid']:<8} {duration(p['seconds']):>8}  {doing}")
    if on := [name for name, found in status["features"].items() if found["on"]]:
        lines.append(f"on:  {', '.join(on)}")
    lines += [f"off: {name}, because {found['why']}" for name, found in status["features"].items() if not found["on"]]
    lines += [f"incident, {incident['count']}×: {incident['file']}" for incident in status["incidents"]]
    print(safe("\n".join(lines)))
