"""Loads and saves LoRA's adapters apart from their base, in the layout of PEFT."""

import json
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from jaxrl.core import ConfigError, files, lockstep
from jaxrl.llm.models import checkpoint, hub_config, hub_tensors, sharding
from jaxrl.llm.models.decoder import Decoder, checked_precision
from jaxrl.llm.models.hub_tensors import EMBEDDING, fetched
from jaxrl.llm.models.layers import Adapter
from jaxrl.llm.models.peft_adapter import PREFIX, check_layout, factor_names
from jaxrl.llm.models.source import ADAPTER_CONFIG, ADAPTER_WEIGHTS, Source
from jaxrl.llm.models.tokenizer import Tokenizer


def load_adapters(
    name: files.PathLike,
    *,
    dtype: Any = "float32",
    mesh: Mesh | None = None,
    revision: str | None = None,
    base: files.PathLike | None = None,
) -> Decoder:
    """The base of a PEFT adapter, with the adapters of its blocks unmerged, in `model.adapters`.

    It takes what `load_model` does, which merges them.
    """
    dtype = checked_precision(dtype)
    mesh = None if mesh is None else sharding.checked_mesh(mesh)
    source = Source(name, revision, base=base)
    if (adapter := checkpoint.read_adapter(source)) is None:
        raise ConfigError(f"{name} has no {ADAPTER_CONFIG}. Load a whole model with load_model.")
    model = checkpoint.read_model(source, dtype, mesh, merge_blocks=False)
    adapters = [
        {
            matrix: adapter.low_rank(module)
            for matrix in layer
            if layer[matrix].ndim == 2
            and (module := hub_tensors.module_name(index, matrix)) in adapter.modules
        }
        for index, layer in enumerate(model.params["layers"])
    ]
    devices = sharding.sharding(mesh, ()) if mesh else None
    return model.replace(adapters=jax.tree.map(lambda x: lockstep.put(x, devices), adapters))


def save_adapters(
    folder: files.PathLike,
    model: Decoder,
    tokenizer: Tokenizer | None = None,
    *,
    base: files.PathLike,
    revision: str | None = None,
) -> None:
    """Writes a model's adapters to a new folder in PEFT's layout, whole or not at all.

    `base` and `revision` are what `load_model` was given. The model's other weights must still be
    those, since the folder names them and does not hold them.
    """
    if not any(model.adapters or ()):
        raise ConfigError("This model has no adapters. Save all its weights with save_model.")
    check_layout(model.architecture)
    checkpoint.check_single(model)
    _check_base(model, source := Source(base, revision))
    write_adapters(folder, model.adapters or [], tokenizer, source)


def write_adapters(
    folder: files.PathLike,
    adapters: Sequence[dict[str, Adapter]],
    tokenizer: Tokenizer | None,
    start: Source,
) -> None:
    """Those that were trained on `start`. If that is an adapter too, one adapter does both."""
    low_rank = {
        hub_tensors.module_name(index, matrix): adapter
        for index, layer in enumerate(jax.tree.map(fetched, adapters))
        for matrix, adapter in layer.items()
    }
    if any(adapter.down.ndim != 2 for adapter in low_rank.values()):
        raise ConfigError("This is a batch of adapters. Save one model's at a time.")
    name, commit = (start.base or start).address
    config: dict[str, Any] = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "bias": "none"}
    config |= {"base_model_name_or_path": name, "revision": commit, "inference_mode": True}
    tensors = {}
    if earlier := checkpoint.read_adapter(start):
        for module in earlier.modules:
            first = earlier.low_rank(module)
            low_rank[module] = _joined(first, low_rank[module]) if module in low_rank else first
        tensors = earlier.whole_tensors()
        config |= {"modules_to_save": earlier.options.saved_modules or None}
        config |= {"ensure_weight_tying": True} if earlier.options.keeps_tying else {}

    # Servers such as vLLM want one rank and one scale, and not PEFT's patterns.
    rank = max((len(x.down) for x in low_rank.values()), default=1)
    scales = {x.scale for x in low_rank.values()}
    scale = scales.pop() if len(scales) == 1 else 1.0
    for module, adapter in low_rank.items():
        down, up = _factors(adapter, rank, scale)
        pair = (up.T, down.T) if module == EMBEDDING else (down, up)
        tensors |= zip(factor_names(module), pair, strict=True)
    alpha = round(scale * rank, 12)
    config |= {"r": rank, "lora_alpha": int(alpha) if alpha == int(alpha) else alpha}
    config["target_modules"] = _short_names(
        low_rank, checkpoint.read_architecture(start).num_layers
    )

    texts = {**(tokenizer.files if tokenizer else {}), ADAPTER_CONFIG: json.dumps(config, indent=2)}

    def write() -> None:
        shapes = {PREFIX + name: x.shape for name, x in tensors.items()}
        with hub_tensors.new_folder(folder, texts) as staging:
            hub_tensors.write_tensors(
                staging / ADAPTER_WEIGHTS, shapes, "float32", tensors.values()
            )

    hub_tensors.write_once(adapters, write)


def _check_base(model: Decoder, source: Source) -> None:
    ours, theirs = (
        hub_config.write_architecture(x)
        for x in (model.architecture, checkpoint.read_architecture(source))
    )
    others = [name for name in ours if ours[name] != theirs.get(name)]
    if not others:
        with checkpoint.stored_model(source, "float32") as stored:
            pairs = zip(
                jax.tree.leaves_with_path(model.params), jax.tree.leaves(stored.params), strict=True
            )
            others = [
                hub_tensors.hub_name(path)
                for (path, x), weight in pairs
                if not np.array_equal(fetched(x), weight[...].astype(x.dtype))
            ]
    if others:
        raise ConfigError(
            f"{source.name} is not the base of these adapters: it has another {others[0]}. Name "
            "the checkpoint that has this model's weights, or save them all with save_model."
        )


def _joined(first: Adapter, second: Adapter) -> Adapter:
    """One that adds what both do."""
    ups = first.scale * first.up, second.scale * second.up
    down: Any = np.concatenate([first.down, second.down])
    up: Any = np.concatenate(ups, axis=1)
    return Adapter(down=down, up=up, scale=1.0)


def _factors(adapter: Adapter, rank: int, scale: float) -> tuple[Any, Any]:
    """Those that add the same under this rank and scale."""
    up = adapter.up if adapter.scale == scale else adapter.up * (adapter.scale / scale)
    added = (0, rank - len(adapter.down))
    return np.pad(adapter.down, (added, (0, 0))), np.pad(up, ((0, 0), added))


def _short_names(modules: dict[str, Adapter], num_layers: int) -> list[str]:
    """A matrix that has an adapter in every block is named once."""
    ends = [module.rpartition(".")[2] for module in modules]
    pairs = zip(modules, ends, strict=True)
    return sorted({end if ends.count(end) == num_layers else module for module, end in pairs})
