import json

import pytest

from forkwise.methods.registry import load_config
from tests import command


@pytest.fixture
def convert(tmp_path, monkeypatch, capsys):
    """A function that runs `forkwise convert`, and returns the job that it wrote and what it reported."""
    monkeypatch.chdir(tmp_path)

    def converted(*arguments):
        status, out, err = command.in_process(capsys, "convert", *arguments, "--json")
        assert not status, err
        report = json.loads(out)
        return load_config(report["file"], {}), report

    return converted
