"""Makes each bed's starting model, and checks its gates. It trains no arm: `forkwise compare` does.

python -m benchmarks.study
python -m forkwise compare benchmarks/study/hdl.toml --out runs/study/hdl    # and the six others
python -m benchmarks.study.tables runs/study
"""

import json
import sys
from pathlib import Path

import forkwise
from benchmarks.study import starts
from benchmarks.study.beds.base import Gate
from benchmarks.study.tables import METHODS
from forkwise.core.files import replacing
from forkwise.core.scheduling import run
from forkwise.methods.registry import load_config
from forkwise.rollouts import explorer_for
from forkwise.runs.merging import read_toml
from forkwise.training.startup import open_job

STARTS = Path("runs/study/starts")


def gates_of(job):
    config = load_config(None, job)
    if not (model := Path(config.model.name)).exists():
        with replacing(model) as partial:
            starts.teach(config.task, partial)
    with open_job(config) as loaded:
        problems = enumerate(loaded.evals[0].problems)
        explorers = [explorer_for(each, loaded.policy, loaded.grader, ("gate", index)) for index, each in problems]
        return run(config.task.gates(explorers))


def pool_gates(job):
    """Samples GIST's pool, and makes each arm's selection from it. The baselines leave out the end token too."""
    pool = forkwise.select(**job, offline={"chunk": 64, "validation": 2 / 3}, out=STARTS / "pool")
    unmasked = {"pool": str(pool.folder), "tokens": {"kind": "all", "end": False}}
    forkwise.select(offline=unmasked, out=STARTS / "pool-unmasked")
    forkwise.select(offline=unmasked | {"prompts": "all", "responses": "all"}, out=STARTS / "pool-all")
    return [
        Gate("eligible prompts, of 64", pool.funnel.eligible_prompts, low=32),
        Gate("supervised share of the correct responses' tokens", pool.funnel.supervised_share, low=0.25, high=0.4),
    ]


def teacher_gates(job):
    """Makes the teacher: the starting model, after imitating the reference solutions."""
    lessons = {"method": "sft", "problems_per_step": 32, "optim.lr": 1e-3, "steps": 64, "eval.every": 0, "seed": 2000}
    teacher = forkwise.train(**job | lessons, out=STARTS / "teacher", resume=True)
    return [
        Gate("the student's accuracy", teacher.accuracy_before["held-out"], high=0.05),
        Gate("the teacher's accuracy", teacher.accuracy_after["held-out"], low=0.95),
    ]


def main(methods):
    for method in methods:
        job = read_toml(Path(__file__).with_name(f"{method}.toml"))
        del job["compare"]
        gates = gates_of(job)
        if prepare := {"gist": pool_gates, "distill": teacher_gates}.get(method):
            gates += prepare(job)
        (STARTS / f"{method}.json").write_text(json.dumps([gate._asdict() for gate in gates]))
        for gate in gates:
            print(f"{method}: {gate.name} is {gate.value:.4g}, which {'passes' if gate.passed else 'FAILS'}")
        if not all(gate.passed for gate in gates):
            sys.exit(f"The precondition of {method} does not hold for this starting model, so don't compare on it.")


if __name__ == "__main__":
    main(sys.argv[1:] or METHODS)
