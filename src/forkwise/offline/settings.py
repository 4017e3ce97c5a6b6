"""The `[offline]` and `[difficulty]` tables."""

from typing import Literal

from forkwise.settings import Settings


class OfflineSettings(Settings):
    responses: Literal["solutions"] = "solutions"
    """Which responses to train on."""


class DifficultySettings(Settings):
    pass
