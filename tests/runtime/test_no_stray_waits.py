"""Only runtime/waiting.py may block: any other wait would have no deadline and no name."""

import ast
import functools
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
REQUESTS = {"get", "post", "put", "delete", "request", "send", "stream", "read"}  # a library's, unless on `self`
# The functions that may await a library or lift a deadline, each with what bounds it instead.
BOUNDED_ELSEWHERE = {
    "doctor/watch.py:follow": "it is the whole job, whose silences are timed",
    "runtime/supervision/caller.py:run": "it is the whole run, whose every piece of work has a ceiling",
    "runtime/supervision/caller.py:_answer": "the controller times its question",
    "runtime/process/worker.py:serve": "a worker with no request holds nothing up",
    "api/streams.py:_serve": "a thread with no request holds nothing up",
    "runtime/process/worker.py:beat": "it only sends the pulse",
    "runtime/supervision/notify.py:send": "it is handed to `wait`",
    "inference/vllm/client.py:_stream": "it is handed to `wait`",
    "inference/vllm/server.py:start": "the server is timed by the tokens that it produces",
    "data/pictures.py:_get": "it is handed to `wait`",
    "rewards/judge/client.py:_post": "it is handed to `wait`",
    "agents/agent_calls.py:_play": "the controller times the episode, and has it cancelled",
    "agents/gyms/openenv.py:_get_schema": "it is handed to `wait`",
    "agents/own_agent.py:speak": "the agent's clock stops while the sampler's runs",
    **dict.fromkeys(
        [f"agents/mcp_worker.py:{name}" for name in ("_connected", "_list", "_call")],
        "the controller times the request, and kills this process",
    ),
    "controller/commands/train.py:train": "what it enters is headway's own",
    "controller/main.py:_carry_out": "each command is headway's own",
}


@functools.cache
def own_names():
    """Return the names of headway's functions that can be awaited or entered. Their bodies are checked in turn."""
    nodes = [node for path in SOURCE.rglob("*.py") for node in ast.walk(ast.parse(path.read_text()))]
    return {
        node.name
        for node in nodes
        if isinstance(node, ast.AsyncFunctionDef)
        or (isinstance(node, ast.FunctionDef) and node.returns and "AsyncContext" in ast.unparse(node.returns))
    }


def awaited(node):
    """Return the calls that a statement or expression waits on."""
    if isinstance(node, ast.AsyncWith):
        values = [item.context_expr for item in node.items]
    else:
        values = [node.iter] if isinstance(node, ast.AsyncFor) else [node.value] if isinstance(node, ast.Await) else []
    branches = [
        x for value in values for x in ([value.body, value.orelse] if isinstance(value, ast.IfExp) else [value])
    ]
    return [value for value in branches if isinstance(value, ast.Call)]


def is_a_librarys(call):
    owner, _, name = ast.unparse(call.func).rpartition(".")
    if not owner or owner in ("self", "contextlib"):
        return False
    return name in REQUESTS or name not in own_names()


def never_ends(node):
    """Return whether the node renews a deadline by the clock alone, or sets an infinite one."""
    if isinstance(node, ast.keyword) and node.arg == "moved":
        return ast.unparse(node.value).removeprefix("lambda: ").removesuffix("()").rpartition(".")[2] == "now"
    if isinstance(node, ast.keyword) and node.arg in ("seconds", "ceiling"):
        return "inf" in ast.unparse(node.value).replace("'", ".").split(".")
    name = ast.unparse(node.func).rpartition(".")[2] if isinstance(node, ast.Call) else ""
    return name == "stand_by" or (name == "allow" and "math.inf" in ast.unparse(node))


def function_of(node):
    while node and not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
        node = getattr(node, "parent", None)
    return node.name if node else ""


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

    def from_an_import(call):
        return any(name.partition(".")[0] == ast.unparse(call.func).partition(".")[0] for name in names)

    def handed_to_the_primitive(node):
        if isinstance(node.parent, ast.Assign):
            target = ast.unparse(node.parent.targets[0])
            uses = [use for use in ast.walk(node.parent.parent) if isinstance(use, ast.Name) and use.id == target]
            return any(isinstance(use.ctx, ast.Load) and handed_to_the_primitive(use) for use in uses)
        return isinstance(node.parent, ast.Call) and full_name(node.parent) in BOUNDING

    def stray(node):
        if never_ends(node) or any(map(is_a_librarys, awaited(node))):
            return True
        if isinstance(node, ast.Await):  # of a bare future or task
            return not awaited(node)
        if not isinstance(node, ast.Call) or (name := full_name(node)).startswith(PRIMITIVE):
            return False
        method = name.rpartition(".")[2] if isinstance(node.func, ast.Attribute) else ""
        blocks = (
            name in FUNCTIONS
            or method in METHODS
            or (method in METHODS_WITHOUT_ARGUMENTS and not node.args)
            or (method in FLAGS and FLAGS[method] not in ast.unparse(node))
            or (method == "result" and bool(node.args or node.keywords))
            or (name.startswith(("concurrent.futures.", "multiprocessing.", "queue.")) and from_an_import(node))
        )
        return blocks and not handed_to_the_primitive(node)

    return {function_of(node): ast.unparse(node)[:80] for node in ast.walk(tree) if stray(node)}


def test_the_source_blocks_only_through_the_primitive():
    paths = [path for path in SOURCE.rglob("*.py") if path != SOURCE / "runtime" / "waiting.py"]
    assert len(paths) > 50
    found = {
        f"{path.relative_to(SOURCE)}:{function}": line
        for path in paths
        for function, line in stray_waits(path.read_text()).items()
    }
    assert {place: line for place, line in found.items() if place not in BOUNDED_ELSEWHERE} == {}
    assert BOUNDED_ELSEWHERE.keys() <= found.keys()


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
        "async def f():\n    await client.post(url)",
        "async def f():\n    await session.call_tool(name)",
        "async def f():\n    async with client.stream('GET', url): pass",
        "async def f():\n    async for line in response.aiter_lines(): pass",
        "wait(work, seconds=5, moved=now)",
        "wait(work, seconds=5, moved=lambda: waiting.now())",
        "wait(work, seconds=math.inf)",
        "wait(work, seconds=5, moved=moved, ceiling=float('inf'))",
        "stand_by(ready)",
        "import asyncio\nasync def f():\n    both = asyncio.wait([a])\n    print(both)",
        "from concurrent.futures import ThreadPoolExecutor\nThreadPoolExecutor()",
    ],
)
def test_a_new_blocking_call_is_caught(source):
    assert stray_waits(source)
