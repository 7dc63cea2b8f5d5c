"""Compiles the programs of pretraining from shapes. They need no corpus, and only a vocabulary."""

import contextlib
import json
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import tokenizers

from jaxrl.core import trees
from jaxrl.llm.pretraining import passes
from jaxrl.llm.pretraining.tokens import Windows
from jaxrl.llm.training import descent


@contextlib.contextmanager
def with_stand_in(pretrain):
    """With a made-up tokenizer of the size that its architecture states."""
    words = {str(token): token for token in range(pretrain.architecture.vocab_size)}
    with tempfile.TemporaryDirectory() as folder:
        tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "0")).save(
            f"{folder}/tokenizer.json"
        )
        Path(folder, "tokenizer_config.json").write_text(json.dumps({"eos_token": "1"}))
        yield pretrain.replace(tokenizer=folder)


def state_of(pretrain):
    return jax.eval_shape(lambda: pretrain.init(jax.random.key(0), None))


def measure(pretrain, device, compile):
    """The most that one device holds in any of its programs, beside the plan."""
    place = jax.sharding.make_single_device_sharding(device)
    tokens = jax.ShapeDtypeStruct((pretrain.pass_size, pretrain.sequence_length), jnp.int32)
    windows = Windows(tokens, tokens, tokens, tokens.update(dtype=bool), None)
    state, windows = jax.tree.map(lambda x: x.update(sharding=place), (state_of(pretrain), windows))
    params, count = state.weights.params, state.weights.moments.count
    frozen, adam = pretrain.frozen(), pretrain.make_optimizer().replace(max_grad_norm=None)

    def own_bytes(function, *arguments):
        sizes = compile(function.lower(*arguments)).memory_analysis()
        return sizes.temp_size_in_bytes + sizes.output_size_in_bytes - sizes.alias_size_in_bytes

    parts = params["embedding"], *params["layers"][: len(frozen.architecture.pattern)]
    updating = (
        own_bytes(passes.add_gradient, params, params, frozen, windows, 1.0),
        *(own_bytes(descent._adam, (x, x, x), count, x, 1.0, adam) for x in parts),
    )
    scoring = own_bytes(passes.summed_loss, frozen.replace(params=params), windows)
    most = max(trees.size_in_bytes(params) + max(updating), scoring)
    return {
        "is_compiled": True,
        "seeds": 1,
        "device_bytes": trees.size_in_bytes((state, windows)) + most,
        "planned_bytes": pretrain.plan().bytes,
        "weights": frozen.architecture.num_parameters,
        "windows": pretrain.pass_size,
        "remat": frozen.remat,
    }
