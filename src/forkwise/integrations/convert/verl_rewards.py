"""Rules for verl's rewards. With no function of the user's, verl picks a scorer by each row's `data_source`."""

import re
from typing import Any

from forkwise.errors import UserError
from forkwise.integrations.convert.source import Rule, Source

_FUNCTION = "reward.custom_reward_function"
_MATH = re.compile(r"(?i)gsm8k|math|^aime|^numina_")
_CODE = ("codecontests", "apps", "codeforces", "taco")
_NAME_ONE = "give the job a --task, or --set reward=file.py:compute_score"


def _functions(source: Source) -> list[dict[str, Any]] | None:
    if path := source[f"{_FUNCTION}.path"]:
        if source["reward.reward_model.enable"]:
            source.differs("reward.reward_model.enable", "your function gets no reward model to call")
        location = path.removeprefix("pkg://").replace("/", ".") if path.startswith("pkg://") else path
        function = f"{location.removeprefix('file://')}:{source[f'{_FUNCTION}.name']}"
        kwargs = source[f"{_FUNCTION}.reward_kwargs"]
        return [{"function": function, "form": "verl"} | ({"kwargs": kwargs} if kwargs else {})]
    if source["reward.reward_model.enable"] and (model := source["reward.reward_model.model_path"]):
        return [{"reward_model": model}]
    return None


def _task(source: Source) -> dict[str, Any] | None:
    if _functions(source):
        return None
    try:
        name = str(source.first_row(source["data.train_files"] or "").get("data_source"))
    except UserError as error:
        source.differs("data_source", f"it can't be read, so {_NAME_ONE}. {error}".rstrip("."))
        return None
    if name in _CODE:
        source.differs("data_source", f"'{name}' gets the share of all its tests that pass. verl runs only up to ten")
        return {"kind": "code", "scoring": "fraction", "instruction": ""}
    if _MATH.search(name):
        source.differs(
            "data_source",
            f"'{name:.60}' is graded by forkwise's math task, which gives 1 or 0, and accepts any marked answer. "
            "verl's scorers each accept one form, such as `#### 72`, and DAPO's gives 1 or -1",
        )
        return {"kind": "math", "answer_format": "strict"}
    source.differs("data_source", f"forkwise has no scorer for '{name:.60}', so {_NAME_ONE}")
    return None


RULES: dict[str, Rule] = {"reward.functions": _functions}
EXTRAS: dict[str, tuple[Rule, str]] = {
    "task": (_task, "In place of verl's scorer for the first row's data_source"),
    "reward.full_extra_info": (lambda source: bool(_functions(source)), "extra_info has the keys that verl adds"),
}
