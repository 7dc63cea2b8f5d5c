"""The jaxrl side of the mean-field benchmark: a game's steps, RSPG's updates, or a solver."""

import time
from typing import Any

import jax
import jax.numpy as jnp

from jaxrl import envs, mean_field
from jaxrl.experiments.benchmarks.rounds import Job, Rounds, repeating
from jaxrl.experiments.benchmarks.workers import peak_memory, reply, serve
from jaxrl.mean_field import kernel
from jaxrl.mean_field.flow import exact_flow, sampled_flow
from jaxrl.mean_field.noise import only_path
from jaxrl.mean_field.policies import PopulationTable

_ROUND_SECONDS = 0.5


def time_steps(game: Any, settings: dict[str, Any]) -> None:
    """Whole episodes under a uniform table, with their rewards and observations."""
    shape = game.horizon, game.num_states, game.num_actions
    policy = PopulationTable(probabilities=jnp.full(shape, 1 / game.num_actions))
    noise, key = only_path(game), jax.random.key(0)

    @jax.jit
    def exact(policy: PopulationTable, noise: Any) -> Any:
        flow = exact_flow(policy, game, noise)
        rewards = jax.vmap(lambda *x: kernel.rewards(game, *x))(*flow.transitions())
        return flow.aggregates, flow.observations, rewards

    @jax.jit
    def sampled(key: jax.Array, policy: PopulationTable, noise: Any) -> Any:
        flow, returns = sampled_flow(key, policy, game, noise, settings["population_size"])
        return flow.aggregates, flow.observations, returns

    def step_seconds(play: Job) -> list[float]:
        return [seconds / game.horizon for seconds in _time(play, settings)[0]]

    reply(
        exact_step_seconds=step_seconds(repeating(exact, policy, noise)),
        sampled_step_seconds=step_seconds(repeating(sampled, key, policy, noise)),
    )


def time_updates(game: Any, settings: dict[str, Any]) -> None:
    """Updates through the runner's own programs, then the peak memory of the whole process."""
    began = time.perf_counter()
    rounds = Rounds(mean_field.RSPG(**settings["rspg"]), game)
    compile_seconds = time.perf_counter() - began
    seconds, cpu_seconds = _time(rounds.train, settings)
    reply(
        compile_seconds=compile_seconds,
        update_seconds=seconds,
        update_cpu_seconds=cpu_seconds,
        **peak_memory(),
    )


def time_solver(game: Any, settings: dict[str, Any]) -> None:
    """Each round solves the game from the start, and scores every iteration as MFGLib does."""
    omd = mean_field.OnlineMirrorDescent(learning_rate=settings["learning_rate"])
    solver = omd if settings["solver"] == "omd" else mean_field.FictitiousPlay()

    @jax.jit
    def solve(key: jax.Array, state: Any) -> jax.Array:
        def iterate(state: Any, iteration: jax.Array) -> tuple[Any, Any]:
            state, _ = solver.step(key, game, state, iteration)
            return state, solver.evaluate(key, game, state)["eval/exploitability"]

        return jnp.asarray(jax.lax.scan(iterate, state, jnp.arange(settings["iterations"]))[1])

    start = (key := jax.random.key(0)), solver.init(key, game)
    serve(lambda: jax.block_until_ready(solve(*start)), score=float(solve(*start)[-1]))


def _time(repeat: Job, settings: dict[str, Any]) -> tuple[list[float], ...]:
    """For each round, the seconds of one repetition on the clock and on all cores together."""

    def measure(count: int) -> tuple[float, float]:
        clock, cores = time.perf_counter(), time.process_time()
        repeat(count)
        return (time.perf_counter() - clock) / count, (time.process_time() - cores) / count

    repeat(1)
    count = 1 + int(_ROUND_SECONDS / measure(1)[0])
    return tuple(map(list, zip(*(measure(count) for _ in range(settings["rounds"])), strict=True)))


def main(settings: dict[str, Any]) -> None:
    """Plays the role that the settings name."""
    roles = {"steps": time_steps, "updates": time_updates, "jaxrl": time_solver}
    roles[settings["role"]](envs.make(settings["task"], **settings["options"]), settings)
