"""Parse a command line, run the command, and turn its end into an exit code."""

from __future__ import annotations

import argparse
import json
import signal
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
_VERBOSE = "also print a trace of what the controller does"
_CHECKPOINT: dict[str, Any] = {"default": "last", "metavar": "WHICH", "help": '"last" (the default), "best" or a step'}


def main() -> NoReturn:
    """Run the command line, print any error that headway can explain, and exit."""
    message = ""
    try:
        code = run(sys.argv[1:])
    except HeadwayError as error:
        code = error.exit_code
        message = str(error)
    except KeyboardInterrupt as interrupt:
        code = 128 + signal.SIGINT
        message = str(interrupt) or "Stopped by SIGINT."
    except BrokenPipeError:
        code = 128 + signal.SIGPIPE
        sys.stdout = None  # or else Python would flush it at exit, and fail again
    if message:
        writer = NonBlockingWriter(sys.stderr)
        writer.write(f"headway: {safe(scrub(message))}\n")
        writer.finish()
    sys.exit(code)


def run(words: Sequence[str]) -> int:
    """Run the command that the words name, and return its exit code. Raises HeadwayError."""
    wants_train_help = "train" in words[:1] and ("-h" in words or "--help" in words)
    parser, commands = _parsers(with_settings=wants_train_help)
    arguments = argparse.Namespace(words=words)
    settings = {}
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
    reference = flags.reference() if with_settings else None
    _train_arguments(add("train", _train, "train, or resume the run in `out`", reference))
    _check_arguments(add("check", _check, "try a configuration without training", also))
    _eval_arguments(add("eval", _evaluate, "score a run or a model on held-out prompts", also))
    _export_arguments(add("export", _export, "write a checkpoint as an adapter or a whole model"))
    _status_arguments(add("status", _status, "show what each process of a run is doing"))
    _report_arguments(
        add("report", report.report, "write one offline page with the curves, incidents and replies of runs")
    )
    _convert_arguments(
        add("convert", _convert, "turn a TRL, verl, TinyZero, ms-swift or trlX job into headway's settings")
    )
    _doctor_arguments(add("doctor", doctor.doctor, "explain why a training job, of any framework, is or was stuck"))
    _watch_arguments(
        add("watch", doctor.watch, "run any training command, and explain, end and restart it when it hangs")
    )
    return parser, commands.choices


def _train_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", nargs="?", help="a TOML or YAML file of settings; flags override it")
    parser.add_argument(
        "--detach", action="store_true", help="return once training has begun, and outlive the terminal"
    )
    parser.add_argument("--quiet", action="store_true", help="print only warnings")
    parser.add_argument("--verbose", action="store_true", help=_VERBOSE)


def _check_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", nargs="?", help="a TOML or YAML file of settings")
    parser.add_argument("--card-gb", type=_positive, metavar="GB", help="only plan memory, for GPUs of this size")
    parser.add_argument("--verbose", action="store_true", help=_VERBOSE)


def _eval_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("target", metavar="RUN|MODEL", help="a model also needs --data and --rewards")
    parser.add_argument("--checkpoint", **_CHECKPOINT)
    parser.add_argument("--json", action="store_true", help="print every measure and reply as JSON")
    parser.add_argument("--quiet", action="store_true", help="print only warnings and the result")
    parser.add_argument("--verbose", action="store_true", help=_VERBOSE)


def _export_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help=_RUN)
    parser.add_argument("out", metavar="OUT", help="a new folder")
    parser.add_argument("--merge", action="store_true", help="merge the adapter into its base model")
    parser.add_argument("--model", metavar="FOLDER", help="where the model that the run began with is now")
    parser.add_argument("--checkpoint", **_CHECKPOINT)
    parser.add_argument(
        "--dtype", default="float32", choices=["float32", "bfloat16", "float16"], help="of a whole model"
    )
    parser.add_argument("--verbose", action="store_true", help=_VERBOSE)


def _status_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help=_RUN)
    parser.add_argument(
        "--json", action="store_true", help="print state, step, processes, features and incidents as JSON"
    )


def _report_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", nargs="+", metavar="RUN", help="several are compared")
    where = parser.add_mutually_exclusive_group()
    where.add_argument(
        "--out", type=Path, metavar="FILE", help="default: report.html in the run, or here if there are several"
    )
    where.add_argument("--serve", action="store_true", help="keep the page live, with every step's replies")
    parser.add_argument("--host", help="to serve on; the page has no password (default: 127.0.0.1)")
    parser.add_argument("--port", type=int, help="to serve on (default: any free one)")


def _convert_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "file",
        nargs="?",
        default="-",
        help="a launch script, a command or a YAML file, which is never run; default: standard input",
    )
    parser.add_argument(
        "--devices", type=int, metavar="N", help="how many the job trained on, where its batch sizes depend on that"
    )
    parser.add_argument("--peer", choices=["trl", "verl", "tinyzero", "swift", "trlx"], help="if it cannot be told")


def _doctor_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "files",
        nargs="*",
        metavar="FILE",
        help="logs, stack or flight-recorder dumps, folders of them, or a run; default: standard input",
    )
    parser.add_argument("--pid", type=int, help="examine this running process and all below it, changing nothing")
    parser.add_argument("--seconds", type=_positive, help="between the two looks at it (default: 3)")
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--json", action="store_true", help="print verdict, confidence, suspects, evidence and advice")
    form.add_argument("--markdown", action="store_true", help="a redacted report for a bug tracker")


def _watch_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--stall", type=_positive, default=120.0, metavar="SECONDS", help="with no progress (default: 120)"
    )
    parser.add_argument("--restarts", type=int, default=3, metavar="N", help="before giving up (default: 3)")
    parser.add_argument(
        "--resume-args", default="", metavar="WORDS", help="added at a restart: --resume-args='--resume last'"
    )
    parser.add_argument("--progress", metavar="REGEX", help="only a new match of this in the output is progress")
    parser.add_argument("--progress-file", type=Path, metavar="PATH", help="only a change to this file is progress")
    parser.add_argument(
        "--reports",
        type=Path,
        default=Path("headway-watch"),
        metavar="FOLDER",
        help="where diagnoses go (default: headway-watch)",
    )
    parser.add_argument("words_to_run", nargs=argparse.REMAINDER, metavar="-- COMMAND", help="the training command")


def _positive(word: str) -> float:
    number = float(word)
    if not 0 < number < 1e6:
        raise argparse.ArgumentTypeError("should be a number above 0")
    return number


def _train(arguments: argparse.Namespace, settings: dict[str, Any]) -> int:
    from headway.cli import detach
    from headway.config.settings import load

    if not arguments.file:
        settings = {"out": "runs/run"} | settings
    if arguments.detach:
        words = [word for word in arguments.words if word != "--detach"]
        return detach.start(words, load(arguments.file, settings))
    headway.train(arguments.file, quiet=arguments.quiet, verbose=arguments.verbose, **settings)
    return 0


def _check(arguments: argparse.Namespace, settings: dict[str, Any]) -> None:
    from headway import api

    api.check(arguments.file, settings, arguments.card_gb, verbose=arguments.verbose)


def _evaluate(arguments: argparse.Namespace, settings: dict[str, Any]) -> None:
    keywords = {"checkpoint": arguments.checkpoint} | settings
    result = headway.evaluate(arguments.target, quiet=arguments.quiet, verbose=arguments.verbose, **keywords)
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
    converted = convert(text, arguments.peer, arguments.devices)
    sys.stdout.buffer.write(converted.encode(errors="replace"))


def _status(arguments: argparse.Namespace, _: dict[str, Any]) -> None:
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
    for process in status["processes"]:
        doing = ": ".join(filter(None, [process.get("label"), process["doing"]]))
        lines.append(f"  {process['role']:11} pid {process['pid']:<8} {duration(process['seconds']):>8}  {doing}")
    features = status["features"]
    if on := [name for name, feature in features.items() if feature["on"]]:
        lines.append(f"on:  {', '.join(on)}")
    lines += [f"off: {name}, because {feature['why']}" for name, feature in features.items() if not feature["on"]]
    lines += [f"incident, {incident['count']}×: {incident['file']}" for incident in status["incidents"]]
    print(safe("\n".join(lines)))
