"""The two kinds of teacher: a model in this process, and a vLLM server. Both read the student's own token ids."""

import asyncio
import itertools
from collections.abc import Iterable, Sequence
from typing import NoReturn

from pydantic import BaseModel

from forkwise.core import distributed, terminal
from forkwise.core.errors import UserError
from forkwise.core.pictures import Picture, has_pictures, pictures_among, pictures_in
from forkwise.core.scheduling import external_call, gather, run
from forkwise.core.types import MAIN_POLICY, Floats, Tokens, as_messages
from forkwise.models.chat import ChatFormat
from forkwise.models.loading import load_chat, load_model
from forkwise.models.settings import ModelSettings, PromptSettings
from forkwise.samplers.embedded.sampler import EmbeddedSampler
from forkwise.samplers.policy import Policy
from forkwise.samplers.vllm.client import Models, Server
from forkwise.samplers.vllm.completions import CHECK_TEXT, prompt_logprobs
from forkwise.training.job import LoadedJob
from forkwise.training.memory.workload import GroupShape, Outline, Workload

TEACHER = "teacher"

_MAX_REQUESTS = 128
_RETRIES = 3
_IDS_PER_REQUEST = 1024
_NO_PICTURES = "A teacher on a server isn't shown images, and this job has some. Set teacher.model, and no teacher.url."


def outline_local_teacher(settings: ModelSettings, outline: Outline) -> None:
    """Raises a UserError if the teacher can't read what the student will write."""
    chat, groups = _chat_of(settings), _trained_groups(outline.main)
    own = chat.tokenizer.get_vocab()
    for token, index in sorted(outline.chat.tokenizer.get_vocab().items(), key=lambda entry: entry[1]):
        if own.get(token) != index:
            _refuse_tokenizer(settings.name, f"the student's token {index} is {token!r:.40}, and the teacher's is not")
    if (longest := max(group.length for group in groups)) > chat.context:
        raise UserError(
            f"The teacher {settings.name} has a context of {chat.context:,} tokens, and a prompt plus its response may "
            f"need {longest:,}. Lower sampling.max_tokens."
        )
    if outline.train and outline.chat.processor and outline.chat.processor.is_loaded:
        messages = (message for problem in outline.train.problems for message in as_messages(problem.prompt))
        pictures = (picture for message in messages for picture in pictures_in(message["content"]))
        _check_pictures(itertools.islice(pictures, 1), outline.chat, chat)
    outline.workloads[TEACHER] = Workload(settings, chat.context, {"step": groups}, scores=True)


class LocalTeacher:
    """Joins the job as a policy that isn't trained, so its cache is planned and released like the student's."""

    def __init__(self, settings: ModelSettings, job: LoadedJob) -> None:
        chat, config = _chat_of(settings), job.config
        with terminal.progress(lambda: f"Loading {settings.name}"):
            model = load_model(settings, share_with=job.model)
        sampler = EmbeddedSampler(model, chat, job.plan.memory, repeatable=config.repeatable, plan=job.plan.sampler)
        self._policy = job.policies[TEACHER] = Policy(sampler, chat, config.sampling)
        job.models[TEACHER] = model
        self._student = job.chat
        self.vocabulary = min(len(job.chat.tokenizer), model.config.vocab_size)

    async def logprobs(self, replies: Sequence[tuple[Tokens, Tokens]]) -> list[Floats]:
        policy = self._policy
        for context, tokens in replies:
            _check_pictures(pictures_among(context + tokens), self._student, policy.chat)
        return await gather(policy.logprobs(context, tokens, policy.temperature) for context, tokens in replies)


class _Detokenized(BaseModel):
    prompt: str


class ServedTeacher:
    """Uses only what any `vllm serve` offers, and changes nothing there, so that several jobs can share the server."""

    def __init__(self, url: str, timeout: float, job: LoadedJob) -> None:
        if job.has_pictures:
            raise UserError(_NO_PICTURES)
        self._server = Server(url, timeout, _RETRIES, timeout_key="teacher.timeout")
        self.vocabulary = len(job.chat.tokenizer)
        card = distributed.on_rank_zero(lambda: run(self._server.get("/v1/models", Models)).data[0])
        self._name = card.id
        distributed.on_rank_zero(lambda: run(self._check(job)))
        tokens = job.chat.tokenize(CHECK_TEXT)
        [logprobs] = distributed.on_rank_zero(lambda: run(self.logprobs([(tokens[:1], tokens[1:])])))
        job.served[card.root] = logprobs.tolist()

    async def logprobs(self, replies: Sequence[tuple[Tokens, Tokens]]) -> list[Floats]:
        slots = asyncio.Semaphore(_MAX_REQUESTS)

        async def score(context: Tokens, tokens: Tokens) -> Floats:
            if has_pictures(context + tokens):  # An environment may show one later.
                raise UserError(_NO_PICTURES)
            async with slots:
                logprobs = await prompt_logprobs(self._server, self._name, context + tokens, len(context))
            if logprobs.max() > 0:
                raise UserError(f"{self._server} returns logits. Start it with --logprobs-mode raw_logprobs.")
            return logprobs

        with external_call():
            return await gather(score(context, tokens) for context, tokens in replies)

    async def _check(self, job: LoadedJob) -> None:
        """Has the server decode every id, and score a sequence that is as long as any of the run's."""
        for first in range(0, self.vocabulary, _IDS_PER_REQUEST):
            ids = list(range(first, min(first + _IDS_PER_REQUEST, self.vocabulary)))
            reply = await self._server.post("/detokenize", {"model": self._name, "tokens": ids}, _Detokenized)
            if reply.prompt != job.chat.tokenizer.decode(ids):
                _refuse_tokenizer(f"at {self._server.url}", f"it decodes the ids {first} to {ids[-1]} as other text")
        longest = max(group.length for group in _trained_groups(job.workloads[MAIN_POLICY]))
        await self.logprobs([((0,), (0,) * (longest - 1))])


def _chat_of(settings: ModelSettings) -> ChatFormat:
    return load_chat(settings, PromptSettings(raw=True))  # The student's template has made the tokens.


def _check_pictures(pictures: Iterable[Picture], student: ChatFormat, teacher: ChatFormat) -> None:
    """The teacher fills the student's tokens with its own view of each picture, so it needs equally many."""
    for picture in pictures:
        assert student.processor and teacher.processor
        if (own := teacher.processor.count(picture)) != (given := student.processor.count(picture)):
            raise UserError(
                f"The teacher {teacher.processor.name} makes {own:,} tokens of an image, and the student {given:,}. "
                "Choose a teacher with the student's image processor."
            )


def _trained_groups(student: Workload) -> list[GroupShape]:
    assert student.training
    return student.training.groups


def _refuse_tokenizer(teacher: str, evidence: str) -> NoReturn:
    raise UserError(
        f"The teacher {teacher} has another tokenizer than the student: {evidence}. Choose one of the same family."
    )
