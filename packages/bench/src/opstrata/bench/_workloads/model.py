"""A model's sizes, from its Hugging Face config.json."""

import difflib
import re
from pathlib import Path
from typing import Any

from opstrata.bench._workloads.shapes import MAX_BYTES, whole_number
from opstrata.verify import _files
from opstrata.verify._errors import UsageError

# Each shape key, and the names that configs give it.
_NAMES = {
    "hidden": ("hidden_size", "n_embd", "d_model", "dim"),
    "intermediate": ("intermediate_size", "ffn_dim", "n_inner", "ffn_hidden_size", "d_ff"),
    "query_heads": ("num_attention_heads", "n_head", "n_heads", "num_heads"),
    "kv_heads": (
        "num_key_value_heads",
        "n_kv_heads",
        "num_kv_heads",
        "n_head_kv",
        "kv_n_heads",
        "multi_query_group_num",
    ),
    "head_size": ("qk_rope_head_dim", "head_dim", "kv_channels", "d_kv"),
    "vocab": ("vocab_size", "padded_vocab_size"),
}
SIZE_KEYS = tuple(_NAMES)
_NESTS = ("text_config", "llm_config", "language_config", "thinker_config")
# Only for suggestions, beside the models in the local cache.
_WELL_KNOWN = (
    "HuggingFaceTB/SmolLM2-135M",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "Qwen/Qwen2.5-7B",
    "meta-llama/Llama-3.1-8B",
    "meta-llama/Llama-3.1-70B",
)


def model_sizes(model: str) -> dict[str, int]:
    """From a Hugging Face id, a folder or a file. A size that the config lacks is left out."""
    try:
        path = _find_config(model)
    except (OSError, RuntimeError) as error:
        raise UsageError(f"cannot read the model {model!r:.80}: {error!s:.80}") from None
    config = _files.parse_json(_files.read_bytes(path, 8 * MAX_BYTES), path)
    if not isinstance(config, dict):
        raise UsageError(f"{path} is not a model's config: it holds no JSON object")
    config = _language_model(config)

    sizes = {}
    for key, names in _NAMES.items():
        if name := next((name for name in names if config.get(name) is not None), None):
            sizes[key] = _size(config[name], f"{model}: {name}")
    if "hidden" not in sizes:
        raise UsageError(f"{model}: its config has no hidden_size, so it gives no shapes")
    if "n_embd" in config:
        sizes.setdefault("intermediate", 4 * sizes["hidden"])
    if str(config.get("model_type")).startswith("gemma"):
        sizes.setdefault("head_size", 256)  # Their configs leave out what equals this default.
    if heads := sizes.get("query_heads"):
        if config.get("multi_query") is True and not config.get("new_decoder_architecture"):
            sizes["kv_heads"] = 1
        sizes.setdefault("kv_heads", heads)
        if sizes["hidden"] % heads == 0:
            sizes.setdefault("head_size", sizes["hidden"] // heads)
    share = config.get("partial_rotary_factor") or config.get("rotary_pct")
    if isinstance(share, float) and 0 < share < 1 and "head_size" in sizes:
        sizes["rotary"] = int(sizes["head_size"] * share) // 2 * 2
    return sizes


def _language_model(config: dict[str, Any]) -> dict[str, Any]:
    config = {name.strip().lower(): value for name, value in config.items()}
    for nest in _NESTS:
        if isinstance(config.get(nest), dict):
            # The outer hidden_size of such a model may be its projector's.
            return {"vocab_size": config.get("vocab_size"), **_language_model(config[nest])}
    for part in ("attn_config", "ffn_config", "rope_parameters"):
        if isinstance(config.get(part), dict):
            config = {**config[part], **config}
    return config


def _size(value: Any, where: str) -> int:
    if isinstance(value, list) and value:  # One for each layer.
        if any(member != value[0] for member in value):
            raise UsageError(f"{where} differs from layer to layer; give sizes with --shape")
        value = value[0]
    try:
        size = whole_number(value)
    except ValueError as error:
        raise UsageError(f"{where}: {error}") from None
    if not size:
        raise UsageError(f"{where} is 0")
    return size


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
    nearest = difflib.get_close_matches(name, known, n=1)
    return f"; did you mean {nearest[0]!r}?" if nearest else ""
