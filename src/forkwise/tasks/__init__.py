"""What is asked, and how it is verified."""

from forkwise.tasks.arithmetic import ArithmeticTask
from forkwise.tasks.base import Task
from forkwise.tasks.code import CodeTask
from forkwise.tasks.custom import CustomTask
from forkwise.tasks.math import MathTask

TASKS: dict[str, type[Task]] = {
    "custom": CustomTask,
    "math": MathTask,
    "arithmetic": ArithmeticTask,
    "code": CodeTask,
}
