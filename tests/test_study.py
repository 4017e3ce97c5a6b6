"""The study's configs are jobs that `forkwise compare` takes, and the manual shows what they found."""

import json

import pytest

from benchmarks.study import tables
from benchmarks.study.beds import base
from benchmarks.study.beds.errands import TURNS, Errands
from benchmarks.study.beds.slips import Slips
from forkwise import Problem, Response
from forkwise.core.scheduling import run
from forkwise.jobs.compare.plan import CompareSettings
from forkwise.methods.registry import load_config
from forkwise.runs.merging import read_toml


@pytest.mark.parametrize("method", tables.EXPERIMENTS)
def test_every_arm_is_a_job_on_problems_that_are_not_held_out(method):
    job = read_toml(tables.RESULTS.with_name(f"{method}.toml"))
    plan = CompareSettings.model_validate(job.pop("compare"))
    for arm in plan.arms:
        bed = load_config(None, job | plan.changes(arm) | plan.candidates(arm)[0]).task
    train, held_out = ({row["prompt"] for row in bed.generate(split)} for split in ("train", "eval"))
    assert (len(train), len(held_out)) == (bed.train_size, 256) and not train & held_out


def test_the_verifier_names_the_first_slip():
    assert base.worked(" a3 B9 c9 from 8") == " a3 1\n B9 1\n c9 0\n"
    row = {"prompt": " a3 b9 c9 from 8", "solution": " a3 1\n b9 0\n c9 9\n"}
    first, second, third = row["solution"].splitlines(keepends=True)
    texts = [row["solution"], first + third + second, first + second]
    verdicts = [run(Slips().verify(Problem(**row), Response(text))) for text in texts]
    assert [each.feedback for each in verdicts] == ["No line is wrong.", "Line B is wrong.", "Line C is wrong."]
    assert [each.reward for each in verdicts] == [1, 0, 0]


@pytest.mark.parametrize(("prompt", "turn"), [(" lock0 w1", 1), (" lock1 w1", 2)])
@pytest.mark.parametrize(("tool", "reward"), [("T2", 1), ("T3", 0)])
def test_only_the_tool_that_is_taken_at_the_shelf_opens_the_lock(prompt, turn, tool, reward):
    actions = ["take T2"] * TURNS
    actions[turn] = f"take {tool}"
    assert run(Errands().verify(Problem(prompt, "T2"), Response("\n".join(actions)))).reward == reward


def test_the_manual_shows_the_recorded_outcomes_and_every_gate_passed():
    assert tables.page() == tables.PAGE.read_text("utf-8")
    results = json.loads(tables.RESULTS.read_text())
    assert all(base.Gate(**gate).passed for result in results.values() for gate in result["gates"])
