"""The `[vllm]` table."""

from forkwise.settings import Settings


class VllmSettings(Settings):
    pass
