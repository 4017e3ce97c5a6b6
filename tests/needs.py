"""What a test does when a program or a package that it needs is not there."""

import os

import pytest


def missing(reason):
    """Skips the test, but fails it in CI, which installs everything."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
