"""The delta rules as flax modules, with their convolution, gates and decoding cache."""

import math
from typing import Any, Literal

import flax.linen as nn
import jax
import jax.numpy as jnp

from jaxrl.core import ConfigError, Record, checked
from jaxrl.kernels.delta import arguments
from jaxrl.kernels.delta.convolution import convolve
from jaxrl.kernels.delta.dispatch import Implementation
from jaxrl.kernels.delta.rules import delta_rule, preconditioned_delta_rule

Rule = Literal["dn", "gdn", "kda", "pdn", "pgdn", "pkda"]

_LARGEST_RATE = 16.0
_STEP_RANGE = 0.001, 0.1


class DeltaCache(Record):
    """All that a `DeltaLayer` remembers, whatever the length so far."""

    state: jax.Array
    """S, [B, HV, K, V]."""
    curvature: jax.Array | None
    """A, [B, H, K], for a preconditioned rule."""
    history: jax.Array
    """The last inputs of the convolution, [B, conv_size - 1, channels]."""


class DeltaLayer(nn.Module):
    """A sequence mixer: `outputs, cache = layer(inputs, cache)`, on [B, T, D].

    docs/methods/delta_rule.md lists the attributes.
    """

    num_heads: int
    key_size: int
    value_size: int | None = None
    num_value_heads: int | None = None
    rule: Rule = "pgdn"
    conv_size: int = 4
    output_gate: bool = True
    allow_neg_eigval: bool = False
    x: float = 1.5
    eps: float = 1e-6
    norm_eps: float = 1e-5
    implementation: Implementation | None = None
    chunk_size: int | None = None
    interpret: Any = False
    dtype: Any = None
    kernel_init: nn.initializers.Initializer = nn.initializers.normal(0.02)

    def __post_init__(self) -> None:
        for name in ("num_heads", "key_size", "conv_size"):
            checked(name, getattr(self, name), int, minimum=1)
        for name in ("value_size", "num_value_heads"):
            checked(name, getattr(self, name), int | None, minimum=1)
        checked("rule", self.rule, Rule)
        checked("x", self.x, float, minimum=1)
        if self._value_shape[0] % self.num_heads:
            raise ConfigError(
                f"num_value_heads={self.num_value_heads} must be a multiple of "
                f"num_heads={self.num_heads}."
            )
        if self._is_preconditioned and self._largest_beta * self.x > 2:
            raise ConfigError(
                f"x={self.x} with allow_neg_eigval={self.allow_neg_eigval} is unstable: β reaches "
                f"{self._largest_beta}, and β times x must be at most 2."
            )
        super().__post_init__()

    @property
    def _is_preconditioned(self) -> bool:
        return self.rule.startswith("p")

    @property
    def _largest_beta(self) -> int:
        return 2 if self.allow_neg_eigval else 1

    @property
    def _value_shape(self) -> tuple[int, int]:
        return self.num_value_heads or self.num_heads, self.value_size or self.key_size

    @property
    def _channels(self) -> int:
        return 2 * self.num_heads * self.key_size + math.prod(self._value_shape)

    @nn.nowrap
    def empty_cache(self, batch_size: int) -> DeltaCache:
        """The cache before the first token. It needs no weights."""
        value_heads, value_size = self._value_shape
        curvature = jnp.zeros((batch_size, self.num_heads, self.key_size), jnp.float32)
        return DeltaCache(
            state=jnp.zeros((batch_size, value_heads, self.key_size, value_size), jnp.float32),
            curvature=curvature if self._is_preconditioned else None,
            history=jnp.zeros((batch_size, self.conv_size - 1, self._channels), jnp.float32),
        )

    @nn.compact
    def __call__(
        self, inputs: jax.Array, cache: DeltaCache | None = None, *, segment_ids: Any = None
    ) -> tuple[jax.Array, DeltaCache]:
        """Continues from `cache`, and forgets everything wherever `segment_ids` changes."""
        cache = self._checked_cache(inputs, cache)
        starts = arguments.segment_starts(segment_ids, *inputs.shape[:2])
        (q, k, v), history = self._convolved(inputs, cache.history, starts)
        beta = self._largest_beta * nn.sigmoid(self._logits("beta", inputs, v.shape[2]))
        shared = q, k, v, beta, self._log_decay(inputs)
        options: dict[str, Any] = {
            "segment_ids": segment_ids,
            "implementation": self.implementation,
            "chunk_size": self.chunk_size,
            "interpret": self.interpret,
        }
        if self._is_preconditioned:
            start = cache.state, cache.curvature
            options |= self._preconditioner(inputs)
            o, (state, curvature) = preconditioned_delta_rule(
                *shared, initial_state=start, **options
            )
        else:
            (o, state), curvature = delta_rule(*shared, initial_state=cache.state, **options), None
        o = nn.RMSNorm(epsilon=self.norm_eps, dtype=jnp.float32, name="norm")(o)
        o = o.reshape(*inputs.shape[:2], math.prod(self._value_shape))
        if self.output_gate:
            o *= self._output_gate(inputs)
        outputs = self._linear("output", o.astype(v.dtype), inputs.shape[-1])
        return outputs, DeltaCache(state=state, curvature=curvature, history=history)

    def _checked_cache(self, inputs: jax.Array, cache: DeltaCache | None) -> DeltaCache:
        if jnp.ndim(inputs) != 3:
            raise ConfigError(f"The inputs must be [B, T, D], but are {list(jnp.shape(inputs))}.")
        empty = self.empty_cache(len(inputs))
        found, expected = (jax.tree.map(jnp.shape, x) for x in (cache, empty))
        if cache is not None and found != expected:
            raise ConfigError(f"The cache is of another layer or batch: {found}, not {expected}.")
        return empty if cache is None else cache

    def _convolved(
        self, inputs: jax.Array, history: jax.Array, starts: jax.Array | None
    ) -> tuple[tuple[jax.Array, ...], jax.Array]:
        """q, k and v, split into heads."""
        projected = self._linear("qkv", inputs, self._channels)
        init = nn.initializers.variance_scaling(1 / 3, "fan_in", "uniform")
        kernel = self.param("convolution", init, (self.conv_size, self._channels), jnp.float32)
        mixed, history = convolve(kernel, projected, history, starts)
        width = self.num_heads * self.key_size
        parts = jnp.split(nn.silu(mixed).astype(projected.dtype), [width, 2 * width], axis=-1)
        heads = (self.num_heads, self.key_size), (self.num_heads, self.key_size), self._value_shape
        pairs = zip(parts, heads, strict=True)
        return tuple(x.reshape(*inputs.shape[:2], *shape) for x, shape in pairs), history

    def _log_decay(self, inputs: jax.Array) -> jax.Array | None:
        heads = self._value_shape[0]
        if self.rule.endswith("gdn"):
            return self._decay_gate("g", self._logits("g", inputs, heads))
        if self.rule.endswith("kda"):
            logits = self._low_rank_logits("g", inputs, heads * self.key_size)
            return self._decay_gate("g", logits.reshape(*inputs.shape[:2], heads, self.key_size))
        return None

    def _preconditioner(self, inputs: jax.Array) -> dict[str, Any]:
        center = nn.initializers.constant(arguments.DEFAULT_CENTER)
        return {
            "g_atk": self._decay_gate("g_atk", self._logits("g_atk", inputs, self.num_heads)),
            "beta_atk": nn.sigmoid(self._logits("beta_atk", inputs, self.num_heads)),
            "log_atk_scale": self.param("log_atk_scale", center, self.num_heads, jnp.float32),
            "x": self.x,
            "eps": self.eps,
        }

    def _decay_gate(self, name: str, logits: jax.Array) -> jax.Array:
        """-rate × softplus(logits + bias). Both are vectors, as all that should not decay is."""
        shape = logits.shape[2:]
        least_rate = 1.0 if self.rule.endswith("kda") else 1e-4
        log_rate = self.param(f"{name}_log_rate", _draw_log_rate, shape[0], least_rate)
        bias = self.param(f"{name}_bias", _draw_step_bias, math.prod(shape))
        rate = jnp.exp(log_rate.astype(jnp.float32)).reshape(-1, *(1,) * len(shape[1:]))
        return -rate * nn.softplus(logits + bias.reshape(shape))

    def _output_gate(self, inputs: jax.Array) -> jax.Array:
        size = math.prod(self._value_shape)
        if self.rule.endswith("kda"):
            return nn.sigmoid(self._low_rank_logits("gate", inputs, size, use_bias=True))
        return nn.silu(self._logits("gate", inputs, size))

    def _linear(self, name: str, x: jax.Array, size: int, use_bias: bool = False) -> jax.Array:
        return nn.Dense(size, use_bias, self.dtype, kernel_init=self.kernel_init, name=name)(x)

    def _logits(self, name: str, x: jax.Array, size: int, use_bias: bool = False) -> jax.Array:
        """In float32, since bfloat16 would round a gate near 1 to 1."""
        return self._linear(name, x, size, use_bias).astype(jnp.float32)

    def _low_rank_logits(
        self, name: str, x: jax.Array, size: int, use_bias: bool = False
    ) -> jax.Array:
        narrow = self._linear(f"{name}_down", x, self._value_shape[1])
        return self._logits(f"{name}_up", narrow, size, use_bias)


class DeltaBlock(nn.Module):
    """A mixer and a SwiGLU, each after an RMSNorm and with a residual. Called as the mixer is."""

    mixer: DeltaLayer
    hidden_ratio: float = 4

    @nn.compact
    def __call__(
        self, inputs: jax.Array, cache: DeltaCache | None = None, *, segment_ids: Any = None
    ) -> tuple[jax.Array, DeltaCache]:
        """The outputs, and the mixer's cache."""
        mixer, width = self.mixer, inputs.shape[-1]
        ratio = checked("hidden_ratio", self.hidden_ratio, float, above=0)
        hidden_size = max(1, round(ratio * width))

        def norm(name: str) -> nn.Module:
            return nn.RMSNorm(epsilon=mixer.norm_eps, dtype=mixer.dtype, name=name)

        def linear(name: str, size: int) -> nn.Module:
            return nn.Dense(size, False, mixer.dtype, kernel_init=mixer.kernel_init, name=name)

        mixed, cache = mixer(norm("mixer_norm")(inputs), cache, segment_ids=segment_ids)
        x = inputs + mixed
        normed = norm("mlp_norm")(x)
        hidden = nn.silu(linear("gate", hidden_size)(normed)) * linear("up", hidden_size)(normed)
        return x + linear("down", width)(hidden), cache


def _draw_log_rate(key: jax.Array, size: int, least: float) -> jax.Array:
    return jnp.log(jax.random.uniform(key, (size,), jnp.float32, least, _LARGEST_RATE))


def _draw_step_bias(key: jax.Array, size: int) -> jax.Array:
    """Its softplus is log-uniform."""
    log_step = jax.random.uniform(key, (size,), jnp.float32, *map(math.log, _STEP_RANGE))
    return jnp.log(jnp.expm1(jnp.exp(log_step)))
