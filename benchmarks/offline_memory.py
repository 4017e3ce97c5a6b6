"""Peak memory of `forkwise select`, at some number of prompts and at ten times that.

    python -m benchmarks.offline_memory --prompts 100

The model is tiny, so that the data is as large a part of the memory as it can be. Every candidate is selected.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from tests import tiny


def measure(model: str, prompts: int, out: Path) -> dict[str, int]:
    settings = [f"task.train_size={prompts}", "sampling.max_tokens=32", "offline.tokens=gist"]
    command = [sys.executable, "-m", "forkwise", "select", "--method", "bolt", "--task", "arithmetic", "--json"]
    command += ["--model", model, "--out", str(out), *(f"--set={setting}" for setting in settings)]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        funnel = json.load(process.stdout)
        usage = os.wait4(process.pid, 0)[2]
    return {key: funnel[key] for key in ("prompts", "responses", "tokens_generated")} | {
        "peak_mib": usage.ru_maxrss // 1024
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prompts", type=int, default=100)
    prompts = parser.parse_args().prompts
    with tempfile.TemporaryDirectory() as scratch:
        tokenizer = tiny.make_tokenizer()
        model = tiny.save(tiny.make_network("llama", tokenizer), tokenizer, Path(scratch, "model"))
        for count in (prompts, 10 * prompts):
            print(json.dumps(measure(model, count, Path(scratch, str(count)))), flush=True)


if __name__ == "__main__":
    main()
