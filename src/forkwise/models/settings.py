"""The `[model]`, `[prompt]` and `[memory]` tables."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, PlainSerializer, PositiveFloat, PositiveInt, model_validator

from forkwise.core.errors import UserError, suggest
from forkwise.core.references import AS_OBJECT, check_rebuildable
from forkwise.core.settings import Settings, Switch

WHICH_WEIGHTS = ("revision", "subfolder", "variant")
"""The `load_args` that pick among a repository's weights. They don't apply to a model that was exported from those."""
_TEMPLATES = Path(__file__).parents[1] / "recipes" / "templates"


def _object_name(loaded: Any) -> str:
    return (getattr(loaded, "name_or_path", "") or type(loaded).__name__) + AS_OBJECT


def _stored_name(given: Any) -> str:
    return given if isinstance(given, str) else _object_name(given)


NameOrObject = Annotated[Any, PlainSerializer(_stored_name, when_used="json")]
"""A model or a tokenizer, which Python callers may pass already loaded."""


class LoraSettings(Settings):
    rank: PositiveInt = 8
    """The LoRA rank: PEFT's `r`."""
    alpha: PositiveFloat = 16
    """The adapter's output is scaled by alpha / rank."""
    targets: str | list[str] = "all-linear"
    """The modules to adapt, as PEFT's `target_modules` names them. Only those in the text model count."""
    experts: bool | None = None
    """Whether to adapt the experts of a mixture of experts. Unset, PEFT decides, and a warning says if it doesn't."""
    check_targets: bool = True
    """Keeps LoRA off layers that the model bypasses, or that aren't plain linear maps. Earlier releases didn't."""


class ModelSettings(Settings):
    name: str
    """A Hub name or a folder. It may be a model, a finished run, or a LoRA adapter to continue training."""
    loaded: Any = Field(None, exclude=True, repr=False)
    """The model itself, if it was passed from Python."""
    tokenizer: NameOrObject = Field(None, repr=False)
    """A tokenizer to use in place of the model's own: a Hub name, a folder, or from Python the object."""
    lora: Annotated[LoraSettings | None, Switch] = None
    """Trains a new LoRA adapter on a frozen base. `true` uses the defaults."""
    quantize: Literal["4bit", False] | None = None
    """`"4bit"` holds the frozen base in NF4. An adapter's base is by default as it was in training."""
    merge_adapter: bool = False
    """Merges the LoRA adapter into the base model on export."""
    train_vision: bool | None = None
    """Also trains a vision model's image encoder and projector, which are frozen by default. It rules out LoRA and
    vLLM.
    """
    processor_args: dict[str, Any] | None = None
    """Settings of a vision model's image processor, such as `do_image_splitting`. An export keeps them."""
    device: str = "auto"
    """A torch device. "auto" picks CUDA, else MPS, else the CPU."""
    dtype: Literal["auto", "bfloat16", "float32"] = "auto"
    """The compute dtype. "auto" picks bfloat16 if the hardware supports it natively."""
    fast_paths: bool = True
    """Uses each optimised kernel that matches its reference in a check at load. `false` uses only portable code."""
    load_args: dict[str, Any] = Field(default_factory=dict)
    """More arguments for `from_pretrained`, such as `revision`, or changes to the config, such as `rope_scaling`."""

    @staticmethod
    def table_for(loaded: Any) -> dict[str, Any]:
        return {"name": _object_name(loaded), "loaded": loaded}

    @model_validator(mode="after")
    def _refuse_placeholders(self) -> Self:
        if self.loaded is None:
            check_rebuildable(self.name)
        if isinstance(self.tokenizer, str):
            check_rebuildable(self.tokenizer)
        elif self.tokenizer is not None and not hasattr(self.tokenizer, "apply_chat_template"):
            raise ValueError(f"tokenizer takes a name or a transformers tokenizer, not {self.tokenizer!r:.60}")
        return self


class PromptSettings(Settings):
    system: str | None = None
    """A system message for each problem."""
    raw: bool = False
    """Sends prompts as plain text, with no chat template. Use it for base models."""
    template: str | None = None
    """A chat template to use in place of the tokenizer's: Jinja text, a `.jinja` file, or `chatml-tools`."""
    template_args: dict[str, Any] = Field(default_factory=dict)
    """Variables for the chat template, such as `enable_thinking`."""
    response_template: dict[str, Any] | None = None
    """How the model writes tool calls, as a response template of transformers. Unset, it is found from the template."""
    end_of_turn: bool = True
    """Ends a response at the chat template's end-of-turn token, even if the model doesn't declare it as EOS."""
    max_tokens: PositiveInt | None = None
    """The maximum prompt length. By default, the model's context length minus `sampling.max_tokens`."""
    overlong: Literal["error", "skip"] = "error"
    """What to do with a prompt over `prompt.max_tokens`. Prompts are never truncated."""

    def template_text(self) -> str:
        assert self.template
        name, file = self.template, Path(self.template)
        if re.fullmatch(r"[\w-]+", name):
            built_in = {each.stem: each for each in _TEMPLATES.glob("*.jinja")}
            if name not in built_in:
                raise UserError(f"prompt.template: there is no template '{name:.60}'. {suggest(name, built_in)}")
            file = built_in[name]
        elif not name.endswith(".jinja"):
            return name
        try:
            return file.expanduser().read_text("utf-8-sig")
        except (OSError, ValueError) as error:
            raise UserError(f"prompt.template: can't read {name}: {error}") from error


class MemorySettings(Settings):
    device_gb: PositiveFloat | None = None
    """Use at most this many GB of the device. A dry run takes it as the size of a card that isn't here."""
    tokens: PositiveInt | None = None
    """The most tokens in a micro-batch or a prefill chunk. Unset, a run chooses it to fit the device, and other
    jobs take 2,048 on a CPU and 8,192 elsewhere.
    """
    cache_gb: PositiveFloat | None = None
    """The size of the embedded sampler's KV cache, in GiB. Unset, it is chosen to fit the device."""
    gradient_checkpointing: bool | None = None
    """Recomputes each layer in the backward pass, which takes about a third longer. Unset, it is on if it must be."""

    @property
    def device_bytes(self) -> float | None:
        return self.device_gb and self.device_gb * 1e9

    def tokens_on(self, device_type: str) -> int:
        return self.tokens or (2048 if device_type == "cpu" else 8192)
