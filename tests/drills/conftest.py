"""Each drill injects a real fault into a real run. With --drill-table, their times are checked and printed."""

import pytest

import headway

STALL = 4
ROWS = []


@pytest.fixture
def project(project):
    project.settings["deadlines"] = {"stall": STALL, "reward": 2}
    return project


@pytest.fixture
def drill(request, project):
    def record(fault, command, noticed_by, *, within=None, struck_at=None):
        """Note how a finished command dealt with the fault. `noticed_by` must match a line of its output."""
        struck_at = struck_at or command.struck_at
        noticed = command.expect(noticed_by, struck_at) - struck_at
        code, lines = command.process.returncode, headway.open_run(project.out).metrics()
        steps = [line["step"] for line in lines]
        assert steps == list(range(1, len(steps) + 1))
        ended = command.ended_at if code else command.when(r"^(step|Finished) ", struck_at + noticed)
        lost = sum(line["failed_episodes"] for line in lines)
        outcome = f"{ended - struck_at:.1f}" + (f" (exit {code})" if code else "")
        ROWS.append(
            (
                fault,
                f"{noticed:.1f}",
                outcome,
                f"{lost} episode{'s' * (lost > 1)}" if lost else "none",
                len(command.left()),
            )
        )
        if within and request.config.getoption("--drill-table"):
            assert noticed <= within

    return record


def pytest_terminal_summary(terminalreporter, config):
    if config.getoption("--drill-table"):
        heading = ("fault", "seconds to notice", "seconds to recover", "work lost", "processes left")
        for row in (heading, ["---"] * len(heading), *ROWS):
            terminalreporter.write_line(f"| {' | '.join(map(str, row))} |")
