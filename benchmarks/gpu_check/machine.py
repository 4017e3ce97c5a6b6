"""The facts that a reader of the report needs: the cards, and the version of everything that runs on them."""

import collections
import contextlib
import platform
import subprocess
from importlib import metadata
from pathlib import Path

import torch

_PACKAGES = ("forkwise", "torch", "triton", "transformers", "peft", "vllm", "trl")


def describe_machine():
    versions = [f"Python {platform.python_version()}"]
    for name in _PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions.append(f"{name} {metadata.version(name)}")
    commit = _first_line("git", "-C", Path(__file__).parent, "describe", "--always", "--dirty")
    return {"GPU": _cards(), "versions": ", ".join(versions), "commit": commit}


def _cards():
    if not torch.cuda.is_available():
        return "none, so no CUDA path ran"
    properties = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
    kinds = collections.Counter(
        f"{each.name} (sm_{each.major}{each.minor}, {each.total_memory / 2**30:.0f} GiB)" for each in properties
    )
    cards = ", ".join(f"{count} x {kind}" for kind, count in kinds.items())
    driver = _first_line("nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader")
    return f"{cards}, driver {driver}, CUDA {torch.version.cuda}"


def _first_line(*command):
    try:
        return subprocess.check_output(command, text=True, stderr=subprocess.DEVNULL, timeout=10).partition("\n")[0]
    except (OSError, subprocess.SubprocessError):
        return "unknown"
