"""Finds a model in a folder or on the Hub. It imports no torch, so that a wrong name fails at once."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils import validate_repo_id
from safetensors import SafetensorError

from forkwise.core.errors import UserError
from forkwise.models.settings import ModelSettings

ACCESS_ARGUMENTS = {"cache_dir", "local_files_only", "token", "proxies"}
HUB_ARGUMENTS = {"revision", "subfolder", *ACCESS_ARGUMENTS}


def locate(settings: ModelSettings) -> tuple[str, str | None]:
    """Returns the base model's name or path, and the adapter's if `model.name` is an adapter."""
    if settings.loaded is not None:
        return settings.loaded.name_or_path, None
    name = _folder_or_repository(settings.name)
    if not _is_adapter(name, settings):
        return name, None
    import peft

    return peft.PeftConfig.from_pretrained(name, **_hub_arguments(settings)).base_model_name_or_path, name


def trains_adapter(settings: ModelSettings) -> bool:
    """Returns whether the model gets a new adapter, or has one. A wrong name is left for `check_exists` to explain."""
    if settings.lora or settings.loaded is not None:
        return bool(settings.lora) or hasattr(settings.loaded, "peft_config")
    with contextlib.suppress(OSError, ValueError, TypeError, RuntimeError, UserError):
        name = _folder_or_repository(settings.name)
        if Path(name).is_dir():  # Transformers is slow to import, and a mistake in the data shouldn't wait for it.
            return Path(name, settings.load_args.get("subfolder") or "", "adapter_config.json").is_file()
        return "/" in name and _is_adapter(name, settings)
    return False


def check_exists(settings: ModelSettings) -> None:
    """Raises a UserError if the name is neither a model nor an adapter."""
    if settings.loaded is not None:
        return
    with explaining_load_errors(settings.name):
        name = _folder_or_repository(settings.name)
        if not (_is_adapter(name, settings) or _has_config(name, settings)):
            raise FileNotFoundError("it has no config.json.")


@contextlib.contextmanager
def explaining_load_errors(name: str) -> Iterator[None]:
    try:
        yield
    except ImportError as error:  # Some families need another package, as Gemma 3n needs timm.
        raise UserError(f"Can't load the model '{name}': {' '.join(str(error).split())}") from error
    except (OSError, ValueError, TypeError, AttributeError, SafetensorError) as error:
        cause = str(error).strip().splitlines()[0]
        if "trust_remote_code=True" in str(error):
            cause = "it needs code of its own. If you trust that code, set model.load_args.trust_remote_code=true."
        raise UserError(f"Can't load the model '{name}': {cause}") from error


def _folder_or_repository(name: str) -> str:
    """A run's folder stands for the model that the run exported."""
    path = Path(name).expanduser()
    if (path / "config.toml").exists():
        if not (path / "model").is_dir():
            raise UserError(f"The run in {path} has no model yet. Finish it with --resume.")
        path /= "model"
    if path.is_dir():
        return str(path.resolve())
    try:
        validate_repo_id(name)
    except HFValidationError as error:
        raise FileNotFoundError("there is no such folder. A model on the Hub is written as owner/name.") from error
    return name


def _is_adapter(name: str, settings: ModelSettings) -> bool:
    from transformers.utils import find_adapter_config_file  # It takes a second to import.

    return bool(find_adapter_config_file(name, **_hub_arguments(settings)))


def _has_config(name: str, settings: ModelSettings) -> bool:
    from transformers.utils import cached_file

    return "config" in settings.load_args or bool(cached_file(name, "config.json", **_hub_arguments(settings)))


def _hub_arguments(settings: ModelSettings) -> dict[str, Any]:
    return {key: value for key, value in settings.load_args.items() if key in HUB_ARGUMENTS}
