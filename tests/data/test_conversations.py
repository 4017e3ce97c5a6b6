"""The shapes that conversations and SFT data come in."""

import csv
import json
import random

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import forkwise
from forkwise.core.errors import UserError
from forkwise.core.types import TEMPLATE_ARGS, TOOLS
from forkwise.data.problem_sets import load_train_and_eval, read_problems
from forkwise.data.settings import DataSettings
from forkwise.jobs.inspection import grade
from forkwise.methods.offline.solutions import check_solutions
from forkwise.runs.migration import changed_prompts, upgrade_config
from forkwise.tasks import TASKS


def says(role, content, **others):
    return {"role": role, "content": content, **others}


def read(rows, task="custom", **settings):
    return read_problems(rows, TASKS[task](), DataSettings(**settings)).problems


SYSTEM, USER, REPLY = says("system", "Be brief."), says("user", "What is 6 * 7?"), says("assistant", "It is 42.")
PREFILL = says("assistant", "Well: ")
EARLIER = [says("user", "Hello."), says("assistant", "Hello!")]
SCHEMA = {"name": "times", "parameters": {"type": "object", "properties": {"x": {"type": "number"}}}}
FUNCTION = {"name": "times", "arguments": {"x": 1.5}}
CALLS = [
    says("assistant", "", tool_calls=[{"id": "call00100", "type": "function", "function": FUNCTION}]),
    says("tool", "42", tool_call_id="call00100", name="times"),
]


@pytest.mark.parametrize(
    ("row", "prompt", "completion", "is_transcript"),
    [
        ({"messages": [*EARLIER, USER, REPLY]}, [*EARLIER, USER], [REPLY], True),
        ({"prompt": [*EARLIER, USER], "completion": [REPLY]}, [*EARLIER, USER], [REPLY], False),
        ({"prompt": [USER], "completion": REPLY["content"]}, [USER], [], False),
        ({"prompt": USER["content"], "completion": REPLY["content"]}, USER["content"], [], False),
        ({"prompt": USER["content"], "messages": [USER, REPLY, *EARLIER]}, USER["content"], [REPLY, *EARLIER], True),
        ({"prompt": [USER, PREFILL], "completion": [REPLY]}, [USER, PREFILL], [REPLY], False),
        ({"instruction": "Times 6.", "input": "6", "output": "It is 42."}, "Times 6.\n\n6", [], False),
        ({"instruction": "Times.", "input": "6, 7", "output": "It is 42.", "text": "..."}, "Times.\n\n6, 7", [], False),
        (
            {"instruction": USER["content"], "input": "", "output": "It is 42."}
            | {"system": "Be brief.", "history": [["Hello.", "Hello!"]]},
            [SYSTEM, *EARLIER, USER],
            [],
            True,
        ),
    ],
)
def test_sft_data_loads_as_it_is(row, prompt, completion, is_transcript):
    [problem] = read([row])
    assert (problem.prompt, list(problem.completion), problem.is_transcript) == (prompt, completion, is_transcript)
    assert problem.solution == "It is 42."


def test_sharegpt_with_calls_and_tools():
    turns = [("human", USER["content"]), ("function_call", json.dumps(FUNCTION)), ("observation", "42")]
    turns += [("gpt", "It is 42.")]
    [problem] = read(
        [{"conversations": [{"from": who, "value": text} for who, text in turns], "tools": json.dumps([SCHEMA])}]
    )
    assert problem.prompt == [USER | {TOOLS: [{"type": "function", "function": SCHEMA}]}, *CALLS]
    assert problem.completion == [REPLY]


def test_hermes_data_gets_neither_its_tools_nor_its_tags_twice():
    system = f"You may call these: <tools>{[SCHEMA]}</tools>"
    call = f"<tool_call>\n{json.dumps(FUNCTION)}\n</tool_call>"
    results = "<tool_response>\n42\n</tool_response>\n<tool_response>\n43\n</tool_response>\n"
    turns = [("system", system), ("human", USER["content"]), ("gpt", call), ("tool", results), ("gpt", "It is 42.")]
    row = {"conversations": [{"from": who, "value": text} for who, text in turns], "tools": json.dumps([SCHEMA])}
    [problem] = read([row])
    assert problem.prompt == [
        says("system", system),
        USER,
        says("assistant", call),
        says("tool", "42"),
        says("tool", "43"),
    ]


def test_a_demonstration_may_be_a_call_alone():
    [problem] = read([{"messages": [USER, {"role": "assistant", "tool_calls": [FUNCTION], "reasoning": "Hm."}]}])
    assert (problem.completion, problem.solution) == ([CALLS[0] | {"reasoning_content": "Hm."}], None)


def test_reasoning_that_is_given_twice_counts_once():
    [problem] = read([{"messages": [USER, says("assistant", "<think>\nHm.\n</think>\n\nIt is 42.", thinking="Hm.")]}])
    assert problem.completion == [REPLY | {"reasoning_content": "Hm."}]


def test_a_completion_may_be_json_with_the_keys_of_messages():
    edges = json.dumps([{"from": "Bern", "to": "Zug", "value": "90 km"}])
    [problem] = read([{"prompt": "List the roads.", "completion": edges}])
    assert (problem.solution, problem.completion) == (edges, ())


def test_plain_text_gets_no_prompt_and_only_sft_takes_it(quick_job):
    rows = [{"text": f"Chapter {n}."} for n in range(10)]
    train, [held_out] = load_train_and_eval(TASKS["custom"](), DataSettings(train=rows, held_out=0.2), "Be brief.")
    assert len(held_out.problems) == 2
    assert all(each.is_plain_text and not each.prompt and "Chapter" in each.solution for each in train.problems)
    assert read([{"instruction": "Hi.", "body": "All of it."}], text_column="body")[0].solution == "All of it."
    with pytest.raises(UserError, match=r"data\.prompt_column=text"):
        forkwise.train(**quick_job | {"data": rows, "task": "custom"})


def test_a_rows_own_columns_reach_the_template_unless_they_are_turned_off():
    row = {"question": USER["content"], "System": "Be brief.", "chat_template_kwargs": {"think": False, "other": None}}
    rows = [row, {"question": USER["content"], "System": "", "history": []}]
    assert [each.prompt for each in read(rows)] == [[SYSTEM | {TEMPLATE_ARGS: {"think": False}}, USER], [USER]]
    for settings in ({"verbatim": True}, {"ignore_columns": ["system", "chat_template_kwargs"]}):
        assert read(rows, **settings)[0].prompt == USER["content"]
    assert read([{"prompt": [SYSTEM, USER], "system": "Be brief."}])[0].prompt == [SYSTEM, USER]
    assert read([{"prompt": [SYSTEM, USER], "system": "Be kind."}])[0].prompt[0]["content"] == "Be kind.\n\nBe brief."


@pytest.mark.parametrize("others", [{"system": "Be kind."}, {"history": EARLIER}])
def test_a_templated_prompt_is_never_templated_again_for_a_column(others):
    text = "<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"
    assert read([{"prompt": text, "system": "Be brief."}])[0].prompt == [says("user", text)]
    with pytest.raises(UserError, match=rf"templated already, so add '{next(iter(others))}'"):
        read([{"prompt": text} | others])


def test_sft_skips_no_conversation_for_differing_from_its_prompt_column():
    rows = [{"prompt": USER["content"], "messages": [*start, USER, REPLY]} for start in ([], [SYSTEM])]
    with pytest.raises(UserError, match=r"row 2: .* set data\.prompt_column=messages"):
        check_solutions(read_problems(rows, TASKS["custom"](), DataSettings()))
    assert [each.prompt for each in read(rows, prompt_column="messages")] == [[USER], [SYSTEM, USER]]


@pytest.mark.parametrize("seed", range(4))
def test_calls_are_the_same_however_they_are_stored(seed, tmp_path):
    rng = random.Random(seed)
    cells = {"count": 3, "ratio": 0.5, "name": "it's\n\\", "flags": [True], "inner": {"deep": 1}}
    arguments = [{key: value for key, value in cells.items() if rng.random() < 0.5} for _ in range(8)] + [cells]

    def rows(spelled):
        for each in arguments:
            call = {"type": "function", "function": {"name": "f", "arguments": spelled(each)}}
            schema = {"name": "f", "parameters": {"properties": {key: {"type": "string"} for key in each}}}
            yield {"prompt": [USER, says("assistant", None, tool_calls=[call]), says("tool", "9")], "tools": [schema]}

    expected = [each.prompt for each in read(list(rows(dict)))]
    assert [prompt[1]["tool_calls"][0]["function"]["arguments"] for prompt in expected] == arguments
    for spelled in (dict, json.dumps):
        pq.write_table(pa.Table.from_pylist(list(rows(spelled))), tmp_path / "rows.parquet")
        with (tmp_path / "rows.csv").open("w", newline="") as file:
            csv.writer(file).writerows([["prompt", "tools"], *(map(json.dumps, row.values()) for row in rows(spelled))])
        for source in (tmp_path / "rows.parquet", tmp_path / "rows.csv", list(rows(spelled))):
            assert [each.prompt for each in read(source)] == expected


@pytest.mark.parametrize(
    "prompt",
    [
        [SYSTEM, says("user", [{"type": "text", "text": "What is "}, {"text": "6 * 7?", "image": None}])],
        [says("developer", "Be brief."), says("Human", USER["content"], tool_calls=None)],
        json.dumps([SYSTEM, USER]),
        repr([SYSTEM, USER]),
        str(np.array([SYSTEM, USER, says("assistant", "")])),
    ],
)
def test_messages_in_other_forms(prompt):
    assert read([{"prompt": prompt}])[0].prompt == [SYSTEM, USER]


@pytest.mark.parametrize(
    ("prompt", "reason"),
    [
        ([says("user", [{"type": "image_url", "image_url": {"url": "a.png"}}])], "there is no such image"),
        (json.dumps([USER, REPLY])[:-3], "a readable list of messages"),
        ([USER, says("assistant", "", tool_calls=[FUNCTION | {"arguments": '{"x": '}])], "a JSON object"),
    ],
)
def test_an_unreadable_conversation_is_never_taken_for_text(prompt, reason):
    with pytest.raises(UserError, match=reason):
        read([{"prompt": prompt}])


@pytest.mark.parametrize(("column", "usual"), [("prompt", "prefill"), ("messages", "solution")])
def test_the_column_says_what_a_last_assistant_message_is(column, usual):
    row = {column: [USER, says("assistant", "Let me think.")], "answer": "42"}
    readings = {"prefill": (row[column], None), "solution": ([USER], "Let me think.")}
    for setting in (None, *readings):
        [problem] = read([row], "math", last_assistant=setting)
        assert (problem.prompt, problem.solution) == readings[setting or usual]
    assert read([{column: [USER, says("assistant", r"\boxed{42}")]}], "math")[0].answer == "42"


def test_a_response_is_never_graded_against_itself():
    with pytest.raises(UserError, match="no answer column"):
        grade({"task": "math", "data": [{"question": "?", "response": r"\boxed{1}"}]}, "response")


def test_a_run_of_an_earlier_release_ignores_the_columns_that_it_did():
    rows = [{"question": "?", "system": "Be brief.", "tools": [SCHEMA], "image_url": "a.png"}]
    assert read(rows, **upgrade_config({"format": 2, "data": {}})["data"])[0].prompt == "?"


@pytest.mark.parametrize(
    ("rows", "change"),
    [
        ([{"prompt": [SYSTEM, USER]}, {"prompt": json.dumps([USER])}, {"prompt": "?"}], None),
        ([{"conversations": [{"from": "human", "value": "?"}, {"from": "gpt", "value": text}]} for text in "ab"], None),
        ([{"prompt": [USER, says("assistant", "<think>")]}], None),
        ([{"messages": [USER, says("assistant", "<think>")]}], "data.last_assistant"),
        ([{"prompt": [USER, says("assistant", "Let me see.")]}], "data.last_assistant"),
        ([{"prompt": [says("developer", "Be brief."), USER]}], "another form"),
        ([{"prompt": [says("user", ["One", "two"])]}], "another form"),
        ([{"prompt": str(np.array([SYSTEM, USER]))}], "another form"),
    ],
)
def test_a_run_of_an_earlier_release_never_gets_other_prompts_in_silence(rows, change, caplog):
    problems, [column] = read(rows), rows[0]
    refusal = changed_prompts({"format": 2}, problems, column, None)
    assert change in refusal if change == "data.last_assistant" else refusal is None
    assert ("now reach the model in the form" in caplog.text) == (change == "another form")
    assert changed_prompts({"format": 3}, problems, column, None) is None
