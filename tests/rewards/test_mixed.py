"""In a mixed task, each row is read, prompted, graded and reported as in a job with its task alone."""

import shutil
from pathlib import Path

import pytest

import forkwise
from forkwise.analysis.report.history import History
from forkwise.analysis.report.series import experiments_of, series_of
from forkwise.core.credentials import references_in, without_secrets
from forkwise.core.settings import stored
from forkwise.jobs.dry_run import dry_run
from forkwise.jobs.inspection import grade
from forkwise.methods.registry import load_config
from forkwise.rewards.grader import Grader
from forkwise.rewards.mixed import grader_for
from forkwise.runs.folder import RunFolder
from forkwise.tasks.base import CustomTask
from forkwise.training.startup import load_problems
from tests import quick, scripted
from tests.tasks.code.conftest import sandbox_works  # noqa: F401

TASKS = {"gsm8k": "math", "mbpp": "code", "arc": "choice"}
TALLY = {"kind": "agent", "environment": "tests.episodic:Tally", "turn_tokens": 2, "max_turns": 2}


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def rows_of(*numbers, column="data_source"):
    """Each task's rows have other columns."""
    return [
        row
        for n in numbers
        for row in (
            {column: "gsm8k", "question": f"What is {n} + 2?", "answer": f"#### {n + 2}"},
            {column: "mbpp", "text": f"Write f, which adds {n}.", "test_list": [f"assert f(1) == {n + 1}"]},
            {column: "arc", "question": f"Which is {n}?", "choices": ["none", str(n)], "answerKey": "B"},
        )
    ]


def mixed(**tasks):
    return {"kind": "mixed", "tasks": tasks}


def problems_of(**settings):
    return load_problems(load_config(None, settings))


def respond(request):
    """It is always right at code, right half the time at math, and never at multiple choice."""
    number = int(next(word for word in request.prompt.replace(".", " ").replace("?", " ").split() if word.isdigit()))
    if "Write f" in request.prompt:
        return f"```python\ndef f(x): return x + {number}\n```"
    return "\\boxed{A}" if "Which" in request.prompt else f"\\boxed{{{number + 2 + request.place[-1] % 2}}}"


def length(response, problem):
    return len(response.text) / 100


def is_short(response, problem, limit=3):
    return float(len(response.text) < limit)


@pytest.mark.slow
@pytest.mark.usefixtures("sandbox_works")
def test_one_file_of_math_code_and_multiple_choice_trains_with_three_accuracies(quick_job, monkeypatch):
    scripted.script(monkeypatch, respond)
    job = quick_job | {"task": mixed(**TASKS), "reward": None, "steps": 1, "problems_per_step": 3, "eval.samples": 2}
    job |= {"data": quick.write_rows(Path("train.jsonl"), rows_of(1)), "sampling.max_tokens": 60}
    result = forkwise.train(**job, eval_data=quick.write_rows(Path("test.jsonl"), rows_of(5)))
    expected = {"gsm8k": 0.5, "mbpp": 1, "arc": 0}
    assert result.accuracy_after == {f"test/{name}": accuracy for name, accuracy in expected.items()}
    [series] = series_of(experiments_of([History.read(result.folder, "run")]))
    assert {name: series["metrics"][f"accuracy/{name}"]["mean"][0] for name in TASKS} == expected
    assert {name: curve["mean"][-1] for name, curve in series["accuracy"].items()} == result.accuracy_after
    again = forkwise.evaluate(model=result.folder, data="test.jsonl")
    assert {name: each["accuracy"] for name, each in again.sets.items()} == result.accuracy_after


def test_rows_are_read_as_their_own_task_reads_them_and_keep_their_order():
    rows = rows_of(1, 2, 3)
    train, _ = problems_of(task=mixed(**TASKS), data=rows)
    assert [problem.origin for problem in train.problems] == [f"<9 rows in memory>, row {n}" for n in range(1, 10)]
    for first, (name, kind) in enumerate(TASKS.items()):
        alone, _ = problems_of(task=kind, data=[row for row in rows if row["data_source"] == name])
        found = train.problems[first::3]
        assert [(each.prompt, each.answer) for each in found] == [(each.prompt, each.answer) for each in alone.problems]


def test_a_file_without_the_column_has_the_task_of_its_name():
    files = [
        quick.write_rows(Path(f"{name}.jsonl"), [row for row in rows_of(*range(9), column="x") if row["x"] == name])
        for name in ("gsm8k", "arc")
    ]
    train, evals = problems_of(**{"task": mixed(**TASKS), "data.train": files, "data.held_out": 0.5})
    assert [each.name for each in evals] == ["held-out/gsm8k", "held-out/arc"]
    assert all(bool(each.choices) == (each.columns["data_source"] == "arc") for each in train.problems)


def test_tasks_that_make_their_problems_need_no_data():
    sizes = {"kind": "arithmetic", "train_size": 4, "eval_size": 2}
    train, evals = problems_of(task=mixed(easy=sizes | {"digits": 1}, hard=sizes | {"digits": 4}))
    assert len(train.problems) == 8
    assert {each.name: len(each.problems) for each in evals} == {"held-out/easy": 2, "held-out/hard": 2}


def test_each_entry_has_its_own_rewards_and_meaning_of_correct():
    own = {"functions": [length, {"function": is_short, "kwargs": {"limit": 50}}], "correct": "is_short"}
    task = mixed(shared="math", own={"kind": "math", "reward": own}, bare={"reward": is_short}) | {"column": "a.b"}
    rows = [{"a": {"b": name}, "prompt": "1 + 1?", "answer": "2", "reply": "\\boxed{33}"} for name in task["tasks"]]
    verdicts = [each.verdict for each in grade({"task": task, "data": rows, "reward": length}, "reply")]
    assert [(each.reward, each.correct) for each in verdicts] == [(0.1, False), (1.1, True), (0, False)]


@pytest.mark.parametrize("method", ["belief-shift", pytest.param("bae", marks=pytest.mark.slow)])
def test_episodes_and_plain_responses_are_sampled_in_their_own_ways(quick_job, method):
    class Check(forkwise.Callback):
        def on_step(self, run, metrics):
            for group in run.batch.credited:
                seen.add((group.problem.columns["data_source"], group.members[0].written.all()))

    rows = [{"data_source": "game", "prompt": "Play."}, {"data_source": "sum", "prompt": "1 + 1?", "answer": 2}]
    job = quick_job | {"task": mixed(game=TALLY, sum="math"), "data": rows, "method": method, "steps": 1}
    job |= {"problems_per_step": 2, "sampling.max_tokens": 60, "filter.drop_uniform": False}
    if method == "belief-shift":
        job |= {"rollout.group_size": None, "rollout.roots": 1, "rollout.continuations": [1]}
    seen = set()
    forkwise.train(**job, callbacks=[Check()])
    assert seen == {("game", False), ("sum", True)}


def down(response, problem):
    raise ConnectionError("no judge")


@pytest.mark.slow
def test_one_tasks_dead_grader_stops_the_job_and_is_named(quick_job):
    task = mixed(fine={"reward": length}, judged={"reward": [{"function": down, "retries": 1, "backoff": 0}]})
    rows = [{"data_source": name, "prompt": f"{name} {n}"} for name in task["tasks"] for n in range(8)]
    job = quick_job | {"task": task, "data": rows, "reward": None, "steps": 3, "problems_per_step": 16}
    with pytest.raises(forkwise.UserError, match=r"keeps failing: 100% .* task\.tasks\.judged .*no judge"):
        forkwise.train(**job)
    assert RunFolder(job["out"]).checkpoint_steps() == [1]
    job = {key: job[key] for key in ("model", "model.fast_paths", "task", "sampling.max_tokens")}
    rows = [{"data_source": name, "prompt": f"{name} {n}"} for n in range(24) for name in task["tasks"]]
    with pytest.raises(forkwise.UserError, match=r"keeps failing: 100% .* task\.tasks\.judged"):
        forkwise.select(**job, data=rows, out="selected", offline={"samples": 4, "chunk": 8})


def test_a_task_must_fail_on_16_problems_in_a_row_and_in_several_batches():
    config = load_config(None, {"task": mixed(gsm8k="math", arc="choice"), "data": rows_of(1)[::2]})
    grader, (large, small) = grader_for(config.task, config.reward, Grader), load_problems(config)[0].problems
    for shares in [[1] * 40, [0.5], *[[1], []] * 15]:
        grader.stop_if_a_task_fails([(large, 0), *((small, share) for share in shares)])
    with pytest.raises(forkwise.UserError, match=r"task\.tasks\.arc"):
        grader.stop_if_a_task_fails([(large, 0), (small, 1)])


def test_a_rollout_may_restart_only_if_every_tasks_may():
    class Irreversible(CustomTask):
        def can_restart(self):
            return False

    tasks = [load_config(None, {"task": mixed(a="math", b=other)}).task for other in ("choice", Irreversible())]
    assert [task.can_restart() for task in tasks] == [True, False]


def test_the_config_is_stored_as_it_is_written_and_keeps_its_references(monkeypatch):
    monkeypatch.setenv("NOTE", "Be brief.")
    reward = {"functions": [{"function": f"{__name__}:is_short", "kwargs": {"limit": {"env": "NOTE"}}}]}
    given = {"task": mixed(a={"kind": "math", "instruction": {"env": "NOTE"}, "reward": reward}, b="code", c="code")}
    config = load_config(None, given)
    assert config.task.by_name["a"].instruction == "Be brief." and "Be brief" not in str(stored(config))
    assert config.task.by_name["b"] is config.task.by_name["c"]  # So they share their sandboxes.
    (folder := RunFolder(Path())).write_config(config)
    for flags in ({}, given):
        assert stored(load_config(None, flags, base=folder.inheritable_config())) == stored(config)


@pytest.mark.parametrize("name", ["api_key", "token", "web.auth", "http-headers"])
def test_an_entrys_name_is_no_secret_but_a_key_within_it_is(name):
    reward = [{"function": f"{__name__}:is_short", "kwargs": {"limit": "abc"}}]
    tables = [stored(load_config(None, {"task": mixed(**{each: {"reward": reward}})})) for each in (name, "plain")]
    assert tables[0]["task"]["tasks"][name] == tables[1]["task"]["tasks"]["plain"]
    flags = {"task.tasks.token.kind": "math", "compare": {"arms": {name: {"method": "hdl"}}}}
    assert without_secrets(flags) == flags
    table = {"task": mixed(**{name: {"kind": "openenv", "kwargs": {"token": "x"}}})}
    assert [place for place, _ in references_in(without_secrets(table))] == [("task", "tasks", name, "kwargs", "token")]


def test_a_resume_may_change_how_an_entrys_reward_is_called_but_not_its_weight():
    def config(**keys):
        return load_config(None, {"task": mixed(a="math", b={"reward": [{"function": f"{__name__}:length", **keys}]})})

    (folder := RunFolder(Path())).write_config(config())
    Path("checkpoints/step-000001").mkdir(parents=True)
    folder.check_resumable(config(timeout=99, retries=2))
    with pytest.raises(forkwise.UserError, match=r"Can't resume .* task\.tasks\.b\.reward\.functions"):
        folder.check_resumable(config(weight=2))


@pytest.mark.parametrize(
    ("name", "entry", "named"),
    [
        ("a", {"kind": "code", "sandbox": "none"}, "task.tasks.a.sandbox"),
        ("a", {"reward": f"{__name__}:length"}, "task.tasks.a.reward.functions.function"),
        ("instruction", TALLY, "task.tasks.instruction.environment"),
        ("a", {"kind": "math", "instruction": "Answer: like this."}, None),
    ],
)
def test_an_entry_in_someone_elses_run_runs_no_code(name, entry, named):
    Path("own").mkdir()
    RunFolder(Path("own")).write_config(load_config(None, {"task": mixed(**{name: entry})}))
    theirs = RunFolder(Path(shutil.copytree("own", "theirs"))).inheritable_config()
    if named:
        with pytest.raises(forkwise.UserError, match=named):
            load_config(None, {}, base=theirs)
    else:
        assert load_config(None, {}, base=theirs).task.by_name[name].instruction == entry["instruction"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"data": rows_of(1)}, "No task claims 1 of the rows, the first at <3 rows in memory>, row 2.*'mbpp'"),
        ({"eval_data": [*rows_of(2)[:1], {"question": "Why?"}]}, "No task claims 1 of the rows.*row 2"),
        ({"data": quick.ROWS}, "has no column 'data_source'"),
        ({"task": mixed(gsm8k="math", arc={})}, "In task.tasks.arc: Nothing can judge"),
        ({"task": mixed(gsm8k="math", arc={"reward": lambda completions, absent: 0})}, "absent"),
        ({"task": mixed(gsm8k="math", arc="chioce")}, "task.tasks.arc.*Did you mean 'choice'"),
        ({"task": mixed(a={"kind": "program", "command": ["agent"]})}, "neither a program"),
        ({"task": mixed()}, "task.tasks.*at least 1"),
    ],
)
def test_a_mistake_stops_the_job_before_it_starts(quick_job, changes, message):
    job = quick_job | {"task": mixed(gsm8k="math", arc="choice"), "data": rows_of(1)[::2], "reward": None}
    with pytest.raises(forkwise.UserError, match=message):
        dry_run(None, job | changes)
