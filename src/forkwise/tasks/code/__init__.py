"""Programming problems, graded by running the model's program in a sandbox."""

from forkwise.tasks.code.task import CodeTask

__all__ = ["CodeTask"]
