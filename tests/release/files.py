"""What the tests of a release share with the script that stored its files."""

import gzip
import json
import shutil
import tomllib
from pathlib import Path

import tomli_w
from pydantic import BaseModel
from pytest import approx

HERE = Path(__file__).parent
RELEASES = {"0.1.0": HERE / "stored", "0.2.0": HERE / "stored-0.2.0"}
SHARED_INPUTS = ("base", "train.jsonl", "test.jsonl", "rewards.py")
"""Every release worked on these, and only the first one's folder holds them."""
FROZEN = tomllib.loads((HERE / "commands.toml").read_text())
SETTINGS = [line for line in (HERE / "settings.txt").read_text().splitlines() if line and not line.startswith("#")]


def copy_shared_inputs(folder):
    for name in SHARED_INPUTS:
        source = RELEASES["0.1.0"] / name
        if source.is_dir():
            shutil.copytree(source, folder / name, dirs_exist_ok=True)
        else:
            shutil.copy(source, folder / name)


def as_file(line):
    """Writes a line of `settings.txt` as a job's file."""
    Path("job.toml").write_text(tomli_w.dumps(tomllib.loads(f"job = {{{line}}}")["job"]))
    return "job.toml"


def values_of(settings):
    """Every value that a config holds, unset ones too, however it is stored. An object is given by its name."""
    if isinstance(settings, BaseModel):
        return {key: values_of(value) for key, value in settings if key != "format"}
    if isinstance(settings, dict):
        return {key: values_of(value) for key, value in settings.items()}
    if isinstance(settings, list | tuple):
        return [values_of(each) for each in settings]
    if isinstance(settings, str | int | float | None):
        return settings
    return getattr(settings, "__name__", type(settings).__name__)


def holds(new, old, tolerance=1e-3):
    """Whether a record has all that an old one has. A later version may add to it."""
    if isinstance(old, dict):
        return all(key in new and holds(new[key], value, tolerance) for key, value in old.items() if key != "format")
    if isinstance(old, list):
        return len(new) == len(old) and all(holds(*pair, tolerance) for pair in zip(new, old, strict=True))
    return new == (approx(old, rel=tolerance, abs=tolerance / 10) if isinstance(old, float) else old)


def move_pool_here():
    """A pool names its model by an absolute path. Returns its identity, as the release would have written it here."""
    plan = Path("selected/pool/pool.json")
    stored = json.loads(plan.read_text())
    stored["identity"]["model"][0] = str(Path("base").resolve())
    plan.write_text(json.dumps(stored))
    return stored["identity"]


def kill_selection():
    """Leaves `selected` as if its job had been killed before the last chunk of its pool."""
    move_pool_here()
    Path("selected/train.parquet").unlink()
    Path("selected/pool/part-000002.parquet").unlink()


def read_lines(path):
    content = Path(path).read_bytes()
    return [
        json.loads(line) for line in (gzip.decompress(content) if str(path).endswith(".gz") else content).splitlines()
    ]


def write_lines(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))


def make_unanswerable(path):
    """Every response is then wrong, so a step has no gradient whatever is sampled. The runs accept the change."""
    for inputs in Path("runs").glob("*/inputs.json"):
        inputs.unlink()
    write_lines(path, [row | {"answer": "9" * 40} for row in read_lines(path)])
