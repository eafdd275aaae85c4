"""Whatever a user does to a run, in whatever order, each action is refused with a reason or gives what it implies.

The test keeps its own record of the choices under which each step was sampled. At the end, one unbroken run that makes
those choices says what every step, export and evaluation should have been. `make soak` runs many sequences.
"""

import json
import random
import signal
from dataclasses import dataclass, replace
from unittest import mock

import pytest

from headway.controller.rollouts import batches
from kit.runs import STOPPABLE, Project, adapter, history, sample_of

ACTIONS = {"train": 3, "stop": 3, "kill": 2, "change": 3, "edit": 2, "extend": 3, "evaluate": 2, "export": 3}
LENGTH = 14
REWARD = f"""
import helper
{STOPPABLE}
def low(completion_ids, trainer_state):
    stop_if_due(trainer_state.global_step)
    return [helper.scale(trainer_state.global_step + 1) * share for share in plain(completion_ids)]
"""
KILL_ALL = """
import psutil
for process in psutil.process_iter(["environ"]):  # the caller first, and this process last
    if process.pid != os.getpid() and (process.info["environ"] or {}).get("TEST_MARK") == os.environ["TEST_MARK"]:
        process.kill()
os.kill(os.getpid(), signal.SIGKILL)
"""
# For a kill in a step: where, whether after that call, and whether the step is then sampled and done.
MOMENTS = {
    "before its journal": ("headway.store.journal:Journal.write", False, False, False),
    "after its journal": ("headway.store.journal:Journal.write", True, True, False),
    "after its metrics": ("headway.store.metrics:MetricsLog.append", True, True, True),
}


@dataclass(frozen=True)
class Choices:
    lr: float = 0.01  # may change in mid-run
    scale: int = 1  # of the reward, in a helper's file
    group_size: int = 4  # may not change


class User:
    def __init__(self, project, chance):
        self.project, self.chance = project, chance
        self.choices, self.steps = Choices(), 4  # as the user's files now say
        self.stored = None  # the choices that the run folder last took up
        self.sampled, self.done = [], 0  # the choices of each journalled step, and how many have been learned
        self.exports, self.evaluations = [], []
        project.reward(REWARD)
        self._write()

    def train(self):
        if not self._refused():
            finished = (self.project.out / "final").exists() and self.done == self.steps
            self._moved_on(self.project.here(), self.steps, self.steps)
            self.exports += [(self.steps, adapter(self.project.out / "final"))] * (not finished)

    def stop(self):
        if len(self.sampled) + 1 < self.steps and not self._refused():
            step = self.chance.randrange(len(self.sampled) + 1, self.steps)
            (flag := self.project.folder / "stop").write_text(str(step))
            self._moved_on(self.project.here(code=130), step, step)
            flag.unlink()

    def kill(self):
        if len(self.sampled) < self.steps and not self._refused():
            step = self.chance.randint(len(self.sampled) + 1, self.steps)
            at, after, sampled, done = MOMENTS[moment := self.chance.choice(list(MOMENTS))]
            print(f"  step {step}, {moment}")
            do = f"if (args[1]['step'] if isinstance(args[1], dict) else args[1]) == {step}: exec({KILL_ALL!r})"
            fault = {"at": at, "after": after, "do": do, "times": 99}
            output = self.project.run(code=-signal.SIGKILL, faults=[fault]).output
            self._moved_on(output, step - (not sampled), step - (not done))

    def change(self):
        if self.choices.group_size != 4 and self.stored:
            self.choices = replace(self.choices, group_size=self.stored.group_size)
        elif self.chance.random() < 0.3:
            self.choices = replace(self.choices, group_size=3)
        else:
            self.choices = replace(self.choices, lr=self.chance.choice([0.01, 0.02, 0.005]))
        self._write()

    def edit(self):
        self.choices = replace(self.choices, scale=self.chance.choice([1, 2, -1]))
        self._write()

    def extend(self):
        self.steps += self.chance.randint(1, 3)
        self._write()

    def evaluate(self):
        step, output = self._read("eval", "run", "--data", "data.jsonl", "--json")
        if step:
            result = json.loads(output[output.index("{\n") :])
            assert result["step"] == step
            assert ("the reward code has changed" in output) == (self.choices.scale != self.stored.scale)
            self.evaluations.append((step, self.choices.scale, result))

    def export(self):
        target = self.project.folder / f"export-{self.chance.getrandbits(32)}"
        if step := self._read("export", "run", target)[0]:
            self.exports.append((step, adapter(target)))

    def _read(self, *words):
        """Run a command on the last step or on another. Return the step, or None if it was rightly refused."""
        which = self.chance.choice(["last", "last", self.chance.randint(1, self.done + 1)])
        step = self.done if which == "last" else which
        output = self.project.here(*words, "--checkpoint", which, code=0 if 0 < step <= self.done else 2)
        if self.project.exit_code:
            assert "has no checkpoint" in output or "is not a headway run" in output
        return None if self.project.exit_code else step, output

    def _refused(self):
        """Return whether training must be refused, having seen that it is, and that the run stays as it was."""
        if self.stored and self.choices.group_size != self.stored.group_size:
            reason = "group_size was"
        elif self.done == self.steps and self.choices != self.stored:
            reason = "but not like this"
        else:
            return False
        before = history(self.project.out)
        assert reason in self.project.here(code=2)
        assert history(self.project.out) == before
        return True

    def _moved_on(self, output, sampled, done):
        assert ("the run is not as it began" in output) == (self.stored not in (None, self.choices)), output
        self.sampled += [self.choices] * (sampled - len(self.sampled))
        self.stored, self.done = self.choices, done
        assert [line["step"] for line in self.project.metrics] == list(range(1, done + 1))

    def _write(self):
        (self.project.folder / "helper.py").write_text(f"def scale(step): return {self.choices.scale}")
        self.project.settings |= {
            "steps": self.steps,
            "group_size": self.choices.group_size,
            "optimizer": {"lr": self.choices.lr},
            "checkpoint": {"every": 3, "keep": 1},
        }


def unbroken_run(folder, model, choices):
    """Train in one go, with each step's own reward and learning rate, and keep every step."""
    whole, plan = Project(folder, model), batches.StepMetadata
    whole.reward(REWARD)
    (folder / "helper.py").write_text(f"def scale(step): return {[c.scale for c in choices]}[step - 1]")
    with mock.patch.object(
        batches, "StepMetadata", lambda **given: plan(**given | {"lr": choices[given["step"] - 1].lr})
    ):
        whole.here(steps=len(choices), group_size=choices[0].group_size, checkpoint={"every": 1, "keep": 99})
    return whole


@pytest.mark.parametrize("seed", sample_of(range(40), 0))
def test_any_sequence_gives_what_it_implies(project, tmp_path, seed):
    chance = random.Random(seed)
    user = User(project, chance)
    for action in ("stop", *chance.choices(list(ACTIONS), list(ACTIONS.values()), k=LENGTH), "export"):
        print(action, user.choices, f"{user.done} of {user.steps}")
        getattr(user, action)()

    whole = unbroken_run(tmp_path / "whole", project.settings["model"], user.sampled[: user.done])
    assert history(project.out) == history(whole.out)
    for step in {step for step, _ in user.exports}:
        whole.here("export", "run", step, "--checkpoint", step)
    assert all(exported == adapter(whole.folder / str(step)) for step, exported in user.exports)
    for step, scale, result in user.evaluations:
        (whole.folder / "helper.py").write_text(f"def scale(step): return {scale}")
        output = whole.here("eval", "run", "--data", "data.jsonl", "--json", "--checkpoint", step)
        assert result["replies"] == json.loads(output[output.index("{\n") :])["replies"]
