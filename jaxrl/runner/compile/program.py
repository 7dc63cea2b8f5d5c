"""The compiled programs that train a batch of runs: `jit(vmap(...))` of an algorithm's methods."""

import contextlib
import dataclasses
import functools
import gc
import math
import re
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.core import Algorithm, ConfigError, Policy, Record, hardware, trees
from jaxrl.core.metrics import Mean, Snapshot, Tallies, as_tallies, is_faulty
from jaxrl.core.problem import StaticProblem
from jaxrl.core.random_streams import Stream, stream_key
from jaxrl.rl.transfer import Hold
from jaxrl.runner.compile.xla_options import compiled, compiler_options

# A run has diverged once a metric is faulty for this many iterations in a row.
PATIENCE = 5
# Among a run's `evidence`, the iterations that it covers.
COVERED = "iterations"

# The result's shape and the routine of each call to LAPACK for a stack of matrices.
_BATCHED_LAPACK = re.compile(
    r'= \(?\w+\[(\d+(?:,\d+){2,})\].*custom_call_target="lapack_\w(\w+?)_ffi'
)
_LEAST_FLOPS_THAT_JAXLIB_SPLITS = 200_000
_MOST_BYTES_OF_A_KEPT_TRACE = 2**24
_SEED = jax.ShapeDtypeStruct((), jnp.uint32)
_COUNTER: Any = jax.ShapeDtypeStruct((), jnp.int32)


class RunState(Record):
    """All that is saved of a run. Being in here, metrics do not depend on where chunks end."""

    state: Any
    tallies: Tallies
    """The metrics since the last logging point."""
    streaks: dict[str, jax.Array]
    """For how many iterations each metric has been faulty; frozen once the run has diverged."""
    diverged_at: jax.Array
    """The number of iterations after which the run diverged, or 0."""
    evidence: dict[str, Tallies] = dataclasses.field(default_factory=dict)
    """The algorithm's `signal_metrics`, if it has any: the `whole` run's, and the `recent` ones."""


def tally(run: RunState, tallies: Tallies, iteration: jax.Array) -> RunState:
    """Adds one iteration's metrics, and notes whether they show divergence."""
    alive = run.diverged_at == 0
    streaks = {name: (run.streaks[name] + 1) * is_faulty(x) for name, x in tallies.items()}
    diverges = alive & (jnp.array([0, *streaks.values()]).max() >= PATIENCE)
    counted = tallies | as_tallies({COVERED: jnp.ones(())})
    watched = {span: {name: counted[name] for name in x} for span, x in run.evidence.items()}
    return run.replace(
        tallies=jax.tree.map(jnp.add, run.tallies, tallies),
        evidence=jax.tree.map(jnp.add, run.evidence, watched),
        streaks=trees.select(alive, streaks, run.streaks),
        diverged_at=jnp.where(diverges, iteration + 1, run.diverged_at),
    )


@contextlib.contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """Tracing makes millions of objects that stay alive, and each collection would walk them."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class Program:
    """Trains `width` runs that differ only in seed and float options.

    It compiles in the background, so that the programs of several devices compile together.
    """

    @_without_garbage_collection()
    def __init__(
        self,
        structure: Any,
        problem: StaticProblem,
        width: int,
        device: Any = None,
        hold: Hold | None = None,
    ) -> None:
        self.device = device or hardware.devices()[0]
        self._external = problem.external_memory
        run = abstract_run_state(structure, problem)
        place = jax.sharding.make_single_device_sharding(self.device)
        algorithms, seeds, self.shapes = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct((width, *x.shape), x.dtype, sharding=place),
            (abstract_algorithm(structure), _SEED, run),
        )

        def init(algorithm: Algorithm, seed: jax.Array) -> RunState:
            blank = trees.zeros_like(run.replace(state=None))
            return blank.replace(state=_init(problem, algorithm, seed))

        advance = _for_each_run(functools.partial(_advance, problem, hold), width)
        evaluate = _for_each_run(functools.partial(evaluate_run, problem), width)
        # Tracing holds the interpreter and compiling does not, so each overlaps with the next.
        pool = ThreadPoolExecutor(3)

        def start(function: Any, *arguments: Any, runs_once: bool = False, **options: Any) -> Any:
            # An unused argument would be dropped, and its device with it.
            jitted = jax.jit(function, out_shardings=place, **options)
            lowered = jitted.lower(algorithms, seeds, *arguments)
            return pool.submit(compiled, lowered, compiler_options(lowered, runs_once=runs_once))

        self._advance = start(advance, self.shapes, _COUNTER, _COUNTER, donate_argnums=2)
        self._init = start(_for_each_run(init, width), runs_once=True)
        self._evaluate = start(evaluate, self.shapes.state, _COUNTER)
        pool.shutdown(wait=False)

    @property
    def init(self) -> Any:
        """`(algorithms, seeds) -> run_state`."""
        return self._init.result()

    @property
    def advance(self) -> Any:
        """`(algorithms, seeds, run_state, start, stop) -> run_state`. It uses the state up."""
        return self._advance.result()

    @property
    def evaluate(self) -> Any:
        """`(algorithms, seeds, state, iteration) -> (scores, snapshots)`."""
        return self._evaluate.result()

    @property
    def has_snapshots(self) -> bool:
        """Whether evaluating shows any arrays."""
        return bool(self.evaluate.out_info[1])

    @functools.cached_property
    def calls_python(self) -> bool:
        """Whether any part has one of JAX's callbacks."""
        return any(re.search(r'custom_call_target="\w*callback', text) for text in self._texts)

    @functools.cached_property
    def blocks_thread_pool(self) -> bool:
        """Whether training has a thread of XLA's pool wait for the others.

        jaxlib spreads a large stack of LAPACK calls over the pool from within it. With as many
        such calls at once as the pool has threads, none is left to do the work.
        """
        calls = (call for text in self._texts[1:] for call in _BATCHED_LAPACK.findall(text))
        return any(_is_split(shape, routine) for shape, routine in calls)

    def wait_until_compiled(self) -> None:
        """So that compiling is not timed as training."""
        wait([self._init, self._advance, self._evaluate])
        if self._external:
            self._external.prepare(self._texts, self.device)

    @functools.cached_property
    def external_bytes(self) -> int:
        """The memory that a library such as Warp takes for these programs, unseen by XLA."""
        return self._external.needed(self._texts, self.device) if self._external else 0

    @property
    def external_limit(self) -> int | None:
        """The most that it can take, where XLA keeps a share of the device to itself."""
        return self._external.available(self.device) if self._external else None

    def policies(self, algorithms: Any, state: Any, indices: list[int]) -> list[Policy]:
        """Those of some runs."""
        stacked = jax.device_get(jax.vmap(lambda one, x: one.policy(x))(algorithms, state))
        return [jax.tree.map(jax.device_put, select_run(stacked, index)) for index in indices]

    def working_bytes(self) -> int:
        """The memory that the programs need besides the state."""
        state = trees.size_in_bytes(self.shapes)

        def besides_state(part: Any) -> int:
            sizes = part.memory_analysis()
            # JAX passes a large constant as a further argument.
            constants = max(int(getattr(sizes, "argument_size_in_bytes", 0)) - state, 0)
            return int(getattr(sizes, "temp_size_in_bytes", 0)) + constants

        evaluating = besides_state(self.evaluate) + trees.size_in_bytes(self.evaluate.out_info)
        return max(besides_state(self.init), besides_state(self.advance), evaluating)

    @property
    def _parts(self) -> tuple[Any, Any, Any]:
        return self.init, self.advance, self.evaluate

    @functools.cached_property
    def _texts(self) -> list[str]:
        return [part.as_text() for part in self._parts]


compile_program = functools.lru_cache(maxsize=64)(Program)


@functools.lru_cache(maxsize=64)
@_without_garbage_collection()
def abstract_run_state(structure: Any, problem: StaticProblem) -> RunState:
    """The shapes and dtypes of one run, found without compiling or allocating."""
    algorithm = abstract_algorithm(structure)
    state = _shapes(_init, problem, algorithm, _SEED)
    next_state, tallies = _shapes(_step, problem, algorithm, _SEED, state, _COUNTER)
    if difference := trees.type_difference(state, next_state, "the state"):
        raise ConfigError(f"Between {type(algorithm).__name__}.init and step, {difference}.")
    streaks = dict.fromkeys(tallies, _COUNTER)
    run = RunState(state=state, tallies=tallies, streaks=streaks, diverged_at=_COUNTER)
    if not (watched := {x: tallies[x] for x in algorithm.signal_metrics if x in tallies}):
        return run
    number: Any = jax.ShapeDtypeStruct((), jnp.float32)
    watched[COVERED] = Mean(total=number, weight=number)
    return run.replace(evidence={"whole": watched, "recent": watched})


def _shapes(function: Any, *arguments: Any) -> Any:
    """Those of its result. JAX's cache would keep a trace, and a checkpoint among its constants."""
    traced = function.trace(*arguments)
    if trees.size_in_bytes(traced.jaxpr.consts) > _MOST_BYTES_OF_A_KEPT_TRACE:
        function.clear_cache()
    return traced.out_info


def select_run(tree: Any, index: int) -> Any:
    """One run's arrays, on the host."""
    return jax.tree.map(lambda x: np.array(x[index]), tree)


def abstract_algorithm(structure: Any) -> Any:
    """The static options alone."""
    return structure.unflatten([jax.ShapeDtypeStruct((), jnp.float32)] * structure.num_leaves)


def _is_split(shape: str, routine: str) -> bool:
    """By an upper bound on jaxlib's estimate of the work, which is tight for linear solves."""
    *stack, rows, columns = map(int, shape.split(","))
    factor = 1 if routine in ("potrf", "getrf", "trsm") else 30
    flops = factor * math.prod(stack) * rows * columns * max(rows, columns)
    return math.prod(stack) > 1 and flops >= _LEAST_FLOPS_THAT_JAXLIB_SPLITS


def _for_each_run(function: Callable[..., Any], width: int) -> Callable[..., Any]:
    """Maps over the algorithms, the seeds and the states, and not over the counters after them.

    One run on a CPU goes without `vmap`. It is traced sooner, and its weight gradients become
    `x.T @ g`, which XLA finds only in products that have no batch axis.
    """

    def mapped(*arguments: Any) -> Any:
        runs, counters = arguments[:3], arguments[3:]
        if width > 1 or hardware.platform() != "cpu":
            return jax.vmap(lambda *one: function(*one, *counters))(*runs)
        outputs = function(*jax.tree.map(lambda x: x.reshape(x.shape[1:]), runs), *counters)
        return jax.tree.map(lambda x: jnp.asarray(x)[None], outputs)

    mapped.__name__ = getattr(function, "func", function).__name__  # For logs and profiles.
    return mapped


# These two are jitted so that finding shapes and compiling, at any width, share one trace.
@functools.partial(jax.jit, static_argnums=0)
def _init(problem: StaticProblem, algorithm: Algorithm, seed: jax.Array) -> Any:
    return trees.strongly_typed(algorithm.init(stream_key(seed, Stream.INIT), problem.problem))


@functools.partial(jax.jit, static_argnums=0)
def _step(
    problem: StaticProblem, algorithm: Algorithm, seed: jax.Array, state: Any, iteration: jax.Array
) -> tuple[Any, Tallies]:
    key = stream_key(seed, Stream.TRAIN, iteration)
    state, metrics = algorithm.step(key, problem.problem, state, iteration)
    return trees.strongly_typed(state), as_tallies(metrics)


def _advance(
    problem: StaticProblem,
    hold: Hold | None,
    algorithm: Algorithm,
    seed: jax.Array,
    run: RunState,
    start: jax.Array,
    stop: jax.Array,
) -> RunState:
    def iterate(iteration: jax.Array, run: RunState) -> RunState:
        state, tallies = _step(problem, algorithm, seed, run.state, iteration)
        if hold:
            state = hold.restored(hold.of(run.state), state, iteration)
        return tally(run.replace(state=state), tallies, iteration)

    # The bounds are arguments, so chunks of any length share one program.
    result: RunState = jax.lax.fori_loop(start, stop, iterate, run)
    return result


def evaluate_run(
    problem: StaticProblem, algorithm: Algorithm, seed: jax.Array, state: Any, iteration: jax.Array
) -> tuple[Tallies, dict[str, jax.Array]]:
    """The scores, and the snapshots."""
    key = stream_key(seed, Stream.EVALUATE, iteration)
    metrics = algorithm.evaluate(key, problem.problem, state)
    return as_tallies(metrics), {k: x.array for k, x in metrics.items() if isinstance(x, Snapshot)}
