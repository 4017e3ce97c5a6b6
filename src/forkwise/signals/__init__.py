"""Where to fork: each signal scores the positions of a finished rollout."""

from forkwise.settings import Settings
from forkwise.signals.baselines import Entropy, Midpoint, Random, Surprisal
from forkwise.signals.direction import Direction
from forkwise.signals.hindsight import Hindsight
from forkwise.signals.judge import Judge
from forkwise.signals.lens import Lens
from forkwise.signals.probe import Probe
from forkwise.signals.reflection import Reflection

SIGNALS: dict[str, type[Settings]] = {
    "hindsight": Hindsight,
    "probe": Probe,
    "lens": Lens,
    "direction": Direction,
    "entropy": Entropy,
    "surprisal": Surprisal,
    "reflection": Reflection,
    "judge": Judge,
    "midpoint": Midpoint,
    "random": Random,
}
