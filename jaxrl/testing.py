"""What every algorithm must do, as tests that pytest, unittest or absltest collects."""

import contextlib
import functools
import itertools
import re
import tempfile
import unittest
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, ClassVar
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.core import Algorithm, ConfigError, Environment, TimeStep, override, schedules, trees
from jaxrl.core.config import find_option, list_options
from jaxrl.core.errors import DivergedError
from jaxrl.core.metrics import to_numbers
from jaxrl.core.random_streams import Stream, stream_key
from jaxrl.runner.compile.batch import Batch
from jaxrl.runner.compile.privileged import check_policy_is_unprivileged
from jaxrl.runner.compile.program import PATIENCE
from jaxrl.runner.plan.init_from import InitFrom
from jaxrl.runner.plan.sweep import Sweep
from jaxrl.runner.result import Result
from jaxrl.runner.training import train
from jaxrl.storage import array_files
from jaxrl.storage.checkpoints import Checkpoints

__all__ = ["Conformance"]

_RATE, _WIDTH = 0.01, 8
_KEY_OPTIONS = ("actor_keys", "critic_keys")


class Conformance:
    """Subclass it, and give the subclass an `algorithm` and a `problem`. Keep both small.

    Attributes:
      algorithm: It needs a float option `learning_rate`, and should learn from its first iteration.
      problem: One of any family. Only an `Environment` is also fed rewards that are NaN.
      signed: The numeric options that may be negative.
    """

    algorithm: ClassVar[Algorithm]
    problem: ClassVar[Any]
    signed: ClassVar[tuple[str, ...]] = ()
    # Two budgets between which it draws no new weights.
    _unbroken: ClassVar[tuple[int, int]] = (2, 4)
    # Two steps overflow float32, even in a network that saturates.
    _huge_rate: ClassVar[float] = 3e38

    def test_chunks_a_restore_and_new_float_options_trace_once(self) -> None:
        traces = self._shared().traces
        with _counting_traces() as step, _folder() as workdir:
            for iterations in (3, 5):
                self._train(iterations=iterations, workdir=workdir)
            changed = override(self.algorithm, {"learning_rate": 0.5})
            self._train(changed, iterations=1, seeds=range(_WIDTH), sweep=None)
        assert (traces, step.call_count) == (1, 0), "Its step was traced more than once."

    def test_a_step_keeps_the_states_structure_dtypes_and_weak_types(self) -> None:
        key, algorithm, task = jax.random.key(0), self.algorithm, self._task()
        state = jax.eval_shape(lambda: algorithm.init(key, task))
        after = jax.eval_shape(lambda x: algorithm.step(key, task, x, jnp.int32(0))[0], state)
        assert after == state, trees.type_difference(state, after, "The state") or "Weak types."

    def test_a_member_of_a_sweep_matches_its_solo_run(self) -> None:
        sweep = self._shared().result
        assert (sweep.runs[5].seed, sweep.runs[5].overrides) == (2, {"learning_rate": _RATE})
        algorithm = override(self.algorithm, {"learning_rate": _RATE})
        solo = self._train(algorithm, iterations=4, seeds=[2], sweep=None)
        _assert_close(_weights(solo.policy()), _weights(sweep.policy(5)))

    def test_a_member_with_rate_zero_keeps_its_first_weights(self) -> None:
        self._shared()
        shorter, longer = (self._train(iterations=count) for count in self._unbroken)
        first = _weights(longer.policy(0))
        _assert_equal(_weights(shorter.policy(0)), first)
        for other in (shorter.policy(1), longer.policy(self._run_that_starts_elsewhere())):
            same = jax.tree.map(np.array_equal, _weights(other), first)
            assert not jax.tree.all(same), "Another rate or another seed gave the same weights."

    def test_a_resumed_run_has_the_bits_of_an_unbroken_one(self) -> None:
        _skip_off_cpu()
        unbroken = self._shared().workdir
        with _folder() as workdir:
            for iterations in (2, 4):
                self._train(iterations=iterations, workdir=workdir)
            _assert_equal(_saved_arrays(workdir), _saved_arrays(unbroken))
            logs = [(folder / "metrics.jsonl").read_text() for folder in (workdir, unbroken)]
        assert logs[0] == logs[1], "The metrics differ."

    def test_evaluating_less_often_leaves_the_weights_the_same(self) -> None:
        _skip_off_cpu()
        often, rarely = self._shared().result, self._train(iterations=4, eval_every=3)
        assert [row["iteration"] for row in rarely.metrics if row["run"] == 1] == [0, 3, 4]
        _assert_equal(rarely.policy(1), often.policy(1))

    def test_a_saved_policy_is_the_live_one(self) -> None:
        _assert_close(self._shared().result.policy(1), self._train(iterations=4).policy(1))

    def test_a_new_run_begins_with_the_policy_of_the_run_that_it_starts_from(self) -> None:
        self._fine_tune("")

    def test_it_does_so_from_a_policy_alone_and_its_targets_follow(self) -> None:
        fresh, loaded = self._fine_tune("policies")
        drawn = {k: x.tobytes() for k, x in fresh.items() if x.ndim > 1 and x.std() > 0}
        for name, other in itertools.combinations(drawn, 2):
            is_left = drawn[name] == drawn[other] and (loaded[name] != loaded[other]).any()
            assert not is_left, f"{name} and {other} began equal. Load both in with_policy."

    def test_one_nan_or_infinity_is_counted_and_touches_nothing_else(self) -> None:
        program, inputs = self._program()
        names = trees.named_leaves(program.shapes)
        if not (places := [x for x in names if re.search(r"episode\.env_state\.\w+_poison$", x)]):
            raise unittest.SkipTest("It keeps no episodes between iterations.")

        def step(place: str | None = None, poison: float = 0.0) -> Any:
            start = program.init(*inputs)
            leaves = [
                leaf.at[0, min(3, leaf.shape[1] - 1)].set(poison) if name == place else leaf
                for name, leaf in trees.named_leaves(start).items()
            ]
            poisoned = jax.tree.unflatten(jax.tree.structure(start), leaves)
            return program.advance(*inputs, poisoned, np.int32(0), np.int32(1))

        clean = self.algorithm.policy(_member(step().state, 1))
        for place in places:
            for poison in (np.nan, np.inf):
                after = step(place, poison)
                floats = filter(_is_float, jax.tree.leaves(after.state))
                assert all(np.isfinite(x).all() for x in floats), f"{poison} reached the state."
                numbers = to_numbers(_member(after.tallies, 0))
                counts = numbers.get("nonfinite/transitions"), numbers.get("nonfinite/updates", 0)
                assert counts == (1, 0), f"{counts} transitions and updates were dropped."
                _assert_equal(self.algorithm.policy(_member(after.state, 1)), clean)

    def test_rewards_that_are_always_nan_fail_with_the_run_and_the_step(self) -> None:
        source, step = self._source_of_rewards()
        if not hasattr(source, "_always"):
            raise unittest.SkipTest("It cannot reach this problem's rewards.")
        self._shared()
        expected = rf"Run 0 \(seed 7\) did at step {step}: NaN"
        with mock.patch.object(source, "_always", np.nan), _raises(DivergedError, expected):
            self._train(iterations=100, seeds=[7], sweep=None)

    def test_a_run_that_blows_up_is_marked_and_the_others_go_on(self) -> None:
        self._shared()
        mixed = self._train(iterations=8, sweep={"learning_rate": [self._huge_rate, _RATE]})
        statuses = [run.status for run in mixed.runs]
        assert statuses == ["diverged", "ok"] * 4, f"With a huge rate and a usual one: {statuses}."
        _assert_close(mixed.policy(1), self._train(iterations=8).policy(1))

    def test_the_policy_acts_without_privileged_entries(self) -> None:
        algorithm, env = self.algorithm, self.problem
        chosen = [x.name for x in list_options(algorithm) if x.name.endswith(_KEY_OPTIONS)]
        if not (isinstance(env, Environment) and (chosen or env.privileged_keys)):
            raise unittest.SkipTest("Nothing is hidden from this policy.")
        algorithm = override(algorithm, dict.fromkeys(chosen))
        if not env.privileged_keys:
            try:
                algorithm.check(env := _WithSecret(env))
            except ConfigError as error:
                raise unittest.SkipTest(f"It takes no such observations: {error}") from None
        state = jax.eval_shape(lambda: algorithm.init(jax.random.key(0), env))
        check_policy_is_unprivileged(algorithm, env, state)

    def test_every_numeric_option_refuses_nonsense_by_name(self) -> None:
        numeric = [x.name for x in list_options(self.algorithm) if x.annotation in (int, float)]
        assert find_option(self.algorithm, "learning_rate").name in numeric
        for name in numeric:
            for value in (-np.inf if name in self.signed else -1, np.nan, np.inf, "3", None):
                with _raises(ConfigError, name.rpartition(".")[2]):
                    override(self.algorithm, {name: value})

    @classmethod
    def _task(cls) -> Any:
        return _poisonable(cls.problem) if isinstance(cls.problem, Environment) else cls.problem

    @classmethod
    def _train(cls, algorithm: Algorithm | None = None, **changes: Any) -> Result:
        sweep = {"learning_rate": [0.0, _RATE]}
        options: dict[str, Any] = {"seeds": range(4), "sweep": sweep, "runs_at_once": _WIDTH}
        algorithm = schedules.fixed(algorithm or cls.algorithm)  # The cases compare budgets.
        return train(algorithm, cls._task(), progress=False, **options | changes)

    @classmethod
    def _shared(cls) -> "_SharedSweep":
        return _shared_sweep(cls)

    def _fine_tune(self, folder: str) -> list[dict[str, np.ndarray]]:
        """Checks the first policies. Returns a run's weights as drawn, and as loaded."""
        try:
            self.algorithm.for_fine_tuning()
        except ConfigError as error:
            raise unittest.SkipTest(str(error)) from None
        source, first_state, seen = self._shared(), Batch.first_state, list[Any]()

        def spy(batch: Batch, program: Any, inputs: Any) -> Any:
            runs = program.init(*inputs), first_state(batch, program, inputs)
            policies = program.policies(inputs[0], runs[1].state, list(range(len(batch.specs))))
            for spec, policy in zip(batch.specs, policies, strict=True):
                _assert_close(policy, source.result.policy(2 * spec.seed + 1))
            seen.extend(batch.learned(run)[batch.specs[0].run] for run in runs)
            return runs[1]

        init_from = InitFrom(source.workdir / folder, runs=range(1, _WIDTH, 2))
        with mock.patch.object(Batch, "first_state", spy):
            self._train(iterations=1, init_from=init_from)
        return seen[:2]

    def _program(self) -> tuple[Any, Any]:
        self._shared()
        specs = Sweep.create(self.algorithm, self._task(), range(_WIDTH), {}).specs
        batch = Batch(specs=specs, width=_WIDTH)
        return batch.program(), batch.inputs()

    def _run_that_starts_elsewhere(self) -> int:
        return 2

    def _source_of_rewards(self) -> tuple[Any, int]:
        """What adds `_always` to every reward, and the step at which a NaN there ends a run."""
        return self._task(), PATIENCE * self.algorithm.steps_on(self._task())


class _SharedSweep:
    """Four seeds and two rates, trained once for all tests of a class."""

    def __init__(self, suite: type[Conformance]) -> None:
        self._folder = tempfile.TemporaryDirectory()
        self.workdir = Path(self._folder.name)
        with _counting_traces() as step:
            self.result = suite._train(iterations=4, workdir=self.workdir)
        self.traces = step.call_count


class _Poisonable(Environment):
    """Adds the numbers in its state to the next reward and observation, once.

    It adds `_always` to every reward, and reads that as it runs, so one program serves all tests.
    """

    def __init__(self, inner: Environment) -> None:
        self._inner, self._always, self.name = inner, 0.0, inner.name
        self.action_space, self.episode_length = inner.action_space, inner.episode_length
        self.frame_stack = getattr(inner, "frame_stack", 1)
        self.privileged_keys = inner.privileged_keys

    def reset(self, key: jax.Array) -> tuple[Any, Any]:
        state, observation = self._inner.reset(key)
        return self._clean(state, observation), observation

    def step(self, key: jax.Array, state: Any, action: jax.Array) -> tuple[Any, TimeStep]:
        inner, outcome = self._inner.step(key, state["inner"], action)
        always = jax.pure_callback(lambda: np.float32(self._always), jnp.float32(0))
        observation = jax.tree.map(
            lambda x: x + state["observation_poison"] if _is_float(x) else x, outcome.observation
        )
        reward = outcome.reward + state["reward_poison"] + always
        return self._clean(inner, observation), outcome.replace(
            observation=observation, reward=reward
        )

    def _clean(self, inner: Any, observation: Any) -> dict[str, Any]:
        has_floats = any(map(_is_float, jax.tree.leaves(observation)))
        poisons = ("reward_poison", "observation_poison")[: 1 + has_floats]
        return {"inner": inner, **dict.fromkeys(poisons, 0.0)}


class _WithSecret(Environment):
    """Observes a privileged entry beside all that another task does."""

    privileged_keys = ("secret",)

    def __init__(self, inner: Environment) -> None:
        self._inner, self.name = inner, inner.name
        self.action_space, self.episode_length = inner.action_space, inner.episode_length

    def reset(self, key: jax.Array) -> tuple[Any, Any]:
        state, observation = self._inner.reset(key)
        return state, {"public": observation, "secret": jnp.zeros(2)}

    def step(self, key: jax.Array, state: Any, action: jax.Array) -> tuple[Any, TimeStep]:
        state, outcome = self._inner.step(key, state, action)
        observation = {"public": outcome.observation, "secret": jnp.zeros(2)}
        return state, outcome.replace(observation=observation)


_shared_sweep: Callable[[Any], _SharedSweep] = functools.cache(_SharedSweep)
_wrapped: dict[int, _Poisonable] = {}


def _poisonable(env: Environment) -> _Poisonable:
    return _wrapped.setdefault(id(env), _Poisonable(env))  # An environment need not be hashable.


@contextlib.contextmanager
def _counting_traces() -> Iterator[mock.Mock]:
    """By the key that each step gets. Patching the user's class would be an edit of its code."""
    step = mock.Mock()

    def key_of(seed: Any, stream: Stream, *counters: Any) -> jax.Array:
        if stream is Stream.TRAIN:
            step()
        return stream_key(seed, stream, *counters)

    with mock.patch("jaxrl.runner.compile.program.stream_key", key_of):
        yield step


@contextlib.contextmanager
def _folder() -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as name:
        yield Path(name)


def _raises(kind: type[Exception], pattern: str) -> Any:
    return unittest.TestCase().assertRaisesRegex(kind, pattern, msg=pattern)


def _skip_off_cpu() -> None:
    if jax.default_backend() != "cpu":
        raise unittest.SkipTest("Only a CPU promises equal bits.")


def _saved_arrays(workdir: Path) -> dict[str, np.ndarray]:
    checkpoints = Checkpoints(workdir / "checkpoints" / "batch_0")
    return array_files.load(checkpoints.directory / str(checkpoints.iterations()[-1]) / "state")


def _weights(policy: Any) -> Any:
    return getattr(policy, "params", policy)


def _is_float(x: Any) -> bool:
    return bool(jnp.issubdtype(jnp.result_type(x), jnp.floating))


def _member(tree: Any, index: int) -> Any:
    def pick(x: Any) -> Any:
        return x[index] if jnp.issubdtype(x.dtype, jax.dtypes.prng_key) else np.asarray(x)[index]

    return jax.tree.map(pick, tree)


def _assert_equal(actual: Any, expected: Any) -> None:
    jax.tree.map(np.testing.assert_array_equal, actual, expected)


def _assert_close(actual: Any, expected: Any) -> None:
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 0, 1e-5), actual, expected)
