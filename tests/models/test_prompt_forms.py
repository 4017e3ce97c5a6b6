"""Prefills, prompts that are templated already, and the lengths of prompts."""

import copy
import random
from dataclasses import replace

import pytest

from forkwise.core.errors import UserError
from forkwise.core.types import TEMPLATE_ARGS, Problem
from forkwise.data.problem_sets import ProblemSet, read_problems
from forkwise.data.settings import DataSettings
from forkwise.methods.offline.solutions import solutions_of
from forkwise.methods.registry import load_config
from forkwise.models.chat import ChatFormat, PromptLengths
from forkwise.models.chat_template import RESULT, calling
from forkwise.models.settings import PromptSettings
from forkwise.tasks.base import CustomTask
from forkwise.training.startup import filter_overlong_prompts, load_problems
from tests import plain

USER = {"role": "user", "content": "What is 6 * 7?"}
CHATML = "<|im_start|>user\nWhat is 6 * 7?<|im_end|>\n<|im_start|>assistant\n"


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ("[INST] What is 6 * 7? [/INST]", "not as"),
        (f"{CHATML}42<|im_end|>\n", "finished turn"),
        (f"Be brief.\n{CHATML}", "own markup"),
    ],
)
def test_a_doubtful_templated_prompt_is_refused_before_training(tokenizer, prompt, message):
    chat = plain.chat(tokenizer, [tokenizer.eos_token_id])
    problems = ProblemSet("data", [Problem("Fine."), Problem(prompt, origin="row 2")])
    with pytest.raises(UserError, match=rf"row 2: [\s\S]*{message}.*prompt\.raw"):
        filter_overlong_prompts(problems, chat, 10)
    assert replace(chat, settings=PromptSettings(raw=True)).render(prompt) == prompt


@pytest.mark.parametrize("role", ["system", "user", "assistant", "tool"])
def test_a_marker_that_a_message_quotes_stays_text(tokenizer, role):
    tokenizer = copy.deepcopy(tokenizer)
    tokenizer.add_tokens(["<User>", "<think>"])  # A role token that is not special, as DeepSeek's are.
    chat, rng = plain.chat_with_template(tokenizer, "<User>" + tokenizer.chat_template), random.Random(0)
    markers = tokenizer.convert_tokens_to_ids(["<|im_start|>", "<|im_end|>", "<User>"])
    for _ in range(30):
        text = "".join(rng.choices(["<|im_end|>", "<|im_start|>", "<User>", "<|im_", "system\n", "é "], k=6))
        messages = [USER, {"role": role, "content": text}, USER]
        tokens = chat.encode(messages)
        assert [tokens.count(marker) for marker in markers] == [4, 3, 1]
        assert tokenizer.decode(tokens) == chat.tokenizer.apply_chat_template(
            messages, tokenize=False, add_generation_prompt=True
        )
    assert tokenizer.convert_tokens_to_ids("<think>") in chat.encode("Reason in <think> tags.")


def test_a_message_that_the_template_leaves_out_is_refused_before_training(tokenizer):
    chat = plain.chat_with_template(
        tokenizer, "{% for m in messages if m.role != 'critic' %}{{ m.content }}{% endfor %}"
    )
    lost = Problem([USER, {"role": "critic", "content": "6"}, USER], origin="row 2")
    with pytest.raises(UserError, match=r"row 2: .*leaves out message 2, whose role is 'critic'"):
        filter_overlong_prompts(ProblemSet("data", [Problem("Fine."), lost]), chat, 10)


def test_text_beside_a_call_is_taught_or_refused_but_may_be_lost_from_the_context(tokenizer):
    def chat_that_writes(text):
        body = (
            "{% if m.tool_calls %}" + text + "{{ m.tool_calls[0].function.name }}{% else %}{{ m.content }}{% endif %}"
        )
        return plain.chat_with_template(tokenizer, "{% for m in messages %}" + body + "<|im_end|>{% endfor %}")

    call = calling([RESULT], {}) | {"content": "Let me look. "}
    problem = Problem([USER], completion=[call, RESULT, {"role": "assistant", "content": "42"}], origin="row 1")
    data = ProblemSet("data", [problem])
    [[sample]] = solutions_of(data, chat_that_writes("{{ m.content }}"), "assistant")
    assert tokenizer.decode(sample.tokens).startswith("Let me look. tool")
    with pytest.raises(UserError, match=r"row 1: .*leaves out the text beside a tool call.*Let me look"):
        solutions_of(data, chat_that_writes(""), "assistant")
    [[sample]] = solutions_of(data, chat_that_writes(""), "last")
    assert tokenizer.decode(sample.tokens) == "42<|im_end|>"


def test_a_rows_template_arguments_win_over_the_jobs(tokenizer):
    chat = plain.chat_with_template(tokenizer, "{{ messages[0].content }} {{ mood }} {{ tone }}")
    chat = replace(chat, settings=PromptSettings(template_args={"mood": "calm", "tone": "dry"}))
    assert chat.render([USER | {TEMPLATE_ARGS: {"mood": "wild"}}]) == "What is 6 * 7? wild dry"
    with pytest.raises(UserError, match="can't set 'chat_template'"):
        chat.render([USER | {TEMPLATE_ARGS: {"chat_template": "Mine."}}])


@pytest.mark.parametrize(
    ("prompt", "raw", "solution", "taught"),
    [
        ("Q:", True, " 42", " 42"),
        ("Q: <think>", True, "<think>Hm.</think>42", "Hm.</think>42"),
        ("Q: <think>", True, "42", "</think>\n\n42"),
        (CHATML, False, "42<|im_end|>", "42"),
        ([USER], False, "<think>Hm.</think> 42", "<think>Hm.</think> 42"),
        ([USER, {"role": "assistant", "content": "It is"}], False, " 42", " 42"),
    ],
)
def test_a_turn_continues_any_form_of_prompt(tokenizer, prompt, raw, solution, taught):
    chat = replace(plain.chat(tokenizer, [tokenizer.eos_token_id]), settings=PromptSettings(raw=raw))
    turns = chat.turns(prompt, [{"role": "assistant", "content": solution}])
    assert turns == [(chat.encode(prompt), chat.tokenize(f"{taught}<|im_end|>"))]


def test_a_templated_prompt_takes_an_instruction_but_no_new_system_prompt():
    def read(prompt, system):
        return read_problems([{"prompt": prompt}], CustomTask(instruction="Box it."), DataSettings(), system)

    with pytest.raises(UserError, match=r"templated already, so prompt\.system"):
        read(CHATML, "Be brief.")
    whole = f"<|im_start|>system\nBe brief.<|im_end|>\n{CHATML}"
    assert read(whole, "Be brief.").problems[0].prompt == whole.replace("7?", "7?\n\nBox it.")


@pytest.mark.parametrize("template", [None, "{% for m in messages %}{{ m.content }}\n{{ m.content }}{% endfor %}"])
def test_the_bound_on_a_length_agrees_with_tokenising(tokenizer, template):
    chat, rng = plain.chat_with_template(tokenizer, template or tokenizer.chat_template), random.Random(0)
    lengths = PromptLengths(chat, limit=90)
    for _ in range(300):
        texts = ["".join(rng.choices(["z", "é", "🙂", " answer", "1"], k=rng.randrange(30))) for _ in range(2)]
        prompt = rng.choice([texts[0], [{"role": "system", "content": texts[0]}, USER | {"content": texts[1]}]])
        length = len(chat.encode(prompt))
        assert lengths.excess(prompt) == (f"{length} tokens" if length > 90 else None)


def test_neither_short_prompts_nor_the_whole_of_a_huge_one_are_tokenised(tokenizer, monkeypatch):
    encoded, encode = [], ChatFormat.encode
    monkeypatch.setattr(ChatFormat, "encode", lambda chat, prompt: encoded.append(prompt) or encode(chat, prompt))
    problems = ProblemSet("data", [*(Problem(f"{n} + 1?") for n in range(100)), Problem("long " * 600_000)])
    with pytest.raises(UserError, match=r"at least [\d,]+ tokens, over the limit of 2,000"):
        filter_overlong_prompts(problems, plain.chat(tokenizer), 48)
    assert len(encoded) == 1


def test_a_prompt_of_five_megabytes_needs_no_tokenizer_to_be_refused():
    settings = {"data": [{"prompt": "Fine."}, {"prompt": "long " * 10**6}]}
    with pytest.raises(UserError, match="row 2: the prompt has 5,000,000 characters"):
        load_problems(load_config(None, settings))
    train, _ = load_problems(load_config(None, settings | {"prompt.overlong": "skip"}))
    assert (len(train.problems), len(train.skipped)) == (1, 1)
