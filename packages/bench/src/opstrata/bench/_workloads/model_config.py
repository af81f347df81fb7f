"""Work out a model's sizes from the fields of its Hugging Face config."""

import math
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from opstrata.harness.calls.shapes import whole_number
from opstrata.harness.errors import UsageError

# Each shape key, and the names that configs give it. The first that is present counts.
_NAMES = {
    "hidden": ("hidden_size", "n_embd", "n_embed", "d_model", "dim"),
    "intermediate": (
        "intermediate_size_mlp",
        "dense_intermediate_size",
        "prefix_dense_intermediate_size",
        "block_ff_dim",
        "intermediate_size",
        "decoder_ffn_dim",
        "ffn_dim",
        "n_inner",
        "ffn_hidden_size",
        "d_ff",
        "dff",
    ),
    "query_heads": (
        "num_attention_heads_per_layer",
        "num_attention_heads",
        "decoder_attention_heads",
        "n_head",
        "n_heads",
        "num_heads",
    ),
    "kv_heads": (
        "num_key_value_heads",
        "n_kv_heads",
        "num_kv_heads",
        "n_head_kv",
        "kv_n_heads",
        "multi_query_group_num",
    ),
    "head_size": ("head_dim", "attention_head_dim", "kv_channels", "d_kv", "dim_head"),
    "vocab": ("vocab_size", "padded_vocab_size"),
    "experts": ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"),
    "top_k": (
        "num_experts_per_tok",
        "num_experts_per_token",
        "top_k_experts",
        "moe_topk",
        "moe_top_k",
        "moe_k",
    ),
    "expert_width": (
        "moe_intermediate_size",
        "expert_ffn_hidden_size",
        "intermediate_size",
        "ffn_hidden_size",
    ),
}
_HEAD_KEYS = ("query_heads", "kv_heads", "head_size")
_EXPERT_KEYS = ("experts", "top_k", "expert_width")
_SHARED_WIDTHS = ("shared_expert_intermediate_size", "shared_intermediate_size")
_NESTS = ("text_config", "llm_config", "language_config", "thinker_config")
_PER_LAYER = "differs from layer to layer"

# What no field of a config shows, by model type: the keys that it does not give, and why.
_NO_ATTENTION = _HEAD_KEYS, "it has no attention"
_RECURRENT = (*_HEAD_KEYS, "intermediate"), "it has neither attention nor an MLP of the usual form"
_EXCEPTIONS: dict[str, tuple[tuple[str, ...], str]] = {
    "falcon_mamba": _RECURRENT,
    "mamba": _RECURRENT,
    "mamba2": _RECURRENT,
    "xlstm": _RECURRENT,
    "rwkv": _NO_ATTENTION,
    "cpmant": (("vocab",), "its logits cover its prompts as well"),
    "doge": (_EXPERT_KEYS, "it has no experts that are gated MLPs"),
    "jetmoe": (_HEAD_KEYS, "its attention is a mixture of experts"),
    "nemotron_h": (("expert_width",), "its experts have no gate"),
}
# Their configs count the gate and the up projection together.
_DOUBLED_WIDTH = ("moshi", "recurrent_gemma", "qwen")


@dataclass
class ModelSizes:
    """The shape keys that a model gives.

    `unknown` says why it does not give some other keys. `rotated` has the sizes that only the
    rotary embedding has.
    """

    sizes: dict[str, int] = field(default_factory=dict)
    unknown: dict[str, str] = field(default_factory=dict)
    rotated: dict[str, int] = field(default_factory=dict)

    def for_op(self, keys: Collection[str]) -> dict[str, int]:
        """The sizes for an op whose generator takes these keys."""
        given = {key: self.sizes[key] for key in size_keys(keys) if key in self.sizes}
        if "rotary" in keys:
            given.update({key: size for key, size in self.rotated.items() if key in keys})
        return given

    def withhold(self, keys: Collection[str], reason: str) -> None:
        """Give none of these keys, for this reason."""
        for key in keys:
            self.sizes.pop(key, None)
            self.unknown[key] = reason


def size_keys(keys: Collection[str]) -> list[str]:
    """Those of an op's shape keys that are a model's to give."""
    sizes = [key for key in keys if key in _NAMES]
    if "top_k" in sizes and "experts" not in sizes:  # Such as a sampler's.
        sizes.remove("top_k")
    return sizes


def sizes_in(config: Mapping[str, Any], model: str) -> ModelSizes:
    """The sizes of the language model in `config`. `model` is its name in errors.

    Raises UsageError if the config has no hidden size, or a size that is no positive integer.
    """
    fields = _Fields(_language_model(config), model)
    found = ModelSizes()
    has_experts = _has_experts(fields)
    for key, names in _NAMES.items():
        if key in _EXPERT_KEYS and not has_experts:
            found.withhold([key], "it has no experts")
        elif name := fields.first(names):
            if fields.varies(name):
                found.withhold([key], f"its {name} {_PER_LAYER}")
            else:
                found.sizes[key] = fields.size(name)
    if "hidden" not in found.sizes:
        raise UsageError(f"{model}: its config has no hidden_size, so it gives no shapes")
    _complete_mlp(found, fields, has_experts)
    _complete_heads(found, fields)
    _complete_rotary(found, fields)
    if fields.model_type in _EXCEPTIONS:
        found.withhold(*_EXCEPTIONS[fields.model_type])
    return found


@dataclass(frozen=True)
class _Fields:
    """A config's fields, read as sizes."""

    config: Mapping[str, Any]
    model: str

    @property
    def model_type(self) -> str:
        return str(self.config.get("model_type"))

    def get(self, name: str) -> Any:
        return self.config.get(name)

    def first(self, names: Collection[str]) -> str | None:
        return next((name for name in names if self.get(name) is not None), None)

    def varies(self, name: str) -> bool:
        value = self.get(name)
        if isinstance(value, list):
            return any(member != value[0] for member in value)
        others = [self.get(f"{kind}_{name}") for kind in ("global", "swa")]
        others.append(self.get(name.replace("num_", "num_global_")))
        layers = self.get("per_layer_config")
        if isinstance(layers, dict):
            others += [layer.get(name) for layer in layers.values() if isinstance(layer, dict)]
        return any(other not in (None, value) for other in others)

    def count(self, name: str) -> int:
        """A whole number, which is 0 if the field is absent or negative."""
        value = self.get(name)
        if isinstance(value, list) and value:  # One for each layer.
            value = value[0]
        if value is None or (type(value) is int and value < 0):
            return 0
        try:
            return whole_number(value)
        except ValueError as error:
            raise UsageError(f"{self.model}: {name}: {error}") from None

    def size(self, name: str) -> int:
        if size := self.count(name):
            return size
        raise UsageError(f"{self.model}: {name} is {self.get(name)!r:.40}, and must be positive")

    def factor(self, name: str) -> float:
        """A positive number, which is 1 if the field is absent."""
        value = self.get(name)
        if value is None:
            return 1.0
        if type(value) not in (int, float) or not 0 < value < 2**20:
            raise UsageError(f"{self.model}: {name}: {value!r:.40} is not a positive number")
        return float(value)


def _language_model(config: Mapping[str, Any]) -> dict[str, Any]:
    config = {name.strip().lower(): value for name, value in config.items()}
    for nest in _NESTS:
        if isinstance(config.get(nest), dict):
            # The outer hidden_size of such a model may be its projector's.
            return {"vocab_size": config.get("vocab_size"), **_language_model(config[nest])}
    for part in ("attn_config", "ffn_config", "rope_parameters"):
        if isinstance(config.get(part), dict):
            config = {**config[part], **config}
    return config


def _has_experts(fields: _Fields) -> bool:
    name = fields.first(_NAMES["experts"])
    if name is None or fields.get("enable_moe_block") is False or fields.get("is_moe") is False:
        return False
    return fields.count(name) > 1


def _has_dense_layers(fields: _Fields) -> bool:
    """Whether a model with experts has a plain MLP in some layers."""
    if isinstance(kinds := fields.get("mlp_layer_types"), list):
        return "dense" in kinds
    if isinstance(kinds := fields.get("layers_block_type"), list):
        return "mlp" in kinds
    if isinstance(sparse := fields.get("moe_layers"), list):
        return len(sparse) < fields.count("num_hidden_layers")
    if isinstance(sparse := fields.get("moe_layer_freq"), list):
        return 0 in sparse
    leading = ("first_k_dense_replace", "num_dense_layers", "moe_layer_start_index")
    if any(map(fields.count, leading)):
        return True
    periods = (
        "decoder_sparse_step",
        "interleave_moe_layer_step",
        "moe_layer_interval",
        "moe_layer_freq",
        "expert_layer_period",
    )
    if any(fields.count(name) > 1 for name in periods):
        return True
    # The last two have a plain MLP beside the experts of each layer.
    return any(map(fields.get, ("mlp_only_layers", "enable_moe_block", "expert_ffn_hidden_size")))


def _complete_mlp(found: ModelSizes, fields: _Fields, has_experts: bool) -> None:
    sizes = found.sizes
    if has_experts:
        if fields.get("moe_latent_size"):
            found.withhold(["expert_width"], "its experts are narrower than its hidden size")
        if not _has_dense_layers(fields):  # Any other width in its config is of no layer.
            if shared := next(filter(fields.count, _SHARED_WIDTHS), None):
                sizes["intermediate"] = fields.size(shared)
            elif "expert_width" in sizes:
                sizes["intermediate"] = sizes["expert_width"]
            else:
                found.withhold(["intermediate"], "it has no dense MLP")
        return
    if not fields.first(_NAMES["experts"]):
        counts = [n for n, value in fields.config.items() if type(value) is int and value > 1]
        if name := next((n for n in counts if re.search("experts?$|^moe_", n)), None):
            reason = f"its {name} describes experts in a way that is not known"
            found.withhold([*_EXPERT_KEYS, "intermediate"], reason)
            return
    if fields.get("use_double_wide_mlp") and fields.count("num_kv_shared_layers"):
        found.withhold(["intermediate"], f"its MLP's width {_PER_LAYER}")
    elif "intermediate" in sizes and fields.model_type in _DOUBLED_WIDTH:
        sizes["intermediate"] //= 2
    elif "intermediate" in sizes and fields.model_type == "lfm2":
        sizes["intermediate"] = _lfm2_width(sizes["intermediate"], fields)
    elif fields.model_type == "granitemoehybrid" and fields.get("shared_intermediate_size"):
        sizes["intermediate"] = fields.size("shared_intermediate_size")
    elif "intermediate" not in sizes and "intermediate" not in found.unknown:
        if fields.get("n_embd") or fields.model_type in ("bloom", "falcon", "gpt_neo"):
            sizes["intermediate"] = 4 * sizes["hidden"]


def _lfm2_width(width: int, fields: _Fields) -> int:
    if fields.get("block_auto_adjust_ff_dim") is False:
        return width
    width = 2 * width // 3
    if fields.config.get("block_ffn_dim_multiplier", 1.0) is None:
        return width
    multiple = fields.count("block_multiple_of") or 256
    return multiple * math.ceil(int(fields.factor("block_ffn_dim_multiplier") * width) / multiple)


def _complete_heads(found: ModelSizes, fields: _Fields) -> None:
    sizes, defaults = found.sizes, {}
    if fields.get("kv_lora_rank"):
        # Only the rotated part of a head is an ordinary one, and all heads share one such key.
        if fields.get("qk_rope_head_dim"):
            found.rotated.update(kv_heads=1, head_size=fields.size("qk_rope_head_dim"))
        found.withhold(["kv_heads", "head_size"], "it has latent attention")
        return
    if heads := sizes.get("query_heads"):
        if fields.get("multi_query") is True and not fields.get("new_decoder_architecture"):
            sizes["kv_heads"] = 1
        defaults["kv_heads"] = heads
        if sizes["hidden"] % heads == 0:
            defaults["head_size"] = sizes["hidden"] // heads
    if fields.model_type.startswith("gemma"):
        defaults["head_size"] = 256  # Their configs leave out what equals this default.
    for key, size in defaults.items():
        if key not in found.unknown:
            sizes.setdefault(key, size)
    if "head_size" in sizes and fields.count("v_head_dim") not in (0, sizes["head_size"]):
        found.rotated["head_size"] = sizes["head_size"]
        found.withhold(["head_size"], "its keys and its values differ in size")


def _complete_rotary(found: ModelSizes, fields: _Fields) -> None:
    head_size = found.rotated.get("head_size", found.sizes.get("head_size"))
    if head_size is None or fields.get("kv_lora_rank"):
        return
    share = fields.first(("partial_rotary_factor", "rotary_pct", "rope_pct"))
    shares = {1.0 if share is None else fields.factor(share)}
    if isinstance(by_layer_type := fields.get("rope_parameters"), dict):
        parts = [_Fields(p, fields.model) for p in by_layer_type.values() if isinstance(p, dict)]
        given = [part for part in parts if share is None or part.get(share) is not None]
        shares = {part.factor("partial_rotary_factor") for part in given} or shares
    if len(shares) > 1:
        found.unknown["rotary"] = f"its partial_rotary_factor {_PER_LAYER}"
        return
    if share is None and fields.model_type == "minimax_m3_vl_text":
        found.unknown["rotary"] = "its config has a rotary_dim that transformers does not use"
        return
    rotary = int(head_size * shares.pop()) // 2 * 2
    if fields.model_type == "chatglm":
        rotary = head_size // 2
    elif share is None and (name := fields.first(("rotary_dim", "qk_rope_head_dim"))):
        rotary = fields.size(name)
    if rotary < head_size:
        found.rotated["rotary"] = rotary
