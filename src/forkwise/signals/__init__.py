"""Where to fork: each signal scores the positions of a finished rollout."""

from forkwise.settings import Settings
from forkwise.signals.baselines import Entropy
from forkwise.signals.hindsight import Hindsight
from forkwise.signals.reflection import Reflection

SIGNALS: dict[str, type[Settings]] = {
    "hindsight": Hindsight,
    "entropy": Entropy,
    "reflection": Reflection,
}
