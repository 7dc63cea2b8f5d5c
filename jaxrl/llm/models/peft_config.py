"""What the `adapter_config.json` of PEFT says about each module of a model."""

import math
import re
from collections.abc import Iterable
from typing import Any

from jaxrl.core import ConfigError, checked
from jaxrl.llm.models.hub_config import unsupported
from jaxrl.llm.models.hub_tensors import EMBEDDING, HEAD

_ALLOWED: dict[str, tuple[Any, ...]] = {
    "peft_type": ("LORA",),
    "task_type": ("CAUSAL_LM", None),
    "bias": ("none", None),
    # The others, such as PiSSA's and LoftQ's, take their first adapters out of the base's weights.
    "init_lora_weights": (True, False, "gaussian", "eva", "orthogonal", None),
}
_READ = {
    *("r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("modules_to_save", "ensure_weight_tying", "base_model_name_or_path", "revision"),
}
# They matter only in training, or under another option that is refused.
_WITHOUT_EFFECT = {
    *("auto_mapping", "peft_version", "inference_mode", "runtime_config", "lora_dropout"),
    *("megatron_core", "qalora_group_size", "eva_config", "corda_config", "loftq_config"),
}
_DEFAULT_RANK = _DEFAULT_ALPHA = 8
_DEFAULT_TARGETS = ["q_proj", "v_proj"]  # Those of all three families.


class LoraOptions:
    """Refuses, by name, any option that is set and is not known to be plain LoRA."""

    def __init__(self, config: dict[str, Any]) -> None:
        for name, allowed in _ALLOWED.items():
            if config.get(name) not in allowed:
                raise unsupported(name, config.get(name), *filter(None, allowed))
        for name in sorted(config.keys() - _ALLOWED.keys() - _READ - _WITHOUT_EFFECT):
            if config[name] or config[name] == {}:  # An empty config may turn its method on.
                raise unsupported(name, config[name])
        self._config = config
        self.saved_modules = _names("modules_to_save", config.get("modules_to_save"))
        self.keeps_tying = bool(config.get("ensure_weight_tying"))

    def saves(self, module: str) -> bool:
        """Whether the adapter has a whole copy of it."""
        return _is_named(module, self.saved_modules)

    def targets(self, module: str) -> bool:
        """Whether a module that holds a matrix has a low-rank adapter."""
        named = self._config.get("target_modules") or _DEFAULT_TARGETS
        if self.saves(module) or _selects("exclude_modules", self._config, module):
            return False
        if isinstance(named, str) and named.lower() == "all-linear":
            return module not in (EMBEDDING, HEAD)
        if not _selects("target_modules", {"target_modules": named}, module):
            return False
        return isinstance(named, str) or module in named or self._is_in_chosen_layer(module)

    def rank(self, module: str) -> int:
        """That of a module's adapter."""
        rank = self._value(module, "rank_pattern", "r", _DEFAULT_RANK)
        return int(checked("r", rank, int, minimum=1))

    def scale(self, module: str) -> float:
        """What its product is multiplied by."""
        alpha = self._value(module, "alpha_pattern", "lora_alpha", _DEFAULT_ALPHA)
        rank = self.rank(module)
        divisor = math.sqrt(rank) if self._config.get("use_rslora") else rank
        return float(checked("lora_alpha", alpha, float) / divisor)

    def _is_in_chosen_layer(self, module: str) -> bool:
        chosen = self._config.get("layers_to_transform")
        if chosen in (None, []):
            return True
        chosen = chosen if isinstance(chosen, list) else [chosen]
        lists = self._config.get("layers_pattern") or "layers"
        lists = _names("layers_pattern", [lists] if isinstance(lists, str) else lists)
        return any(
            _matches("layers_pattern", rf"(.*\.)?{name}\.{layer}\..*", module)
            for name in lists
            for layer in checked("layers_to_transform", chosen, tuple[int, ...])
        )

    def _value(self, module: str, patterns: str, option: str, default: int) -> Any:
        values = self._config.get(patterns) or {}
        if not isinstance(values, dict):
            raise unsupported(patterns, values)
        found = (x for key, x in values.items() if _matches(patterns, rf"(.*\.)?({key})", module))
        return next(found, self._config.get(option, default))


def _selects(option: str, config: dict[str, Any], module: str) -> bool:
    """The option is one regular expression, or a list of the ends of names."""
    if isinstance(value := config.get(option), str):
        return _matches(option, value, module)
    return _is_named(module, _names(option, value))


def _names(option: str, value: Any) -> tuple[str, ...]:
    return tuple(checked(option, value or (), tuple[str, ...]))


def _is_named(module: str, names: Iterable[str]) -> bool:
    return any(f".{module}".endswith(f".{name}") for name in names)


def _matches(option: str, pattern: str, module: str) -> bool:
    try:
        return re.fullmatch(pattern, module) is not None
    except re.error as error:
        raise ConfigError(f"{option} holds no regular expression: {error}.") from error
