"""A real OpenEnv server, for the Python that has openenv: `openenv_server.py PORT SESSIONS`."""

import sys

import uvicorn
from openenv.core.env_server.http_server import create_fastapi_app
from openenv.core.env_server.interfaces import Environment
from openenv.core.env_server.types import Action, Observation, State


class Say(Action):
    message: str


class Heard(Observation):
    text: str


class Letters(Environment):
    """Two turns, in which low bytes score."""

    SUPPORTS_CONCURRENT_SESSIONS = True

    def reset(self, seed=None, **_):
        self.turns = 0
        return Heard(text=f"Game {seed}.")

    def step(self, action, **_):
        self.turns += 1
        reward = sum(letter < "a" for letter in action.message)
        return Heard(text=f"Turn {self.turns}.", reward=reward, done=self.turns == 2)

    @property
    def state(self):
        return State()


port, sessions = map(int, sys.argv[1:])
application = create_fastapi_app(Letters, Say, Heard, max_concurrent_envs=sessions)
uvicorn.run(application, host="127.0.0.1", port=port, log_level="error", ws_ping_interval=1, ws_ping_timeout=2)
