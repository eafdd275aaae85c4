"""A call's deadline is for the user's code, so a worker imports what headway needs before the first call."""

import pytest

from kit import models

CODE = """
import sys
def ours(): return {name for name in sys.modules if name.startswith("headway.")}
AT_IMPORT = ours()
def note(): print(sorted(ours() - AT_IMPORT), file=open("imported-late", "a"), flush=True)

def add(a, b): return note()

class Game:
    def reset(self): return "Go."
    def step(self, reply): return note(), len(reply), True

def agent(task, base_url, api_key):
    note()
    import httpx
    body = {"messages": [{"role": "user", "content": "Hi"}]}
    httpx.post(f"{base_url}/chat/completions", json=body, headers={"Authorization": f"Bearer {api_key}"}, timeout=99)
"""


@pytest.mark.parametrize(
    "settings", [{"tools": ["own.py:add"]}, {"gym": "own.py:Game"}, {"agent": "own.py:agent"}], ids=min
)
def test_no_module_of_headways_is_imported_on_a_calls_deadline(calling, settings):
    project = calling(models.call("add", a=1, b=2))
    (project.folder / "own.py").write_text(CODE)
    project.run(steps=1, episodes={"concurrency": 1}, **settings)
    assert set((project.folder / "imported-late").read_text().splitlines()) == {"[]"}
