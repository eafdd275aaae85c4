"""`headway chat`: through a pipe in the test's own process, and on a terminal with real processes."""

import contextlib
import io
import os
import pty
import select
import shutil
import signal
import subprocess
import sys
import time
import uuid

import psutil
import pytest

from headway.cli import main as cli
from headway.controller.samplers.turns import TurnQueue
from headway.errors import HeadwayError
from headway.store.journal import Journal
from headway.utils.text import printable
from kit import inline, models, thinkers
from kit.runs import Project, until

LOUD = models.TEMPLATE + "{% if loud %}!{% endif %}"
SYSTEM = {"role": "system", "content": "Be brief."}


@pytest.fixture(scope="module")
def trained(tmp_path_factory, tiny):
    """A run on messages that bring their own system prompt. Its data and its reward are gone."""
    project = Project(tmp_path_factory.mktemp("chat"), tiny())
    for name, texts in {"data.jsonl": ["One", "Two"], "held.jsonl": ["Held out"]}.items():
        project.write_rows(name, [{"prompt": [SYSTEM, {"role": "user", "content": text}]} for text in texts])
    settings = {"chat_template": LOUD, "chat_template_args": {"loud": True}, "sampling": {"max_new_tokens": 40}}
    project.here(steps=2, eval={"data": "held.jsonl"}, **settings)
    for name in ("data.jsonl", "held.jsonl", "rewards.py"):
        (project.folder / name).unlink()
    return project


@pytest.fixture
def chat(monkeypatch, capfd, tmp_path):
    """chat(text, *words) gives the standard output, the standard error, and each prompt that the model read."""
    take = TurnQueue.take

    def run(text, *words):
        prompts = []

        def spy(queue, turn):
            if not turn.earlier:
                prompts.append(models.tokenizer().decode(turn.prompt_ids.tolist()))
            return take(queue, turn)

        monkeypatch.setattr(TurnQueue, "take", spy)
        (tmp_path / "input").write_bytes(text if isinstance(text, bytes) else text.encode())
        capfd.readouterr()
        with (tmp_path / "input").open() as stdin, inline.running():
            monkeypatch.setattr(sys, "stdin", stdin)
            cli.run(["chat", *map(str, words)])
        return *capfd.readouterr(), prompts

    return run


def evaluated(project, step):
    """Return the held-out prompt as the model read it, and its greedy reply."""
    (group,) = Journal(project.out).groups(step, held_out=True)
    return models.tokenizer().decode(group.task.prompt_ids.tolist()), group.texts[0]


def test_a_run_sees_what_training_saw_and_remembers_until_it_is_cleared(trained, chat):
    prompt, reply = evaluated(trained, 2)
    assert reply != evaluated(trained, 0)[1]
    out, err, prompts = chat("Held out\n\nMore\r\n/clear\nHeld out", trained.out, "--greedy")
    history = f"{prompt.removesuffix('!')}{reply}<|end|>\n"
    assert prompts == [prompt, f"{history}<|start|>user\nMore<|end|>\n<|start|>assistant\n!", prompt]
    assert out.startswith(printable(reply) + "\n")
    assert out.endswith("\n" + printable(reply) + "\n")
    assert "step 2" in err
    assert "warning" not in err


def test_an_export_and_final_bring_the_runs_prompt(trained, chat):
    prompt, reply = evaluated(trained, 2)
    trained.here("export", "run", "out")
    for model in (trained.folder / "out", trained.out / "final"):
        out, _, prompts = chat("Held out\n", model, "--greedy", "--dtype", "float32")
        assert (out, prompts) == (printable(reply) + "\n", [prompt])


def test_flags_override_and_those_without_effect_are_named(trained, chat):
    flags = ["--system_prompt", "Shout.", "--chat_template_args.loud", "false", "--optimizer.lr", "1"]
    out, err, prompts = chat("Hi\n/clear\nHi\n", trained.out, "--checkpoint", 1, "--sampling.max_new_tokens", 5, *flags)
    assert prompts == ["<|start|>system\nShout.<|end|>\n<|start|>user\nHi<|end|>\n<|start|>assistant\n"] * 2
    assert len(set(out.splitlines())) > 1
    assert "optimizer.lr has no effect" in err
    assert "Chatting with step 1" in err
    assert "cut off at sampling.max_new_tokens" in err


def test_a_run_on_plain_text_gets_plain_text_with_no_history(unbroken, chat):
    _, _, prompts = chat(b"Row 1 says\nRow \xff\n/exit\nnever read\n", unbroken.out)
    assert prompts == ["Row 1 says", "Row \ufffd"]


def test_thoughts_go_apart_and_the_reply_cannot_drive_the_terminal(tmp_path, chat):
    model = thinkers.write(tmp_path / "model", "qwen3_5_think", "Hmm.", "</think>", "a\x1b[2Jb", "<|im_end|>")
    out, err, _ = chat("Hi\n", model, "--greedy", "--chat_template_args.enable_thinking", "true")
    assert out == "a\\x1b[2Jb\n"
    assert "thought: Hmm.\n" in err


def test_a_stop_string_across_two_pieces_ends_the_reply(tmp_path, chat):
    words = [f"w{number:02};" for number in range(25)]
    model = thinkers.write(tmp_path / "model", "qwen3_5_think", *words)
    out, _, _ = chat("Hi\n", model, "--greedy", "--chat", "false", "--sampling.stop", "w16;w17")
    assert out == "".join(words[:16]) + "\n"


@pytest.mark.parametrize(
    ("text", "flags", "message"),
    [
        ("x" * 1000 + "\n" + "y" * 1000, [], "Message 2 got no reply. The context is full.*2048.*/clear"),
        ("x" * 30, ["--max_prompt_tokens", "20"], "The message is too long: max_prompt_tokens is 20"),
        ("Hi", ["--sampling.temperature", "0"], "give --greedy"),
        ("Hi", ["--temperature", "1"], 'Did you mean "sampling.temperature"'),
        ("Hi", ["--checkpoint", "9"], "its steps are 1 to 2"),
    ],
    ids=["full", "long", "zero", "unknown", "step"],
)
def test_what_cannot_work_is_named(trained, chat, text, flags, message):
    with pytest.raises(HeadwayError, match=message):
        chat(text, trained.out, *flags)


def test_a_runs_tools_are_said_to_be_left_out(trained, tmp_path, monkeypatch):
    run = shutil.copytree(trained.out, tmp_path / "run")
    settings = (run / "config.toml").read_text()
    (run / "config.toml").write_text(settings.replace("tools = []", 'tools = [{ use = "<from_python>" }]'))
    monkeypatch.setattr(sys, "stdin", io.StringIO("Held out\n"))
    code, output = inline.command("chat", run, "--greedy")
    assert code == 0
    assert "offers the model no tools and runs none" in output
    assert printable(evaluated(trained, 2)[1]) in output


class Terminal:
    """The real command on a pseudo-terminal."""

    def __init__(self, *words):
        self._mark, self._unread = uuid.uuid4().hex, b""
        self._master, slave = pty.openpty()
        command = [sys.executable, "-m", "headway", "chat", *map(str, words)]
        environment = os.environ | {"TEST_MARK": self._mark, "TERM": "xterm"}
        self.process = subprocess.Popen(command, stdin=slave, stdout=slave, stderr=slave, env=environment)
        os.close(slave)

    def type(self, text):
        os.write(self._master, text.encode())

    def unread(self):
        if select.select([self._master], [], [], 0)[0]:
            self._unread += os.read(self._master, 1 << 16)
        return self._unread

    def expect(self, text):
        """Return what is printed before this text."""
        until(lambda: text.encode() in self.unread(), text)
        before, _, self._unread = self._unread.partition(text.encode())
        return before.decode()

    def processes(self, module=""):
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get("TEST_MARK") == self._mark and module in " ".join(process.cmdline()):
                    found.append(process)
        return found

    def close(self):
        for process in self.processes():
            with contextlib.suppress(psutil.Error):
                process.kill()
        os.close(self._master)


@pytest.mark.slow
def test_on_a_terminal_the_conversation_outlasts_idling_and_the_loss_of_any_process(trained, chat):
    out, _, _ = chat("Held out\nMore\nAgain\n", trained.out, "--greedy")
    with contextlib.closing(Terminal(trained.out, "--greedy", "--deadlines.stall", 5)) as terminal:

        def reply_to(text):
            terminal.type(text + "\n")
            shown = terminal.expect("\n> ").replace("\r", "").partition("\n")[2] + "\n"
            return shown.replace("\x1b[2m[cut off at sampling.max_new_tokens]\x1b[0m\n", "")

        assert "/clear forgets" in terminal.expect("\n> ")
        time.sleep(9)
        replies = reply_to("Held out")
        for module, text in {"headway.learner.worker": "More", "headway.controller.main": "Again"}.items():
            (process,) = terminal.processes(module)
            process.kill()
            assert "was killed by SIGKILL" in terminal.expect("\n> ")
            replies += reply_to(text)
        assert replies == out
        assert "The context is full" in reply_to("x" * 1950)
        assert "forgotten" in reply_to("/clear")
        assert reply_to("Held out") == printable(evaluated(trained, 2)[1]) + "\n"
        terminal.type("\x04")
        assert terminal.process.wait(60) == 0
        assert not terminal.processes()


@pytest.mark.slow
def test_a_reply_is_shown_as_it_comes_and_ctrl_c_in_it_leaves_nothing_running(tiny):
    model = tiny(max_position_embeddings=100_000)
    flags = ["--sampling.max_new_tokens", 90_000, "--chat", "false", "--greedy"]
    with contextlib.closing(Terminal(model, *flags)) as terminal:
        assert "each message stands alone" in terminal.expect("\n> ")
        terminal.type("Two\\\nlines\n")
        terminal.expect(". ")
        until(lambda: len(terminal.unread()) > 200, "the reply to begin")
        assert b"\n> " not in terminal.unread()
        terminal.process.send_signal(signal.SIGINT)
        terminal.expect("Stopped by SIGINT")
        assert terminal.process.wait(60) == 130
        assert not terminal.processes()


@pytest.mark.slow
def test_a_reader_that_leaves_ends_the_chat(trained):
    command = f"yes | {sys.executable} -m headway chat {trained.out} --chat false | head -n 1; exit ${{PIPESTATUS[1]}}"
    assert subprocess.run(["bash", "-c", command], capture_output=True, timeout=240).returncode == 141
