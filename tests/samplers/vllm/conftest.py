import contextlib

import pytest

from forkwise.samplers.vllm import server
from tests.samplers.vllm.stand_in import StandIn


@pytest.fixture
def start(random_model, monkeypatch):
    """Starts a stand-in for the random Llama, or for another folder."""
    monkeypatch.setattr(server, "FIRST_PAUSE", 0.001)
    with contextlib.ExitStack() as stack:
        yield lambda folder=None, **config: stack.enter_context(
            contextlib.closing(StandIn(folder or random_model(), **config))
        )


@pytest.fixture
def stand_in(start):
    return start()
