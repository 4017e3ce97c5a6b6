"""The `[offline]` and `[difficulty]` tables."""

from forkwise.settings import Settings


class OfflineSettings(Settings):
    pass


class DifficultySettings(Settings):
    pass
