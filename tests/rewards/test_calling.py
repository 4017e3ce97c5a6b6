"""Deadlines, retries, threads and caps. A call here returns at once or never, so no test depends on its speed."""

import asyncio
import contextlib
import itertools
import logging
import multiprocessing
import os
import queue
import random
import re
import signal
import socket
import subprocess
import sys
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from forkwise.core import interrupts, metrics, user_code
from forkwise.core.errors import UserError
from forkwise.core.scheduling import Batcher, gather, run
from forkwise.core.types import Problem, Response, Verdict
from forkwise.rewards import calling
from forkwise.rewards.grader import Grader, GradingSettings
from forkwise.tasks.base import CustomTask, Task

PROBLEM = Problem("1+1?", "2", origin="a.jsonl, row 4")
NEVER_REACHED = 600

each_form = pytest.mark.parametrize("form", ["forkwise", "trl", "verl"])
each_place = pytest.mark.parametrize("place", ["main", "thread", "loop"])


class Right(Task):
    async def verify(self, problem, response):
        return Verdict(True, 1.0)


def judge(body, place, form="forkwise", **keys):
    """Returns the table of a reward that scores a text as `body(text)`. On the loop, `body` may be async."""

    def text_in(args, kwargs):
        return args[0].text if args else kwargs["completions"][0] if form == "trl" else kwargs["solution_str"]

    def plain(*args, **kwargs):
        score = body(text_in(args, kwargs))
        return [score] if form == "trl" else score

    async def concurrent(*args, **kwargs):
        score = body(text_in(args, kwargs))
        score = await score if asyncio.iscoroutine(score) else score
        return [score] if form == "trl" else score

    function = concurrent if place == "loop" else plain
    return {"function": function, "name": "judge", "form": form, "threaded": place == "thread", "backoff": 0} | keys


def grader(*functions):
    return Grader(Right(), GradingSettings(functions=functions))


def grade(grader, *texts):
    """Grades each text as a group of its own."""
    return [verdict for [verdict] in run(gather(grader.grade(PROBLEM, [Response(text)]) for text in texts))]


@pytest.fixture
def release():
    """The event that hung calls wait for."""
    yield (event := threading.Event())
    event.set()


@pytest.fixture
def hang(place, release):
    async def on_the_loop(text):
        await asyncio.Event().wait()

    return on_the_loop if place == "loop" else lambda text: release.wait()


@each_form
@each_place
def test_a_call_that_times_out_is_a_failed_grade_and_frees_its_slot(place, form, hang, caplog):
    grading = grader(judge(hang, place, form, timeout=0.01, concurrency=1))
    verdicts = grade(grading, "a", "b", "c")
    assert {(each.reward, each.error) for each in verdicts} == {
        (None, "The reward 'judge' timed out on a.jsonl, row 4 after 0.01 s.")
    }
    assert grading.missing.count(verdicts) == {"missing/task": 0, "missing/judge": 0, "failed/judge": 3}
    assert caplog.text.count("counted, as failed/judge") == 1
    assert caplog.text.count("A thread can't be stopped") == (place == "thread")


@each_form
@each_place
def test_a_call_in_time_runs_where_it_should(place, form):
    def where(text):
        return ["MainThread", "forkwise-reward", "forkwise-rollouts"].index(threading.current_thread().name)

    [verdict] = grade(grader(judge(where, place, form, timeout=NEVER_REACHED, retries=1)), "a")
    score = ["main", "thread", "loop"].index(place)
    assert (verdict.reward, verdict.components) == (1 + score, {"task": 1, "judge": score, "judge/call_failed": 0})


@pytest.mark.parametrize("place", ["main", "loop"])
def test_a_bare_except_never_turns_a_timeout_into_a_score(place, hang):
    def plain(text):
        for _ in range(3):
            with contextlib.suppress(BaseException):
                hang(text)
        return 0

    async def concurrent(text):
        with contextlib.suppress(BaseException):
            await hang(text)
        return 0

    [verdict] = grade(grader(judge(plain if place == "main" else concurrent, place, timeout=0.01)), "a")
    assert verdict.reward is None


def test_a_timeout_ends_an_endless_loop_and_leaves_signals_as_they_were():
    def endless(text):
        while True:
            pass

    before = [signal.getsignal(number) for number in (signal.SIGURG, signal.SIGALRM)]
    assert grade(grader(judge(endless, "main", timeout=0.01)), "a")[0].reward is None
    assert [signal.getsignal(number) for number in (signal.SIGURG, signal.SIGALRM)] == before


def test_a_timeout_ends_a_call_that_holds_the_gil():
    def backtracks(text):
        return bool(re.match("(a+)+$", text))

    verdicts = grade(grader(judge(backtracks, "main", timeout=0.2)), "a" * 60 + "!", "a")
    assert [each.reward for each in verdicts] == [None, 2]
    assert signal.getitimer(signal.ITIMER_VIRTUAL) == (0, 0)


def test_a_function_that_always_hangs_stops_the_job_before_every_call_has_timed_out():
    calls = []

    async def hangs(text):
        calls.append(text)
        await asyncio.Event().wait()

    grading = grader(judge(hangs, "loop", timeout=0.05, concurrency=16))
    with pytest.raises(UserError, match="64 calls in a row timed out"):
        run(gather(grading.grade(Problem("?", origin=f"row {row}"), [Response("a")] * 8) for row in range(64)))
    assert len(calls) < 128


@each_place
def test_a_cancelled_error_is_an_exception_like_any_other(place):
    def cancelled(text):
        raise asyncio.CancelledError

    with pytest.raises(UserError, match="'judge' raised CancelledError"):
        grade(grader(judge(cancelled, place)), "a")
    assert "CancelledError" in grade(grader(judge(cancelled, place, retries=1)), "a")[0].error


def test_a_function_that_cancels_its_own_task_is_named():
    async def cancels(text):
        asyncio.current_task().cancel()
        await asyncio.sleep(0)

    with pytest.raises(UserError, match="'judge' raised CancelledError"):
        grade(grader(judge(cancels, "loop")), "a")


@each_place
@pytest.mark.parametrize(("leave", "status"), [(lambda: sys.exit(3), 3), (lambda: 1 / 0, 1), (lambda: None, 0)])
def test_a_forked_child_ends_when_it_leaves_the_function(place, leave, status):
    def forks(text):
        if not (child := os.fork()):
            return leave()
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])

    assert grade(grader(judge(forks, place, timeout=60)), "a")[0].components["judge"] == status


@each_place
def test_ending_a_child_is_no_signal_to_the_job(place):
    def ends_a_child(text):
        child = multiprocessing.get_context("fork").Process(target=signal.pause)
        child.start()
        child.terminate()
        child.join()
        return child.exitcode

    reader, writer = socket.socketpair()  # As under torchrun, where what is written here stops every rank.
    with reader, writer, interrupts.handled():
        writer.setblocking(False)
        previous = signal.set_wakeup_fd(writer.fileno())
        [verdict] = grade(grader(judge(ends_a_child, place, timeout=60)), "a")
        signal.set_wakeup_fd(previous)
        writer.send(b"\0")
        assert signal.SIGTERM not in reader.recv(4096)
    assert verdict.components["judge"] == -signal.SIGTERM


def test_a_function_with_a_timeout_can_still_use_an_alarm(release):
    def own_timeout(text):
        previous = signal.signal(signal.SIGALRM, lambda *_: 1 / 0)
        try:
            signal.setitimer(signal.ITIMER_REAL, 0.01)
            release.wait()
        except ZeroDivisionError:
            return 2
        finally:
            signal.signal(signal.SIGALRM, previous)

    assert grade(grader(judge(own_timeout, "main", timeout=NEVER_REACHED)), "a")[0].reward == 3


def test_a_job_off_the_main_thread_is_told_that_a_timeout_needs_threads():
    with ThreadPoolExecutor(1) as pool, pytest.raises(UserError, match=r"'judge' has a timeout.*`threaded = true`"):
        pool.submit(grade, grader(judge(len, "main", timeout=1)), "a").result()


def test_a_callable_object_that_is_async_has_a_timeout():
    class Judge:
        async def __call__(self, response, problem):
            await asyncio.Event().wait()

    assert "timed out" in grade(grader({"function": Judge(), "timeout": 0.01}), "a")[0].error


@pytest.mark.parametrize("place", ["thread"])
def test_abandoned_threads_cannot_pile_up(place, hang, monkeypatch):
    monkeypatch.setattr(calling, "_MAX_ABANDONED_THREADS", 3)
    with pytest.raises(UserError, match="'judge' has 3 calls that timed out and are still running"):
        grade(grader(judge(hang, place, timeout=0.01, concurrency=1)), *"abcd")


@each_form
@each_place
def test_a_response_fails_only_if_every_attempt_does(place, form, caplog):
    rng, attempts = random.Random(f"{place} {form}"), Counter()
    retries, errors = rng.randint(1, 3), [*range(5), *(rng.randrange(5) for _ in range(5))]

    def flaky(text):
        attempts[text] += 1
        if attempts[text] <= errors[int(text)]:
            raise ConnectionError("503\nTry later.")
        return int(text)

    grading = grader(judge(flaky, place, form, retries=retries, concurrency=rng.randint(1, 4)))
    with metrics.collect() as tally:
        verdicts = grade(grading, *map(str, range(10)))
    assert [each.reward for each in verdicts] == [1 + k if errors[k] <= retries else None for k in range(10)]
    assert verdicts[4].error == "The reward 'judge' raised ConnectionError on a.jsonl, row 4: 503"
    assert tally.summary() == {"retries/judge": sum(min(each, retries) for each in errors)}
    assert grading.missing.count(verdicts)["failed/judge"] == sum(each > retries for each in errors)
    assert caplog.text.count("in flaky") == 1


def test_a_timeout_is_retried_and_the_abandoned_call_logs_nothing():
    attempts = itertools.count()

    async def late(completions, log_metric):
        log_metric(f"attempt {(attempt := next(attempts))}", 1)
        completions.clear()
        if not attempt:
            await asyncio.Event().wait()
        return [2]

    [verdict] = grade(grader({"function": late, "timeout": 0.01, "retries": 1, "backoff": 0}), "a")
    assert verdict.components == {"task": 1, "late": 2, "late/attempt 1": 1, "late/call_failed": 0}


def test_the_wait_between_attempts_doubles_up_to_a_minute(monkeypatch):
    waits, state = [], random.getstate()

    async def sleep(seconds):
        waits.append(seconds)

    monkeypatch.setattr(asyncio, "sleep", sleep)
    grade(grader(judge(lambda text: 1 / 0, "loop", retries=5, backoff=10)), "a")
    assert all(most / 2 <= wait <= most for wait, most in zip(waits, [10, 20, 40, 60, 60], strict=True))
    assert random.getstate() == state


@each_place
def test_without_retries_an_exception_stops_the_job(place):
    def own_timeout(text):
        raise TimeoutError("the server's")

    with pytest.raises(UserError, match=r"'judge' raised TimeoutError on a\.jsonl, row 4") as caught:
        grade(grader(judge(own_timeout, place, timeout=NEVER_REACHED)), "a")
    assert isinstance(caught.value.__cause__, TimeoutError)


def exits(text):
    sys.exit(0)


def interrupted(text):
    raise KeyboardInterrupt


def hides_an_interrupt(text):
    try:
        interrupted(text)
    except BaseException:
        raise ConnectionError from None


@each_place
@pytest.mark.parametrize(
    ("body", "error", "message"),
    [
        (exits, UserError, r"'judge' called sys\.exit\(0\) on a\.jsonl, row 4"),
        (lambda text: "good", UserError, "'judge' returned 'good'"),
        (interrupted, KeyboardInterrupt, None),
        (hides_an_interrupt, KeyboardInterrupt, None),
    ],
)
def test_what_is_never_retried(place, body, error, message):
    calls = []
    with pytest.raises(error, match=message):
        grade(grader(judge(lambda text: calls.append(text) or body(text), place, retries=3, timeout=60)), "a")
    assert calls == ["a"]


@each_place
def test_an_error_that_is_no_exception_is_named(place):
    class Panic(BaseException):
        pass

    def panics(text):
        raise Panic

    with pytest.raises(UserError, match="'judge' raised Panic"):
        grade(grader(judge(panics, place)), "a")


@each_form
@pytest.mark.parametrize(("place", "concurrency"), [("thread", 1), ("thread", 3), ("thread", None), ("loop", 3)])
def test_calls_fill_the_cap_and_never_pass_it(place, concurrency, form):
    cap, active, peaks = concurrency or 64, set(), []
    barrier = asyncio.Barrier(cap) if place == "loop" else threading.Barrier(cap, timeout=60)

    @contextlib.contextmanager
    def counted(text):
        active.add(text)
        peaks.append(len(active))
        yield
        active.remove(text)

    def plain(text):
        with counted(text):
            barrier.wait()
        return int(text)

    async def concurrent(text):
        with counted(text):
            await barrier.wait()
        return int(text)

    table = judge(concurrent if place == "loop" else plain, place, form, concurrency=concurrency)
    verdicts = grade(grader(table), *map(str, range(2 * cap)))
    assert max(peaks) == cap
    assert [each.components["judge"] for each in verdicts] == list(range(2 * cap))


@pytest.mark.parametrize("order", ["abc", "cba", "bca"])
def test_the_order_in_which_calls_end_changes_no_verdict_and_no_batch(order):
    turns, seen = {text: threading.Event() for text in (*order, "")}, set()
    turns[order[0]].set()

    def in_turn(text):
        if text not in seen:
            seen.add(text)
            raise ConnectionError
        turns[text].wait()
        turns[order.partition(text)[2][:1]].set()
        return ord(text)

    grading = grader(judge(in_turn, "thread", retries=1, backoff=0.01))
    batcher = Batcher(lambda requests: dict.fromkeys(requests, len(requests)))

    async def rollout(text):
        [verdict] = await grading.grade(PROBLEM, [Response(text)])
        return verdict.reward, await batcher.submit(text)

    assert run(gather(map(rollout, "abc"))) == [(98, 3), (99, 3), (100, 3)]


@pytest.mark.parametrize("body", [lambda text: 1 / 0, lambda text: None])
def test_a_response_is_ungraded_and_not_wrong_if_the_term_that_decides_has_no_score(body):
    grading = Grader(Right(), GradingSettings(functions=[judge(body, "main", retries=1, weight=0)], correct="judge"))
    [verdict] = grade(grading, "a")
    assert (verdict.reward, verdict.graded) == (1, False)


def test_long_feedback_is_cut():
    [verdict] = grade(grader(judge(lambda text: Verdict(True, 1, "x" * 10**6), "main")), "a")
    assert len(verdict.feedback) == 20_000


def test_a_failed_term_that_is_only_logged_leaves_the_reward():
    grading = grader(judge(lambda text: 1 / 0, "main", retries=1, weight=0))
    [verdict] = grade(grading, "a")
    assert (verdict.reward, verdict.error, grading.missing.count([verdict])["failed/judge"]) == (1, None, 1)


@pytest.mark.parametrize(("form", "reward"), [("forkwise", None), ("trl", 3)])
def test_grading_again_keeps_a_failure_unless_the_function_is_called_again(form, reward):
    divisors = iter([0, 0, 1])
    grading = grader(judge(lambda text: 2 / next(divisors), "main", form, retries=1))
    [again] = run(grading.grade(PROBLEM, [Response("a")], grade(grading, "a")))
    assert (again.reward, again.error is None) == (reward, reward is not None)


@pytest.fixture
def watchdog_warnings(monkeypatch):
    """A queue of the warnings of a watchdog that has no patience."""
    handler = logging.Handler()
    handler.emit = lambda record: warnings.put(record.getMessage())
    warnings = queue.SimpleQueue()
    monkeypatch.setattr(user_code, "PATIENCE_SECONDS", 0)
    monkeypatch.setattr(user_code.logger, "handlers", [handler])
    return warnings


def first_with(words, warnings):
    return next(each for each in iter(lambda: warnings.get(timeout=60), None) if words in each)


@each_place
def test_a_call_that_hangs_is_named_even_if_it_blocks_the_event_loop(place, watchdog_warnings):
    def hangs_until_named(response, problem):
        return Verdict(True, 1, first_with(f"'{place}'", watchdog_warnings))

    async def blocks_the_loop(response, problem):
        return hangs_until_named(response, problem)

    function = blocks_the_loop if place == "loop" else hangs_until_named
    [verdict] = grade(grader({"function": function, "name": place, "threaded": place == "thread"}), "a")
    assert verdict.feedback.startswith(f"The reward '{place}' is still running on a.jsonl, row 4 after")
    assert "`timeout`" in verdict.feedback


def test_a_verifier_that_hangs_is_named(watchdog_warnings):
    class Stuck(Task):
        async def verify(self, problem, response):
            return Verdict(True, 1, await asyncio.to_thread(first_with, "Stuck", watchdog_warnings))

    [verdict] = grade(Grader(Stuck(), GradingSettings()), "a")
    assert verdict.feedback.startswith("The verifier of Stuck is still running on a.jsonl, row 4")


@each_place
def test_a_slow_function_on_the_main_thread_gets_one_hint(place, monkeypatch, caplog):
    monkeypatch.setattr(calling, "_SLOW_SECONDS", 0)
    grade(Grader(CustomTask(), GradingSettings(functions=[judge(len, place)])), *"abcdefghijkl")
    assert caplog.text.count("set `threaded = true`") == (place == "main")


HANGS_IN_THREADS = """
import os, signal, threading
from forkwise.rewards.functions import Reward
from forkwise.core.scheduling import run
from forkwise.core.types import Problem, Response

def hang(response, problem):
    if response.text:
        os.kill(os.getpid(), signal.SIGINT)
    threading.Event().wait()

signal.signal(signal.SIGINT, signal.default_int_handler)
print(run(Reward(function=hang, threaded=True, timeout=0.01).score(Problem("?"), Response(""))).components["hang"])
try:
    run(Reward(function=hang, threaded=True, retries=3).score(Problem("?"), Response("Ctrl-C")))
except KeyboardInterrupt:
    print("interrupted")
"""


def test_hung_threads_delay_neither_ctrl_c_nor_the_exit():
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run([sys.executable, "-c", HANGS_IN_THREADS], capture_output=True, env=environment, timeout=120)
    assert (done.returncode, done.stdout.split()) == (0, [b"None", b"interrupted"])
