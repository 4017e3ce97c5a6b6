"""Loads the policy that writes hints. It always uses the embedded sampler."""

from forkwise.learner.building import check_trainable, learner_for
from forkwise.methods.hints.settings import HintSettings
from forkwise.methods.hints.strategy import HINTER
from forkwise.models.chat import ChatFormat, cut_after
from forkwise.models.loading import load_chat, load_model
from forkwise.models.settings import ModelSettings
from forkwise.runs.config import Config
from forkwise.samplers.embedded.sampler import EmbeddedSampler
from forkwise.samplers.policy import Policy
from forkwise.training.job import LoadedJob, model_settings
from forkwise.training.memory.planning import fuse_if_it_pays
from forkwise.training.memory.workload import GroupShape, Outline, Training, Workload


def add_hinter(hints: HintSettings, job: LoadedJob) -> None:
    config, plan = job.config, job.plan
    settings, chat = _settings_and_chat(hints, config)
    if not hints.frozen:
        check_trainable(settings, hints.optim or config.optim)
    model = load_model(settings, config.seed + 1, share_with=job.model)
    sampler = EmbeddedSampler(model, chat, plan.memory, repeatable=config.repeatable, plan=plan.sampler)
    job.policies[HINTER] = Policy(
        sampler, chat, hints.sampling, config.seed, with_alternatives=hints.loss.score_centering
    )
    job.models[HINTER] = model
    if not hints.frozen:
        fuse_if_it_pays(model, job.workloads.get(HINTER))
        job.learners[HINTER] = learner_for(model, hints.loss, hints.optim or config.optim, plan.memory, hints.sampling)
        job.credits[HINTER] = hints.credit.with_chat(chat)


def outline_hinter(hints: HintSettings, config: Config, outline: Outline) -> None:
    """Adds the hinter, and the hinted groups of a step in which every problem needs hints."""
    settings, chat = _settings_and_chat(hints, config)
    main, hint = outline.main, hints.sampling.max_tokens
    assert main.training and outline.train
    solution = max((problem.solution or "" for problem in outline.train.problems), key=len)
    extra = len(chat.tokenize(hints.instruction + cut_after(chat.context, solution, chat)))
    limit = chat.prompt_limit(hint)
    requests = [GroupShape(min(each.length + extra, limit), hint, hints.candidates) for each in outline.step]
    training = None if hints.frozen else Training(requests, hints.loss, hints.optim or config.optim)
    outline.workloads[HINTER] = Workload(settings, chat.context, {"step": requests}, training=training)

    def hinted(group: GroupShape) -> GroupShape:
        return group._replace(prompt=min(group.prompt + hint, outline.chat.prompt_limit(group.response)))

    outline.step[:0] = [hinted(each) for each in outline.step for _ in range(hints.candidates)]
    main.training.groups, main.scores = list(map(hinted, main.training.groups)), True


def _settings_and_chat(hints: HintSettings, config: Config) -> tuple[ModelSettings, ChatFormat]:
    settings = hints.hinter_model(model_settings(config))
    chat = load_chat(settings, hints.hinter_prompt(config.prompt))
    chat.prompt_limit(hints.sampling.max_tokens, "hints.sampling")
    return settings, chat
