"""Samples each step's groups and turns them into Samples. Each rank samples its share of the problems, and keeps them.

A *draw* is a position in the seeded order of problems. Steps take draws in order, so a resume needs only a cursor, the
journals of any draws that a repeatable sampler began ahead, and with `filter.skip_solved`, what it has skipped.
"""

import asyncio
import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import ClassVar, NoReturn

from forkwise.core import distributed, metrics
from forkwise.core.errors import UserError
from forkwise.core.scheduling import call_blocking, gather, idle, run
from forkwise.core.types import MAIN_POLICY, Batch, Group, Problem, Sample
from forkwise.data.problem_sets import order_of
from forkwise.data.skipping import Skipping
from forkwise.rewards.grader import FAILING_PROBLEMS, FAILING_SHARE
from forkwise.rewards.mixed import MixedGrader
from forkwise.rollouts import explorer_for
from forkwise.rollouts.credit import Credit, assign_credit
from forkwise.rollouts.signals.base import UNRATED
from forkwise.rollouts.strategy import sample_groups
from forkwise.samplers.journal import Caller, Journal, calling_as
from forkwise.training.job import LoadedJob
from forkwise.training.rollout_metrics import log_entropy, log_rollouts, log_staleness

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Sampled:
    """A finished draw. Every rank knows all of this, except for the groups."""

    draw: int
    groups: list[Group]
    """The first is the main group. Empty on the ranks that didn't sample it."""
    policies: list[str]
    """The policy of each of the groups."""
    has_signal: bool
    is_solved: bool
    ungraded: float
    """The share of the main group's responses that could not be graded."""


class RolloutQueue:
    """The batches of online training. With a staleness, it starts draws ahead of the step that will train on them."""

    uses_sampler: ClassVar[bool] = True

    def __init__(self, job: LoadedJob, journals: dict[int, Journal], skipping: Skipping | None = None) -> None:
        """It keeps its state in `journals` and `skipping`, where checkpoints can save and restore it."""
        self._job, self._config, self._journals, self._skipping = job, job.config, journals, skipping
        self._problems = job.train.problems if job.train else ()
        self._order = order_of(self._problems, job.config.data, job.config.seed)
        self._started: dict[int, asyncio.Task[tuple[list[Group], metrics.Tally]]] = {}

    def __len__(self) -> int:
        return len(self._problems)

    def batch(self, step: int, cursor: int, steps_left: int = 0) -> Batch:
        for draw in [draw for draw in self._journals if draw < cursor]:
            del self._journals[draw]
        sampled, kept = self._fill(step, cursor, steps_ahead=min(self._config.max_staleness, steps_left))
        if self._skipping:
            for each in sampled:
                self._skipping.record(each.draw, each.is_solved, self._order)
            metrics.observe("problems_solved", len(self._skipping.backoffs))

        # The filter drops only main groups. A draw's other groups, such as its hints, are always trained on.
        trained = [(each, 0) for each in kept]
        trained += [(each, index) for each in sampled for index in range(1, len(each.policies))]
        samples: dict[str, list[list[Sample]]] = {}
        credited: dict[Group, list[Sample]] = {}
        for name, credit in self._job.credits.items():
            groups = [
                each.groups[index] if each.groups else None for each, index in trained if each.policies[index] == name
            ]
            assigned = list(zip(groups, _assign_over_ranks(credit, groups), strict=True))
            credited |= {group: each for group, each in assigned if group}
            samples[name] = [_by_call(group, each) if group else [] for group, each in assigned]
        self._log(step, sampled, credited)

        own = {each.draw: each.groups for each in sampled if each.groups}
        kept_draws = [each.draw for each in kept]
        dropped_draws = [each.draw for each in sampled if each.draw not in kept_draws]
        saved = (kept_draws + dropped_draws)[: self._config.log.groups]
        return Batch(samples, len(sampled), *_with_saved_groups(own, credited, saved))

    def _fill(self, step: int, cursor: int, steps_ahead: int) -> tuple[list[_Sampled], list[_Sampled]]:
        """Samples in rounds until enough groups pass the filter. Returns all the draws, and those that are kept."""
        wanted, settings = self._config.problems_per_step, self._config.filter
        rounds_left = 1 + settings.max_refills if settings.drop_uniform else 1
        sampled: list[_Sampled] = []
        kept: list[_Sampled] = []
        failed = 0
        while len(kept) < wanted and rounds_left:
            # Oversample by the keep rate so far, since each extra round waits for its slowest response.
            count = min(wanted, math.ceil((wanted - len(kept)) * (len(sampled) + 1) / (len(kept) + 1)))
            start = cursor + len(sampled)
            with metrics.collect() as tally:
                new = self._exchange(step, range(start, start + count), steps_ahead)
            metrics.absorb(tally)
            sampled += new

            # While grading fails, draw other problems, so that no step is spent on failures. But soon give up.
            ungraded, unrated = fmean(each.ungraded for each in new), tally.summary().get(UNRATED, 0.0)
            if max(ungraded, unrated) > FAILING_SHARE:
                if failed and failed + len(new) >= FAILING_PROBLEMS:
                    self._give_up(step, ungraded, unrated)
                failed += len(new)
                continue
            if isinstance(grader := self._job.grader, MixedGrader):
                grader.stop_if_a_task_fails([(self._problem(each.draw), each.ungraded) for each in new])
            failed = 0
            rounds_left -= 1
            kept += [each for each in new if each.has_signal or not settings.drop_uniform]
        if len(kept) < wanted:
            logger.warning("Step %d has only %d of %d groups after filter.max_refills.", step, len(kept), wanted)
        return sampled, kept[:wanted]

    def _exchange(self, step: int, draws: range, steps_ahead: int) -> list[_Sampled]:
        """Has each rank sample its share of the draws, and tell the others how they went. Returns them in order."""
        own: dict[int, _Sampled] = {}
        if self._skipping:
            self._skipping.choose(draws.stop + steps_ahead * self._config.problems_per_step, self._order)

        def sample_own() -> dict[int, _Sampled]:
            for draw, groups in run(self._take(step, draws, steps_ahead)).items():
                own[draw] = self._summarize(draw, groups)
            return {draw: replace(each, groups=[]) for draw, each in own.items()}

        by_draw = distributed.merged(distributed.work_on_every_rank(sample_own)) | own
        return [by_draw[draw] for draw in draws]

    async def _take(self, step: int, draws: range, steps_ahead: int) -> dict[int, list[Group]]:
        """Returns the groups of this rank's share of the draws, and starts those of the next `steps_ahead` steps.

        Every step takes at least `problems_per_step` draws. So a draw that starts now is trained on within
        `steps_ahead` more steps, which bounds its staleness.
        """
        per_step = self._config.problems_per_step
        for draw in filter(distributed.is_own, range(draws.start, draws.stop + steps_ahead * per_step)):
            if draw not in self._started or self._started[draw].cancelled():
                due = step if draw in draws else step + 1 + (draw - draws.stop) // per_step
                if due > step and self._restarts_draws():
                    self._journals.setdefault(draw, Journal(due))
                self._started[draw] = asyncio.create_task(self._sample(draw, due, is_ahead=due > step))
                self._started[draw].add_done_callback(_mark_as_seen)
        own = list(filter(distributed.is_own, draws))
        results = await gather([self._started.pop(draw) for draw in own])
        for _, tally in results:
            metrics.absorb(tally)
        if self._started and self._job.policy.sampler.repeatable:
            await idle()  # So that how far the draws ahead have come doesn't depend on timing.
            if self._restarts_draws():
                await self._stop_draws_ahead()
        return {draw: groups for draw, (groups, _) in zip(own, results, strict=True)}

    def _restarts_draws(self) -> bool:
        return self._job.policy.sampler.repeatable and self._job.grader.task.can_restart()

    async def _stop_draws_ahead(self) -> None:
        """Leaves nothing of them but their journals, so that a resumed run can go on exactly as this one does."""
        await call_blocking(self._job.release_samplers)  # The journals get the unfinished responses.
        while self._started:
            self._started.popitem()[1].cancel()
        await idle()

    async def _sample(self, draw: int, due: int, is_ahead: bool) -> tuple[list[Group], metrics.Tally]:
        """Runs the strategy on one problem. Its metrics are kept apart, to count in the step that takes it."""
        job, problem = self._job, self._problem(draw)
        journal, names = self._journals.get(draw), {policy.sampler: name for name, policy in job.policies.items()}
        with metrics.collect() as tally, calling_as(Caller(due, journal, is_ahead, names)):
            explorer = explorer_for(problem, job.policy, job.grader, (journal.step if journal else due, draw))
            return await sample_groups(job.strategy, explorer), tally

    def _problem(self, draw: int) -> Problem:
        return self._problems[self._order(self._skipping.positions[draw] if self._skipping else draw)]

    def _summarize(self, draw: int, groups: list[Group]) -> _Sampled:
        main = groups[0]
        ungraded = self._job.grader.missing.failed_share([member.verdict for member in main.members])
        has_signal = self._job.credits[MAIN_POLICY].has_signal(main)
        is_solved = all(
            member.verdict.correct for member in (main.replaces or main).members
        )  # Not if it needed a hint.
        return _Sampled(draw, groups, [group.policy for group in groups], has_signal, is_solved, ungraded)

    def _give_up(self, step: int, ungraded: float, unrated: float) -> NoReturn:
        self._job.grader.missing.stop_if_failing(ungraded, f"step {step}")
        raise UserError(
            f"The fork signal keeps failing: its judge rated no line of {unrated:.0%} of the responses to "
            f"step {step}. Choose a rollout.signal.model that answers with a digit, and whose context "
            "holds a whole response."
        )

    def _log(self, step: int, sampled: Sequence[_Sampled], credited: Mapping[Group, list[Sample]]) -> None:
        own = [each.groups for each in sampled if each.groups]
        trained = [group for group in credited if group.policy == MAIN_POLICY]
        metrics.observe("groups/no_signal", *(not each.has_signal for each in sampled))
        log_rollouts(own, self._job.grader)

        trains = any(sample.weights.any() for group in trained for sample in credited[group])
        learner_logs_entropy = self._config.loss.entropy_target and any(distributed.all_gather(trains))
        if not learner_logs_entropy:
            log_entropy([groups[0] for groups in own])
        if self._config.max_staleness:
            log_staleness(trained, step)


def _mark_as_seen(task: asyncio.Task[object]) -> None:
    """Stops asyncio from printing the error of a draw that the run ends before taking."""
    if not task.cancelled():
        task.exception()


def _assign_over_ranks(credit: Credit, groups: Sequence[Group | None]) -> list[list[Sample]]:
    """Returns each group's samples. None stands for another rank's group, and gets none."""
    own = {index: group for index, group in enumerate(groups) if group}
    # A rule that compares groups with each other needs them all in one place.
    shares = [own] if credit.per_group else distributed.gather_to_rank_zero(own)
    samples: dict[int, list[Sample]] = {}

    def assign() -> None:
        if shares:
            held = dict(sorted(distributed.merged(shares).items()))
            samples.update(zip(held, assign_credit(credit, list(held.values())), strict=True))

    distributed.work_on_every_rank(assign)
    if not credit.per_group:
        samples = distributed.scatter_from_rank_zero([{index: samples[index] for index in each} for each in shares])
    return [samples.get(index, []) for index in range(len(groups))]


def _by_call(group: Group, samples: Sequence[Sample]) -> list[Sample]:
    return [each for member, sample in zip(group.members, samples, strict=True) for each in sample.by_call(member)]


def _with_saved_groups(
    own: Mapping[int, list[Group]], credited: Mapping[Group, list[Sample]], saved: Sequence[int]
) -> tuple[list[list[Group]], dict[Group, list[Sample]]]:
    """Returns this rank's groups and their samples. Rank 0 also gets the other ranks' `saved` draws."""
    sent = {draw: own[draw] for draw in saved if draw in own}
    samples = {group: credited[group] for groups in sent.values() for group in groups if group in credited}
    received = distributed.gather_to_rank_zero((sent, samples))
    groups = distributed.merged([own, *(each for each, _ in received)])
    return [groups[draw] for draw in sorted(groups)], distributed.merged([credited, *(each for _, each in received)])
