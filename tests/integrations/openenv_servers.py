"""Real OpenEnv servers on loopback."""

import contextlib
import socket
import threading

import uvicorn
from fastmcp import FastMCP
from openenv.core.env_server import Action, Environment, Observation, State, create_fastapi_app
from openenv.core.env_server.mcp_environment import MCPEnvironment
from openenv.core.env_server.mcp_types import CallToolAction, CallToolObservation


class Say(Action):
    message: str


class Move(Action):
    x: int
    y: int


class Seen(Observation):
    text: str = ""


class Guessing(Environment):
    """The number is 3 more than the seed's last bit. A wrong guess costs a tenth, and the third ends the game."""

    SUPPORTS_CONCURRENT_SESSIONS = True
    state = State()

    def reset(self, seed=0, **_):
        self.number, self.turns = 3 + seed % 2, 0
        return Seen(text=f"Guess game {seed}.")

    def step(self, action, **_):
        self.turns += 1
        guess = action.message if isinstance(action, Say) else str(action.x + action.y)
        if guess == "crash":
            raise RuntimeError("it is down")
        won = guess == str(self.number)
        return Seen(text="Yes." if won else f"Not {guess}.", reward=1 if won else -0.1, done=won or self.turns == 3)


class Calculator(MCPEnvironment):
    SUPPORTS_CONCURRENT_SESSIONS = True
    state = State()

    def __init__(self):
        tools = FastMCP("calculator")

        @tools.tool
        def add(a: int, b: int) -> int:
            """Adds two numbers."""
            return a + b

        super().__init__(tools)

    def reset(self, **_):
        return Observation()

    def _step_impl(self, action, **_):
        raise NotImplementedError


GAMES = {
    "text": (Guessing, Say, Seen),
    "json": (Guessing, Move, Seen),
    "mcp": (Calculator, CallToolAction, CallToolObservation),
}


@contextlib.contextmanager
def serving(game, sessions):
    server = uvicorn.Server(
        uvicorn.Config(create_fastapi_app(*GAMES[game], max_concurrent_envs=sessions), log_level="error")
    )
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join()
