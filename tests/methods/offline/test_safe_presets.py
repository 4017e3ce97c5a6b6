"""Run as documented, `gist` exports its best step, and `bolt` and `sft` imitate no failure."""

import json
import shutil
from collections import Counter
from datetime import date
from fractions import Fraction

import pyarrow.parquet as pq
import pytest
import torch

from forkwise import Callback, Problem, UserError, select, train
from forkwise.methods.offline.selections import Selection
from forkwise.methods.offline.validation import read_set_aside, split, write_set_aside
from forkwise.runs.folder import RunFolder
from forkwise.tasks.math.arithmetic import ArithmeticTask
from forkwise.tasks.math.task import MathTask
from tests import command, scripted


class Recording(Callback):
    def __init__(self):
        self.weights, self.trained = {}, []

    def on_step(self, run, metrics):
        for group in run.batch.samples["policy"]:
            self.trained += [run.tokenizer.decode(sample.prompt_tokens + sample.tokens) for sample in group]

    def on_evaluation(self, run, metrics):
        self.weights[run.step] = {name: each.clone() for name, each in run.model.named_parameters()}


def script_evaluations(monkeypatch, right_in):
    """A set's responses are correct only in its evaluation of this number. Returns the prompts that each set has."""
    asked, prompts = Counter(), {}

    def respond(request):
        if request.place[0] != "eval":
            return None
        name = request.place[1]
        asked[request.place] += 1
        prompts.setdefault(name, set()).add(request.prompt)
        return scripted.worked_sum(request, right=asked[request.place] - 1 == right_in.get(name))

    scripted.script(monkeypatch, respond)
    return prompts


def assert_exported(result, weights):
    exported = command.weights(result.folder / "model")
    assert all(torch.equal(exported[name], weights[name]) for name in weights)


def assert_never_trained_on(prompts, recording):
    assert prompts and recording.trained
    assert not [text for text in recording.trained for prompt in prompts if text.startswith(prompt)]


@pytest.fixture(scope="module")
def with_set_aside(sampling_job, tmp_path_factory):
    job = {key: value for key, value in sampling_job.items() if key != "offline.validation"}
    with pytest.MonkeyPatch.context() as patch:
        scripted.script(patch, lambda request: scripted.worked_sum(request, right=request.place[-1] % 2))
        return select(**job | {"data.limit": 10, "offline.samples": 4}, out=tmp_path_factory.mktemp("set-aside")).folder


@pytest.fixture
def older(selected, tmp_path):
    """A selection of format 1, which has no config of its own and no prompts set aside."""
    file = shutil.copytree(selected.folder, tmp_path / "older") / "train.parquet"
    provenance = json.loads(pq.read_metadata(file).metadata[b"forkwise"]) | {"format": 1}
    provenance.pop("config", None)
    del provenance["funnel"]["correct_tokens"], provenance["funnel"]["supervised_correct_tokens"]
    pq.write_table(pq.read_table(file).replace_schema_metadata({"forkwise": json.dumps(provenance)}), file)
    return file.parent


@pytest.fixture
def documented(taught_model, tmp_path):
    """The manual's command, which names no task."""
    return {"method": "gist", "model": taught_model, "optim.lr": 1e-3, "problems_per_step": 2, "out": tmp_path / "run"}


@pytest.mark.parametrize(("key", "best_step"), [("selection", 0), ("pool", 2)])
def test_gist_exports_the_step_that_is_best_on_the_stored_prompts(
    key, best_step, documented, with_set_aside, monkeypatch
):
    prompts, recording = script_evaluations(monkeypatch, {"set-aside": best_step}), Recording()
    offline = {key: str(with_set_aside), "correct": 1, "incorrect": 2}
    result = train(**documented, offline=offline, callbacks=[recording])
    assert list(recording.weights) == [0, 1, 2, 4, 5]
    assert_exported(result, recording.weights[best_step])
    assert_never_trained_on(prompts["set-aside"], recording)
    assert len(set(recording.trained)) >= 9 and result.accuracy_after["set-aside"] == 1


@pytest.mark.parametrize(
    ("settings", "best_step"), [({}, 1), ({"eval.patience": 3, "eval.every": 1}, 1), ({"eval.metric": "accuracy"}, 2)]
)
def test_the_jobs_own_sets_choose_only_if_it_names_a_metric(settings, best_step, job, with_set_aside, monkeypatch):
    script_evaluations(monkeypatch, {"set-aside": 1, "held-out": 2})
    recording, offline = Recording(), {"selection": str(with_set_aside)}
    result = train(**job | settings, method="gist", offline=offline, callbacks=[recording])
    assert_exported(result, recording.weights[best_step])


def test_an_older_selection_gives_up_prompts_of_its_own(documented, older, monkeypatch):
    prompts, recording = script_evaluations(monkeypatch, {"set-aside": 1}), Recording()
    result = train(**documented, offline={"selection": str(older)}, callbacks=[recording])
    assert_exported(result, recording.weights[1])
    assert_never_trained_on(prompts["set-aside"], recording)


def needs_the_solution(response, problem):
    return float(bool(problem.solution) and response.text.startswith(problem.solution))


def test_prompts_that_were_given_up_are_never_graded_without_their_columns(documented, older):
    job = documented | {"steps": 1, "offline.selection": str(older), "reward": needs_the_solution}
    with pytest.raises(UserError, match="Add the --data"):
        train(**job)
    rows = ArithmeticTask(digits=1, depth=2, train_size=12).generate("train")
    assert train(**job, data=rows).accuracy_after.keys() == {"set-aside"}


def test_a_problem_is_stored_as_it_is_or_not_at_all(tmp_path):
    whole = Problem([{"role": "user", "content": "?"}], {"tests": [10**5000]}, "So.", {"a": [0.1]}, "row 1", 1, ("x",))
    dated, odd = Problem("!", "1", columns={"a": 1, "day": date(2020, 1, 1)}), Problem("?", Fraction(1, 3))
    write_set_aside(Selection(tmp_path), [whole, dated, odd])
    assert read_set_aside(Selection(tmp_path)) == [whole, Problem("!", "1", columns={"a": 1})]


@pytest.mark.parametrize(("prompts", "held"), [(1, 0), (4, 0), (40, 4), (9000, 500)])
def test_a_tenth_is_set_aside_up_to_the_papers_number(prompts, held):
    rest, set_aside = split([Problem(str(index)) for index in range(prompts)], 0.1, MathTask())
    assert (len(rest), len(set_aside)) == (prompts - held, held)


def tokens_trained(result):
    return sum(line.get("tokens_trained", 0) for line in RunFolder(result.folder).metrics())


@pytest.fixture(scope="module")
def half_solved(sampling_job, tmp_path_factory):
    """All the candidates of four prompts, two of which have one correct response on each side."""
    job = sampling_job | {"method": "bolt", "data.limit": 4, "offline.samples": 2, "offline.prompts": "all"}

    def respond(request):
        _, problem, _, sample = request.place
        return scripted.worked_sum(request, right=problem % 2 and sample == 0)

    with pytest.MonkeyPatch.context() as patch:
        scripted.script(patch, respond)
        return select(**job, out=tmp_path_factory.mktemp("half-solved")).folder


@pytest.mark.parametrize("key", ["pool", "selection"])
@pytest.mark.parametrize(
    ("method", "is_kept"), [("bolt", lambda row: row["problem"] % 2), ("sft", lambda row: row["correct"])]
)
def test_a_wrong_response_is_imitated_only_beside_a_right_one_that_outweighs_it(method, is_kept, key, job, half_solved):
    rows = pq.read_table(half_solved / "train.parquet").to_pylist()
    result = train(**job | {"task": None, "steps": 1}, method=method, offline={key: str(half_solved)})
    assert len(rows) == 16
    assert tokens_trained(result) == sum(len(row["tokens"]) for row in rows if is_kept(row))
