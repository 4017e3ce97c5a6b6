"""Responses that are split into blocks, each with a reward of its own (BAE, arXiv 2602.10231)."""

from forkwise.blocks.formats import Confidence, Declared, TwoAttempts
from forkwise.settings import Settings

FORMATS: dict[str, type[Settings]] = {"declared": Declared, "confidence": Confidence, "two-attempts": TwoAttempts}
