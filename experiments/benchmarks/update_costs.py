"""What one update of each off-policy method costs, beside the machine's matmul throughput."""

import statistics
import sys
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.control import MFPO, PAVE, SAC, TD3
from jaxrl.core import Box, Environment, TimeStep, describe
from jaxrl.experiments.benchmarks.products import iteration_flops, product_jobs, product_size
from jaxrl.experiments.benchmarks.rounds import Rounds, time_in_turns
from jaxrl.experiments.comparison.tables import Row, table_of
from jaxrl.nn.networks import MLP
from jaxrl.rl.off_policy import OffPolicy

_ROUNDS, _SECONDS_A_ROUND = 9, 1.0


class Drift(Environment):
    """The cheetah's sizes without its physics."""

    action_space = Box(low=(-1.0,) * 6, high=(1.0,) * 6)
    episode_length = 1000

    def reset(self, key: jax.Array) -> tuple[jax.Array, jax.Array]:
        return (jax.random.normal(key, (17,)),) * 2

    def step(self, key: jax.Array, state: jax.Array, action: jax.Array) -> tuple[Any, TimeStep]:
        state = 0.99 * jnp.roll(state, 1).at[:6].add(0.1 * action)
        return state, TimeStep(observation=state, reward=jnp.tanh(state[0]))


def measure(quick: bool) -> dict[str, Any]:
    """Times steps of one action, one write to a full replay and one update, all taking turns."""
    env, size = Drift(), product_size(quick)
    jobs, methods = product_jobs(size), []
    for label, (algorithm, host) in _methods(quick).items():
        print(f"Compiling {label}", file=sys.stderr)
        rounds = Rounds(algorithm, env)
        _fill_replay(rounds)
        jobs[label] = rounds.train
        flops = iteration_flops(algorithm, env)
        options = describe(algorithm)
        methods.append({"label": label, "host": host, "flops": flops, "options": options})
    seconds = time_in_turns(jobs, *((1, 0.01) if quick else (_ROUNDS, _SECONDS_A_ROUND)))
    # The better of XLA's two libraries, round by round.
    fastest = map(min, seconds["default product"], seconds["runner's product"])
    return {
        "product_size": size,
        "product_rates": [2 * size**3 / one for one in fastest],
        "methods": [{**method, "seconds": seconds[method["label"]]} for method in methods],
    }


def table(costs: dict[str, Any]) -> str:
    """Times are medians over rounds, and ratios are medians of the rounds' own ratios."""
    seconds = {method["label"]: method["seconds"] for method in costs["methods"]}

    def row(method: dict[str, Any]) -> Row:
        own, host = method["seconds"], method["host"]
        shares = method["flops"] / np.multiply(own, costs["product_rates"])
        share = f"{np.median(shares):.0%} ({shares.min():.0%} to {shares.max():.0%})"
        return {
            "Method": method["label"],
            "ms": f"{1e3 * statistics.median(own):.3g}",
            "Multiple": f"{np.median(np.divide(own, seconds[host])):.2f}× {host}" if host else "",
            "GFLOP": f"{method['flops'] / 1e9:.3g}",
            "Share of matmul throughput": share,
        }

    rows = map(row, costs["methods"])
    rate = statistics.median(costs["product_rates"]) / 1e9
    return (
        f"{table_of(rows)}\n\nMatmul throughput is {rate:,.0f} GFLOP/s, on float32 matrices "
        f"of side {costs['product_size']:,}."
    )


def _methods(quick: bool) -> dict[str, tuple[OffPolicy, str | None]]:
    """Each with the method that it is a multiple of."""
    shared: dict[str, Any] = {"warmup_steps": 0, "eval_diagnostics": False}
    if quick:
        tiny = MLP(hidden_sizes=(8,), activation="silu")
        td3 = TD3(**shared, actor=tiny, critic=tiny, replay_size=100)
        return {"TD3": (td3, None), "TD3 + PAVE": (td3.replace(critic_regularizer=PAVE()), "TD3")}
    smooth = MLP(hidden_sizes=(256, 256), activation="silu")
    sac = SAC(**shared, actor=smooth, critic=smooth)
    td3 = TD3(**shared, actor=smooth, critic=smooth)
    return {
        "SAC": (SAC(**shared), None),
        "SAC, replay of 100,000": (SAC(**shared, replay_size=100_000), "SAC"),
        "SAC with SiLU": (sac, None),
        "SAC + PAVE": (sac.replace(critic_regularizer=PAVE()), "SAC with SiLU"),
        "TD3 with SiLU": (td3, None),
        "TD3 + PAVE": (td3.replace(critic_regularizer=PAVE()), "TD3 with SiLU"),
        "MFPO": (MFPO(**shared, min_value=-1600, max_value=1600), "SAC"),
    }


def _fill_replay(rounds: Rounds) -> None:
    """So that minibatches come from all of its memory."""
    carry = rounds.trainer.run_state
    replay = carry.state.replay

    def noise(x: jax.Array) -> jax.Array:
        is_float = jnp.issubdtype(x.dtype, jnp.floating)
        return jax.random.uniform(jax.random.key(0), x.shape, x.dtype, -1) if is_float else x

    size = jnp.full_like(replay.size, replay.rows.reward.shape[1])
    full = replay.replace(rows=jax.tree.map(noise, replay.rows), size=size)
    rounds.trainer.run_state = carry.replace(state=carry.state.replace(replay=full))
