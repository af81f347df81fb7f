"""Find and read the config.json of the model that a user names."""

import json
import re
from pathlib import Path

from opstrata.bench._workloads.model_config import ModelSizes, sizes_in
from opstrata.harness import files
from opstrata.harness.calls.shape_files import MAX_BYTES
from opstrata.harness.errors import UsageError
from opstrata.platforms.internal import nearest

# Only for suggestions, beside the models in the local cache.
_WELL_KNOWN = (
    "HuggingFaceTB/SmolLM2-135M",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "Qwen/Qwen2.5-7B",
    "meta-llama/Llama-3.1-8B",
    "meta-llama/Llama-3.1-70B",
)


def model_sizes(model: str) -> ModelSizes:
    """The sizes of `model`, which is a Hugging Face id, a folder or a config file.

    Raises UsageError if there is no such config, or if it is not a model's.
    """
    try:
        path = _find_config(model)
    except (OSError, RuntimeError) as error:
        raise UsageError(f"cannot read the model {model!r:.80}: {error!s:.80}") from None
    text = files.read_text(path, 8 * MAX_BYTES)
    try:
        config = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is damaged or is not JSON: {error}") from None
    if not isinstance(config, dict):
        raise UsageError(f"{path} is not a model's config: it holds no JSON object")
    return sizes_in(config, model)


def _find_config(model: str) -> Path:
    path = Path(model).expanduser()
    if path.is_dir():
        if not (path / "config.json").is_file():
            raise UsageError(f"the folder {model} holds no config.json")
        return path / "config.json"
    if path.exists():
        return path
    if path.suffix == ".json" or not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", model):
        beside = [str(each) for each in path.parent.iterdir()] if path.parent.is_dir() else []
        raise UsageError(f"there is no file or folder {model}{_suggestion(str(path), beside)}")
    return _download(model)


def _download(model: str) -> Path:
    try:
        import huggingface_hub as hub
    except ImportError:
        raise UsageError(f"{model} needs huggingface-hub; or give a config.json") from None
    try:
        return Path(hub.hf_hub_download(model, "config.json"))
    except Exception as error:  # The hub and its HTTP client have many kinds.
        kind = type(error).__name__
        cause = {
            "RepositoryNotFoundError": "the hub has no such model, or it is private",
            "GatedRepoError": "it is gated; run `hf auth login`",
            "RemoteEntryNotFoundError": "it has no config.json",
            "LocalEntryNotFoundError": "it is not cached, and the hub is offline or refused it",
        }.get(kind, f"the hub did not serve it ({kind})")
        cached = Path(hub.constants.HF_HUB_CACHE).glob("models--*/snapshots")
        known = [each.parent.name.removeprefix("models--").replace("--", "/") for each in cached]
        known += [*_WELL_KNOWN, *(str(each.parent) for each in Path().glob("*/config.json"))]
        others = [name for name in known if name != model]
        hint = "" if model in known else _suggestion(model, others)
        raise UsageError(f"cannot get the model {model!r}: {cause}{hint}") from None


def _suggestion(name: str, known: list[str]) -> str:
    found = nearest(name, known)
    return "" if found is None else f"; did you mean {found!r}?"
