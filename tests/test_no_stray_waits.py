"""Only runtime/waiting.py may block: any other wait would have no deadline and no name."""

import ast
from pathlib import Path

import pytest

import headway

SOURCE = Path(headway.__file__).parent
FUNCTIONS = {
    *("input", "time.sleep", "select.select", "select.poll", "signal.pause", "signal.sigwait"),
    *("os.wait", "os.waitid", "os.system", "os.popen", "socket.create_connection", "urllib.request.urlopen"),
    *(f"asyncio.{name}" for name in ("sleep", "gather", "wait_for", "run", "to_thread", "as_completed", "TaskGroup")),
    *(f"subprocess.{name}" for name in ("run", "call", "check_call", "check_output", "getoutput")),
    *(f"{client}.{verb}" for client in ("httpx", "requests", "ray") for verb in ("get", "post", "request")),
}
METHODS = {
    *("wait", "wait_for", "acquire", "communicate", "accept", "connect", "sendall", "recv_bytes", "barrier"),
    *("run_until_complete", "run_forever", "run_in_executor", "serve_forever"),
}
METHODS_WITHOUT_ARGUMENTS = {"join", "get"}  # unlike str.join and dict.get
FLAGS = {"recv": "MSG_DONTWAIT", "waitpid": "WNOHANG"}  # these block unless given the flag
PRIMITIVE = "headway.runtime.waiting"
BOUNDING = (f"{PRIMITIVE}.wait", f"{PRIMITIVE}.follow")


def stray_waits(source):
    tree, names = ast.parse(source), {}
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            names |= {alias.asname or alias.name: prefix + alias.name for alias in node.names}
        for child in ast.iter_child_nodes(node):
            child.parent = node

    def full_name(call):
        head, dot, rest = ast.unparse(call.func).partition(".")
        return names.get(head, head) + dot + rest

    def handed_to_the_primitive(node):
        if isinstance(node.parent, ast.Assign):
            target = ast.unparse(node.parent.targets[0])
            uses = [use for use in ast.walk(node.parent.parent) if isinstance(use, ast.Name) and use.id == target]
            return any(isinstance(use.ctx, ast.Load) and handed_to_the_primitive(use) for use in uses)
        return isinstance(node.parent, ast.Call) and full_name(node.parent) in BOUNDING

    def stray(node):
        if isinstance(node, ast.Await):  # of a bare future or task
            return not isinstance(node.value, ast.Call)
        if not isinstance(node, ast.Call) or (name := full_name(node)).startswith(PRIMITIVE):
            return False
        method = name.rpartition(".")[2] if isinstance(node.func, ast.Attribute) else ""
        blocks = (
            name in FUNCTIONS
            or method in METHODS
            or (method in METHODS_WITHOUT_ARGUMENTS and not node.args)
            or (method in FLAGS and FLAGS[method] not in ast.unparse(node))
            or (method == "result" and bool(node.args or node.keywords))
            or name.startswith(("concurrent.futures.", "multiprocessing.", "queue."))
        )
        return blocks and not handed_to_the_primitive(node)

    return [f"line {node.lineno}: {ast.unparse(node)}" for node in ast.walk(tree) if stray(node)]


def test_the_source_blocks_only_through_the_primitive():
    paths = [path for path in SOURCE.rglob("*.py") if path != SOURCE / "runtime" / "waiting.py"]
    assert len(paths) > 50
    assert not {str(path): found for path in paths if (found := stray_waits(path.read_text()))}


@pytest.mark.parametrize(
    "source",
    [
        "import time\ntime.sleep(1)",
        "from time import sleep as nap\nnap(1)",
        "import subprocess\nsubprocess.run(['x'])",
        "thread.join()",
        "jobs.get()",
        "event.wait(5)",
        "connection.recv(10)",
        "import os\nos.waitpid(1, 0)",
        "async def f():\n    await future",
        "import asyncio\nasync def f():\n    both = asyncio.wait([a])\n    print(both)",
        "from concurrent.futures import ThreadPoolExecutor\nThreadPoolExecutor()",
    ],
)
def test_a_new_blocking_call_is_caught(source):
    assert stray_waits(source)
