"""The sizes and options of a decoder, and the weights that they imply."""

import dataclasses
import functools
import math
from typing import Any, Literal

import jax
import jax.numpy as jnp

from jaxrl.core import Config, ConfigError, checked, option
from jaxrl.kernels import DeltaLayer

Mixer = Literal["attention", "dn", "gdn", "kda", "pdn", "pgdn", "pkda"]

_MOST_WEIGHTS_OF_A_TINY_MODEL = 4_000_000


class RotaryScaling(Config):
    """Slows the rotary embedding down, for contexts longer than the model first learnt."""

    factor: float = option(8.0, "Divides the slow frequencies.", minimum=1)
    original_length: int | None = option(
        None, "Llama 3's first context. Without it, every frequency counts as slow.", minimum=1
    )
    slow_turns: float = option(1.0, "Fewer turns in that context make a frequency slow.", above=0)
    fast_turns: float = option(4.0, "More turns in it leave a frequency as it is.", above=0)

    def validate(self) -> None:
        if self.fast_turns <= self.slow_turns:
            raise ConfigError(
                f"fast_turns={self.fast_turns} must be above slow_turns={self.slow_turns}."
            )


class Architecture(Config):
    """A stack of blocks, each a mixer and a SwiGLU. The defaults make a tiny Llama."""

    vocab_size: int = option(256, "The number of tokens.", minimum=2)
    hidden_size: int = option(64, "The width of the residual stream.", minimum=1)
    mlp_size: int = option(256, "The width of the SwiGLU.", minimum=1)
    num_layers: int = option(2, "The number of blocks.", minimum=1, maximum=1024)
    num_heads: int = option(4, "The mixer's heads.", minimum=1)
    num_kv_heads: int | None = option(None, "Attention's key heads. [num_heads]", minimum=1)
    head_size: int | None = option(None, "A head's width. [hidden_size / num_heads]", minimum=1)
    max_length: int = option(
        2048,
        "The most tokens of a prompt and its completion. Without attention, it may write more.",
        minimum=2,
    )
    mixer: Mixer | tuple[Mixer, ...] = option(
        "attention", "Attention or a delta rule, or several that repeat over the blocks."
    )
    output_gate: bool = option(True, "A gate on each delta rule's output. Attention has none.")
    causal: bool = option(True, "Whether a token sees only itself and earlier ones.")
    tie_embeddings: bool = option(True, "Whether the output layer is the embedding.")
    qkv_bias: bool = option(False, "Biases on attention's queries, keys and values.")
    output_bias: bool = option(False, "A bias on attention's output.")
    mlp_bias: bool = option(False, "Biases in the SwiGLU.")
    qk_norm: bool = option(False, "An RMSNorm of each of attention's queries and keys.")
    norm_eps: float = option(1e-6, "Added to the mean square in each RMSNorm.", above=0)
    rotary_base: float = option(10_000.0, "The base of the rotary frequencies.", above=0)
    rotary_scaling: RotaryScaling | None = None

    def validate(self) -> None:
        given = self.mixer if isinstance(self.mixer, list | tuple) else [self.mixer]
        names = checked("mixer", given, tuple[Mixer, ...])
        if not names or self.num_layers % len(names):
            raise ConfigError(
                f"num_layers={self.num_layers} must be a multiple of the {len(names)} names in "
                f"mixer={','.join(names)}, which repeat over the blocks."
            )
        object.__setattr__(self, "mixer", names if len(set(names)) > 1 else names[0])
        if self.head_size is None and self.hidden_size % self.num_heads:
            raise ConfigError(
                f"hidden_size={self.hidden_size} must be a multiple of num_heads={self.num_heads}, "
                "unless head_size is given."
            )
        if self.num_heads % self.key_heads:
            raise ConfigError(
                f"num_heads={self.num_heads} must be a multiple of num_kv_heads={self.key_heads}."
            )
        if self.has_attention and self.head_width % 2:
            raise ConfigError(f"head_size={self.head_width} must be even, to rotate in pairs.")
        for name in ("num_kv_heads", "qkv_bias", "output_bias", "qk_norm", "rotary_scaling"):
            if not self.has_attention and getattr(self, name):
                raise ConfigError(
                    f"{name} is an option of attention, not of mixer={','.join(names)}."
                )

    @property
    def pattern(self) -> tuple[Mixer, ...]:
        """`mixer` as a tuple."""
        return self.mixer if isinstance(self.mixer, tuple) else (self.mixer,)

    @property
    def mixers(self) -> tuple[Mixer, ...]:
        """That of each block."""
        return self.pattern * (self.num_layers // len(self.pattern))

    @property
    def has_attention(self) -> bool:
        """Whether any block's cache grows with the tokens."""
        return "attention" in self.pattern

    @property
    def has_delta_rule(self) -> bool:
        """Whether any block keeps a state, and so must read its tokens in order."""
        return self.mixer != "attention"

    @property
    def is_recurrent(self) -> bool:
        """Whether it has only states and no positions, so that no length is too long for it."""
        return self.causal and not self.has_attention

    @property
    def num_parameters(self) -> int:
        """The numbers in all its weights. A tied embedding counts once."""
        return sum(math.prod(x.shape) for x in jax.tree.leaves(describe_weights(self)))

    def length_limit(self, asked: int | None) -> int:
        """The most tokens of an example: `asked` as far as the model allows, or `max_length`."""
        asked = asked or self.max_length
        return asked if self.is_recurrent else min(asked, self.max_length)

    @property
    def key_heads(self) -> int:
        """`num_kv_heads` with its default."""
        return self.num_kv_heads or self.num_heads

    @property
    def mask_token(self) -> int:
        """What hides a token from a model with `causal=False`. It is an input, never an output."""
        return self.vocab_size

    @property
    def head_width(self) -> int:
        """`head_size` with its default."""
        return self.head_size or self.hidden_size // self.num_heads


@dataclasses.dataclass(frozen=True)
class Weight:
    """The shape of a weight, and what each of its axes runs over."""

    shape: tuple[int, ...]
    axes: tuple[str, ...]


def describe_weights(architecture: Architecture) -> dict[str, Any]:
    """The tree of all weights. A matrix is [outputs, inputs], except within a delta layer."""
    norm = Weight((architecture.hidden_size,), ("hidden",))
    table = Weight((architecture.vocab_size, architecture.hidden_size), ("vocab", "hidden"))
    layers = [_describe_block(architecture, mixer) for mixer in architecture.mixers]
    head = {} if architecture.tie_embeddings else {"head": table}
    return {"embedding": table, "layers": layers, "final_norm": norm, **head}


def is_in_delta_layer(path: tuple[Any, ...]) -> bool:
    """Of a weight. Those are flax's: it draws them and casts them, so they are kept in float32."""
    return jax.tree_util.DictKey("mixer") in path


@functools.lru_cache(maxsize=64)
def is_tiny(architecture: Architecture) -> bool:
    """Whether a CPU can train it from scratch.

    A stored run's defaults follow from this, so a delta layer's own weights stay out of the count.
    """
    weights = jax.tree.leaves_with_path(describe_weights(architecture))
    count = sum(math.prod(x.shape) for path, x in weights if not is_in_delta_layer(path))
    return count <= _MOST_WEIGHTS_OF_A_TINY_MODEL


def delta_layer(architecture: Architecture, mixer: Mixer) -> DeltaLayer:
    """The mixer of a block that does not use attention."""
    assert mixer != "attention"
    return DeltaLayer(
        num_heads=architecture.num_heads,
        key_size=architecture.head_width,
        rule=mixer,
        output_gate=architecture.output_gate,
        norm_eps=architecture.norm_eps,
    )


def delta_axes(path: tuple[Any, ...]) -> tuple[str, ...]:
    """What the axes of a weight run over, from its path within a delta layer."""
    module, name = path[0].key, path[-1].key
    if name != "kernel":
        return {"convolution": ("window", "heads"), "norm": ("head",)}.get(module, ("heads",))
    if module == "output":
        return "heads", "hidden"
    return (
        "head" if module.endswith("_up") else "hidden",
        "head" if module.endswith("_down") else "heads",
    )


@functools.lru_cache(maxsize=64)
def _delta_shapes(layer: DeltaLayer, hidden_size: int) -> Any:
    token = jax.ShapeDtypeStruct((1, 1, hidden_size), jnp.float32)
    return jax.eval_shape(lambda x: layer.init(jax.random.key(0), x)["params"], token)


def _describe_block(a: Architecture, mixer: Mixer) -> dict[str, Any]:
    sizes = {
        "hidden": a.hidden_size,
        "mlp": a.mlp_size,
        "heads": a.num_heads * a.head_width,
        "kv_heads": a.key_heads * a.head_width,
        "head": a.head_width,
    }

    def linear(name: str, outputs: str, inputs: str, has_bias: bool) -> dict[str, tuple[str, ...]]:
        return {name: (outputs, inputs), **({f"{name}_bias": (outputs,)} if has_bias else {})}

    axes: dict[str, tuple[str, ...]] = {"mixer_norm": ("hidden",), "mlp_norm": ("hidden",)}
    axes |= linear("gate", "mlp", "hidden", a.mlp_bias) | linear("up", "mlp", "hidden", a.mlp_bias)
    axes |= linear("down", "hidden", "mlp", a.mlp_bias)
    block: dict[str, Any] = {}
    if mixer == "attention":
        for name, outputs in (("q", "heads"), ("k", "kv_heads"), ("v", "kv_heads")):
            axes |= linear(name, outputs, "hidden", a.qkv_bias)
        axes |= linear("output", "hidden", "heads", a.output_bias)
        axes |= {"q_norm": ("head",), "k_norm": ("head",)} if a.qk_norm else {}
    else:
        shapes = _delta_shapes(delta_layer(a, mixer), a.hidden_size)
        block["mixer"] = jax.tree.map_with_path(lambda k, x: Weight(x.shape, delta_axes(k)), shapes)
    return block | {name: Weight(tuple(sizes[x] for x in own), own) for name, own in axes.items()}
