"""Takes `make gpu-check` and `make test-gpu` to a Linux machine that has no network.

    python tools/wheels.py download --python 3.12   # where there is a network: fills wheels/
    python tools/wheels.py install                  # on the machine: builds .venv-offline from wheels/

The machine must have its own torch, transformers, triton and peft, and pyarrow and scipy unless `--add` names them. The
new environment sees the packages of the Python that runs `install`, and adds only those that are missing or too old.
"""

import argparse
import re
import shutil
import site
import subprocess
import sys
import tomllib
import venv
from pathlib import Path

ROOT = Path(__file__).parents[1]
WHEELS, ENVIRONMENT = ROOT / "wheels", ROOT / ".venv-offline"

_ON_THE_MACHINE = {"torch", "transformers", "peft", "pyarrow", "scipy"}
_ON_THE_MACHINE |= {"huggingface-hub", "tokenizers", "numpy", "sympy", "mpmath"}  # Those bring these.
_LEFT_OUT = {"datasets"}
"""Only data from the Hub needs it."""
_NEWEST_GLIBC = 28
"""torch's own wheels need glibc 2.28, so the machine has at least that."""


def name_of(requirement):
    """Returns the normalised name of a requirement, or of a wheel's first field."""
    return re.match(r"[\w.-]+", requirement)[0].lower().replace("_", "-")


def requirements():
    """Returns what forkwise needs to run the checks, with what builds it."""
    metadata = tomllib.loads((ROOT / "pyproject.toml").read_text())
    needed = [each for each in metadata["project"]["dependencies"] if name_of(each) not in _LEFT_OUT]
    # hatchling asks for `editables` only once it builds.
    return [*needed, "pytest-xdist", *metadata["build-system"]["requires"], "editables"]


def download(options):
    wanted = [each for each in requirements() if name_of(each) not in _ON_THE_MACHINE]
    platforms = [f"manylinux_2_{minor}" for minor in range(_NEWEST_GLIBC, 16, -1)] + ["manylinux2014"]
    target = [f"--python-version={options.python}", *(f"--platform={each}_{options.machine}" for each in platforms)]
    command = [sys.executable, "-m", "pip", "download", "--quiet", "--only-binary=:all:", f"--dest={WHEELS}", *target]
    command.append(f"--constraint={ROOT / 'constraints.txt'}")
    shutil.rmtree(WHEELS, ignore_errors=True)
    run(*command, *wanted, "pip")
    for wheel in WHEELS.iterdir():
        if name_of(wheel.name.partition("-")[0]) in _ON_THE_MACHINE:
            wheel.unlink()
    if options.add:
        run(*command, "--no-deps", *options.add)  # Their own needs would bring in torch.
    (WHEELS / "added.txt").write_text("".join(f"{each}\n" for each in options.add))
    size = sum(each.stat().st_size for each in WHEELS.iterdir())
    print(f"{WHEELS} has {size / 2**20:.1f} MiB, for Python {options.python} on {options.machine}.")


def install(_):
    if not (pip := next(WHEELS.glob("pip-*.whl"), None)):
        sys.exit(f"{WHEELS} has no wheels. Run `make wheels` on a machine with a network, and copy the folder here.")
    venv.create(ENVIRONMENT, clear=True, symlinks=True)
    # --system-site-packages would miss torch if this Python is itself a virtual environment's.
    own = site.getsitepackages()
    if site.ENABLE_USER_SITE:
        own.insert(0, site.getusersitepackages())
    [packages] = ENVIRONMENT.glob("lib/python*/site-packages")
    (packages / "machine.pth").write_text("".join(f"import site; site.addsitedir({each!r})\n" for each in own))

    command = [ENVIRONMENT / "bin" / "python", pip / "pip", "--isolated", "install", "--quiet", "--no-index"]
    command += [f"--find-links={WHEELS}", "--no-warn-conflicts"]
    if subprocess.run([*command, *requirements(), f"--requirement={WHEELS / 'added.txt'}"]).returncode:
        arguments = "--python {}.{} --add PACKAGE".format(*sys.version_info)
        sys.exit(f'Neither {sys.executable} nor {WHEELS} has what pip names. Run `make wheels ARGS="{arguments}"`.')
    run(*command, "--no-deps", "--no-build-isolation", "--editable", ROOT)


def run(*command):
    if status := subprocess.run(command).returncode:
        sys.exit(status)  # pip has said why.


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(required=True)
    commands.add_parser("install").set_defaults(command=install)
    downloading = commands.add_parser("download")
    downloading.set_defaults(command=download)
    downloading.add_argument("--python", default="{}.{}".format(*sys.version_info), help="the machine's version")
    downloading.add_argument("--machine", default="x86_64", choices=("x86_64", "aarch64"))
    downloading.add_argument("--add", nargs="*", default=[], metavar="PACKAGE", help="more, without what they need")
    options = parser.parse_args()
    options.command(options)
