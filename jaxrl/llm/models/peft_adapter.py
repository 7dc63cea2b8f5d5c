"""Reads an adapter in PEFT's layout, and accounts for every tensor in it."""

from typing import Any

import jax
import numpy as np

from jaxrl.core import ConfigError, StorageError
from jaxrl.llm.models import hub_config
from jaxrl.llm.models.architecture import Architecture, describe_weights
from jaxrl.llm.models.hub_tensors import EMBEDDING, FLOATS, HEAD, hub_name, open_tensors
from jaxrl.llm.models.layers import Adapter
from jaxrl.llm.models.peft_config import LoraOptions
from jaxrl.llm.models.source import ADAPTER_CONFIG, ADAPTER_WEIGHTS, Source

PREFIX = "base_model.model."
"""What the name of every tensor begins with."""

_TABLES = (EMBEDDING, HEAD)


def check_layout(architecture: Architecture) -> None:
    """Refuses a model that transformers has no class for."""
    if hub_config.family_of(architecture) is None:
        kind = "is bidirectional" if not architecture.causal else "mixes the families' options"
        kind = (
            f"has mixer={','.join(architecture.pattern)}" if architecture.has_delta_rule else kind
        )
        raise ConfigError(
            f"This model {kind}, so transformers has no class for it and its adapters have no "
            "layout in PEFT. It can be saved with them merged in."
        )


def factor_names(module: str) -> tuple[str, str]:
    """Those of the two tensors of its low-rank adapter."""
    if module == EMBEDDING:
        return f"{module}.lora_embedding_A", f"{module}.lora_embedding_B"
    return f"{module}.lora_A.weight", f"{module}.lora_B.weight"


class PeftAdapter:
    """Making one checks it against its base. Its tensors are read when they are asked for."""

    architecture: Architecture
    """The base's, with any new size of the vocabulary, and untied if the two tables differ."""
    modules: list[str]
    """Those that have a low-rank adapter."""

    def __init__(self, source: Source, base: Architecture) -> None:
        self._name, self._base = source.name, base
        try:
            check_layout(base)
            self.options = LoraOptions(source.read_json(ADAPTER_CONFIG))
            self._file = _open(source)
            self._names = {name.removeprefix(PREFIX) for name in self._file.keys()}  # noqa: SIM118
            self._account()
        except ConfigError as error:
            raise ConfigError(f"In {ADAPTER_CONFIG} of {source.name}: {error}") from error

    def low_rank(self, module: str) -> Adapter:
        """That of one of `modules`, in NumPy's arrays."""
        down, up = map(self._read, factor_names(module))
        if module == EMBEDDING:  # Its table is [inputs, outputs].
            down, up = up.T, down.T
        return Adapter(down=down, up=up, scale=self.options.scale(module))

    def replacement(self, name: str) -> Any:
        """The tensor that takes the place of one of the base's, or None."""
        found = self._replaced.get(name.removesuffix(".weight"))
        return None if found is None else self._read(found)

    def whole_tensors(self) -> dict[str, Any]:
        """All that are no part of a low-rank adapter, by their names in the file."""
        factors = {name for module in self.modules for name in factor_names(module)}
        return {name: self._read(name) for name in sorted(self._names - factors)}

    def _account(self) -> None:
        if strays := [x for x in self._file.keys() if not x.startswith(PREFIX)]:  # noqa: SIM118
            raise self._unknown(strays[0])
        # PEFT saves the base's tables if they were resized or have adapters.
        tables = {x: name for x in _TABLES if (name := self._table_name(x)) in self._names}
        shapes = self._module_shapes(self._vocabulary(tables))
        self.modules = [x for x in shapes if len(shapes[x]) == 2 and self.options.targets(x)]
        copies = {x: f"{x}.weight" for x in shapes if self.options.saves(x)}
        if matrices := [x for x in copies if x not in _TABLES and len(shapes[x]) == 2]:
            raise ConfigError(
                f"modules_to_save has {matrices[0]}. jaxrl takes the embedding, lm_head and norms."
            )
        expected = {name: shapes[x] for x, name in (*tables.items(), *copies.items())}
        for module in self.modules:
            outputs, inputs = shapes[module][:: -1 if module == EMBEDDING else 1]
            down, up = factor_names(module)
            rank = self.options.rank(module)
            self.options.scale(module)  # It may refuse.
            expected |= {down: (rank, inputs), up: (outputs, rank)}
        # Beside a resized table, PEFT writes each copy a second time, and reads only the first.
        self._names -= {f"{x}.modules_to_save.weight" for x in copies}
        self._check_tensors(expected)
        if not (self.modules or copies):
            raise ConfigError("target_modules names no matrix of the base.")
        self._resolve_tables(tables, copies, shapes[EMBEDDING][0])

    def _table_name(self, module: str) -> str:
        if self.options.saves(module):
            return f"{module}.original_module.weight"
        return f"{module}.base_layer.weight" if self.options.targets(module) else f"{module}.weight"

    def _vocabulary(self, tables: dict[str, str]) -> int:
        names = (*tables.values(), *(x for y in _TABLES if (x := f"{y}.weight") in self._names))
        sizes = (size for name in names for size in self._slice(name).get_shape()[:1])
        return int(next(sizes, self._base.vocab_size))

    def _module_shapes(self, vocabulary: int) -> dict[str, tuple[int, ...]]:
        untied = self._base.replace(vocab_size=vocabulary, tie_embeddings=False)
        weights = jax.tree.leaves_with_path(describe_weights(untied))
        named = ((hub_name(path).rpartition("."), x.shape) for path, x in weights)
        return {module: shape for (module, _, kind), shape in named if kind == "weight"}

    def _check_tensors(self, expected: dict[str, tuple[int, ...]]) -> None:
        if unknown := sorted(self._names - expected.keys()):
            raise self._unknown(PREFIX + unknown[0])
        for name, shape in expected.items():
            if name not in self._names:
                raise StorageError(f"{self._name} lacks the tensor {PREFIX}{name}.")
            found = self._slice(name)
            if found.get_shape() != list(shape) or found.get_dtype() not in FLOATS:
                raise StorageError(
                    f"{PREFIX}{name} of {self._name} is {found.get_dtype()} {found.get_shape()}, "
                    f"but its base and its {ADAPTER_CONFIG} imply floats {list(shape)}."
                )

    def _resolve_tables(self, tables: dict[str, str], copies: dict[str, str], size: int) -> None:
        """Decides what the embedding and the output layer are, and whether they are still one."""
        is_tied = self._base.tie_embeddings
        if is_tied:
            tables = self._shared(tables)
        is_adapted = any(x in self.modules for x in _TABLES)
        copied = {x: copies[x] for x in _TABLES if x in copies}
        if is_tied and self.options.keeps_tying:
            if is_adapted:
                raise ConfigError(
                    "ensure_weight_tying is not supported with the embedding or lm_head among the "
                    "target_modules."
                )
            copies = copies | self._shared(copied)
        elif is_adapted or copied:
            is_tied = False
        self._replaced = tables | copies
        if size != self._base.vocab_size and (lacking := set(_TABLES) - self._replaced.keys()):
            raise StorageError(
                f"{self._name} has {size:,} tokens where its base has {self._base.vocab_size:,}, "
                f"and lacks the weights of {min(lacking)} for them."
            )
        self.architecture = self._base.replace(vocab_size=size, tie_embeddings=is_tied)

    def _shared(self, names: dict[str, str]) -> dict[str, str]:
        """One tensor for both tables, if there is one for either."""
        if len(names) == 2 and not np.array_equal(*map(self._read, names.values())):
            raise StorageError(
                f"{' and '.join(names.values())} of {self._name} are tied, but differ."
            )
        return {table: name for name in names.values() for table in _TABLES}

    def _unknown(self, name: str) -> StorageError:
        return StorageError(
            f"{self._name} has a tensor {name} that its base and its {ADAPTER_CONFIG} do not."
        )

    def _slice(self, name: str) -> Any:
        return self._file.get_slice(PREFIX + name)

    def _read(self, name: str) -> Any:
        return self._file.get_tensor(PREFIX + name).astype(np.float32)


def _open(source: Source) -> Any:
    if not source.find(ADAPTER_WEIGHTS, surely=True):
        raise StorageError(
            f"{source.name} has no {ADAPTER_WEIGHTS}. An adapter_model.bin is a pickle, which "
            "jaxrl never opens: load it in peft, and save it with safe_serialization=True."
        )
    return open_tensors(source, ADAPTER_WEIGHTS)
