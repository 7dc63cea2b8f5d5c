"""Translates between an `Architecture` and the `config.json` of transformers."""

from typing import Any

from jaxrl.core import ConfigError, describe, files
from jaxrl.core.archive import earlier_values
from jaxrl.llm.models.architecture import Architecture, RotaryScaling

OWN_TYPE = "jaxrl"
"""The `model_type` of what transformers has no class for."""

_CLASSES = {"llama": "LlamaForCausalLM", "qwen2": "Qwen2ForCausalLM", "qwen3": "Qwen3ForCausalLM"}
_SIZES = {
    "vocab_size": "vocab_size",
    "hidden_size": "hidden_size",
    "mlp_size": "intermediate_size",
    "num_layers": "num_hidden_layers",
    "num_heads": "num_attention_heads",
}
_OPTIONS = {
    "num_kv_heads": "num_key_value_heads",
    "head_size": "head_dim",
    "max_length": "max_position_embeddings",
    "norm_eps": "rms_norm_eps",
    "tie_embeddings": "tie_word_embeddings",
}
_QWEN_DEFAULTS = {"num_key_value_heads": 32, "max_position_embeddings": 32_768}
_DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": {},
    "qwen2": _QWEN_DEFAULTS,
    "qwen3": _QWEN_DEFAULTS | {"head_dim": 128},
}
_SCALING = {
    "factor": "factor",
    "original_length": "original_max_position_embeddings",
    "slow_turns": "low_freq_factor",
    "fast_turns": "high_freq_factor",
}
# Options that change what the model computes, and the values that leave it as ours.
_ALLOWED: dict[str, tuple[Any, ...]] = {
    "hidden_act": ("silu", "swish"),
    "use_sliding_window": (False,),
    "partial_rotary_factor": (1,),
    "is_causal": (True,),
    "quantization_config": (),
    "auto_map": ({},),
}


def read_architecture(config: dict[str, Any]) -> Architecture:
    """Refuses, by name, whatever would make transformers compute something else."""
    family = config.get("model_type")
    if family == OWN_TYPE:
        return _read_own(config)
    if not isinstance(family, str) or family not in _CLASSES:
        raise unsupported("model_type", family, *_CLASSES)
    if config.get("architectures") not in (None, [_CLASSES[family]]):
        raise unsupported("architectures", config["architectures"], _CLASSES[family])
    rotary = config.get("rope_scaling") or config.get("rope_parameters") or {}
    if not isinstance(rotary, dict):
        raise unsupported("rope_scaling", rotary)
    config = _DEFAULTS[family] | {"tie_word_embeddings": False} | config | rotary
    for name, allowed in _ALLOWED.items():
        if config.get(name) not in (None, *allowed):
            raise unsupported(name, config[name], *allowed)
    if config.get("layer_types") and set(map(str, config["layer_types"])) != {"full_attention"}:
        raise unsupported("layer_types", config["layer_types"], "full_attention")
    has_bias = config.get("attention_bias", False) if family != "qwen2" else False
    return Architecture(
        **_renamed(config, _SIZES),
        **{ours: config[theirs] for ours, theirs in _OPTIONS.items() if theirs in config},
        qkv_bias=has_bias or family == "qwen2",
        output_bias=has_bias,
        mlp_bias=config.get("mlp_bias", False) if family == "llama" else False,
        qk_norm=family == "qwen3",
        rotary_base=config.get("rope_theta", 10_000.0),
        rotary_scaling=_read_scaling(rotary),
    )


def write_architecture(a: Architecture) -> dict[str, Any]:
    """The config of the family that computes the same, if there is one."""
    family = family_of(a)
    if family is None:
        options = {name: x for name, x in describe(a).items() if name != "type"}
        return {"model_type": OWN_TYPE, "format_version": files.FORMAT_VERSION, "options": options}
    a = a.replace(num_kv_heads=a.key_heads, head_size=a.head_width)
    config = {theirs: getattr(a, ours) for ours, theirs in (_SIZES | _OPTIONS).items()}
    config |= {"model_type": family, "architectures": [_CLASSES[family]], "hidden_act": "silu"}
    # These two names are read by transformers 4 and 5 alike.
    config |= {"rope_theta": a.rotary_base, "rope_scaling": _write_scaling(a.rotary_scaling)}
    config |= {"attention_bias": a.output_bias} if family != "qwen2" else {}
    return config | ({"mlp_bias": a.mlp_bias} if family == "llama" else {})


def family_of(a: Architecture) -> str | None:
    """The `model_type` under which transformers computes the same, if there is one."""
    if a.has_delta_rule or not a.causal:
        return None
    if a.qkv_bias != a.output_bias:
        return "qwen2" if a.qkv_bias and not (a.qk_norm or a.mlp_bias) else None
    if a.qk_norm:
        return None if a.mlp_bias else "qwen3"
    return None if a.hidden_size % a.num_heads else "llama"


def _read_own(config: dict[str, Any]) -> Architecture:
    if config.get("format_version") not in range(1, files.FORMAT_VERSION + 1):
        raise ConfigError(f"format_version={config.get('format_version')} needs a later jaxrl.")
    if not isinstance(options := config.get("options"), dict):
        raise ConfigError("options is missing.")
    if isinstance(scaling := options.get("rotary_scaling"), dict):
        named = {name: x for name, x in scaling.items() if name != "type"}
        options = options | {
            "rotary_scaling": RotaryScaling(**earlier_values(RotaryScaling) | named)
        }
    return Architecture(**earlier_values(Architecture) | options)


def _read_scaling(rotary: dict[str, Any]) -> RotaryScaling | None:
    kind = rotary.get("rope_type", rotary.get("type", "default"))
    if kind not in ("default", "linear", "llama3"):
        raise unsupported("rope_type", kind, "default", "linear", "llama3")
    if kind == "default":
        return None
    return RotaryScaling(**_renamed(rotary, _SCALING if kind == "llama3" else {"factor": "factor"}))


def _write_scaling(scaling: RotaryScaling | None) -> dict[str, Any] | None:
    if scaling is None:
        return None
    if scaling.original_length is None:
        return {"rope_type": "linear", "factor": scaling.factor}
    return {"rope_type": "llama3"} | {x: getattr(scaling, ours) for ours, x in _SCALING.items()}


def _renamed(config: dict[str, Any], names: dict[str, str]) -> dict[str, Any]:
    if missing := [theirs for theirs in names.values() if config.get(theirs) is None]:
        raise ConfigError(f"{missing[0]} is missing.")
    return {ours: config[theirs] for ours, theirs in names.items()}


def unsupported(name: str, value: Any, *allowed: Any) -> ConfigError:
    """The refusal of an option's value."""
    choices = f" jaxrl takes {', '.join(map(str, allowed))}." if any(allowed) else ""
    return ConfigError(f"{name}={value!r:.100} is not supported.{choices}")
