import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxrl
from jaxrl.core import schedules
from jaxrl.core.config import describe, option
from jaxrl.core.errors import ConfigError
from jaxrl.experiments.cli.parsing import parse_settings
from jaxrl.nn.optimizer import Optimizer
from jaxrl.nn.optimizer_options import ScheduleOptions
from tests.helpers import assert_trees_close
from tests.toys import Nothing, Walk

RATE, DECAY = 0.1, 0.3
WEIGHTS = {"kernel": np.ones((2, 3), np.float32), "bias": np.full(4, 0.5, np.float32)}
MATRICES = {"kernel": True, "bias": False}
FALLING = optax.exponential_decay(0.2, 1, 0.5)


class Descent(Walk, ScheduleOptions):
    """Descends the squared length of `WEIGHTS`. An iteration is 10 steps."""

    learning_rate: float = option(RATE, "", minimum=0)
    decay_steps: float = 0.0
    final_rate_fraction: float = 0.2

    def init(self, key, problem):
        adam = self.make_optimizer().init(WEIGHTS)
        return {**super().init(key, problem), "weights": WEIGHTS, "adam": adam}

    def step(self, key, problem, state, iteration):
        optimizer, weights = self.scheduled(iteration).make_optimizer(), state["weights"]
        weights, adam, _ = optimizer.update(weights, weights, state["adam"])
        return state | {"weights": weights, "adam": adam}, {"bias": weights["bias"][0]}


def assert_steps_as(optimizer, reference):
    """Non-finite gradients in between leave no trace."""
    rng, ours, theirs = np.random.default_rng(0), WEIGHTS, WEIGHTS
    state, reference_state = optimizer.init(ours), reference.init(theirs)
    update, reference_update = jax.jit(Optimizer.update), jax.jit(reference.update)
    for poison in (0, np.nan, 0, np.inf, 0):
        gradients = jax.tree.map(lambda x: rng.normal(size=x.shape).astype(np.float32), WEIGHTS)
        gradients["bias"][0] += poison
        ours, state, skipped = update(optimizer, ours, gradients, state)
        assert skipped == (poison != 0)
        if poison == 0:
            steps, reference_state = reference_update(gradients, reference_state, theirs)
            theirs = jax.tree.map(np.add, theirs, steps)
    assert_trees_close(ours, theirs, atol=1e-5)


@pytest.mark.parametrize(
    ("options", "reference"),
    [
        ({}, optax.adam(RATE)),
        ({"optimizer": "sgd"}, optax.sgd(RATE, 0.9)),
        ({"optimizer": "rmsprop"}, optax.rmsprop(RATE)),
        ({"optimizer": "adafactor"}, optax.adafactor(RATE)),
        (
            {"optimizer": "adamw", "weight_decay": DECAY},
            optax.adamw(RATE, weight_decay=DECAY, mask=MATRICES),
        ),
        (
            {"optimizer": "lion", "weight_decay": DECAY},
            optax.lion(RATE, weight_decay=DECAY, mask=MATRICES),
        ),
        (
            {"optimizer": "muon", "weight_decay": DECAY},
            optax.contrib.muon(RATE, weight_decay=DECAY),
        ),
        ({"optimizer": optax.lamb, "learning_rate": 0.02}, optax.lamb(0.02)),
        ({"optimizer": optax.MultiSteps(optax.sgd(1), 2)}, optax.MultiSteps(optax.sgd(1), 2)),
        ({"optimizer": optax.yogi(FALLING)}, optax.yogi(FALLING)),
        ({"learning_rate_schedule": FALLING}, optax.adam(FALLING)),
        ({"optimizer": optax.sgd, "learning_rate_schedule": FALLING}, optax.sgd(FALLING)),
    ],
)
def test_its_steps_are_optaxs(options, reference):
    assert_steps_as(Descent(**options).make_optimizer(), reference)


def test_clipping_comes_first_and_adam_by_leaf_decays_matrices():
    optimizer = Optimizer(
        learning_rate=RATE, max_grad_norm=2.0, weight_decay=DECAY, epsilon=0.1, per_leaf=True
    )
    adamw = optax.adamw(RATE, eps=0.1, weight_decay=DECAY, mask=MATRICES)
    assert_steps_as(optimizer, optax.chain(optax.clip_by_global_norm(2.0), adamw))


@pytest.mark.parametrize(
    ("shape", "shares"),
    [
        ("linear", [1, 0.96, 0.8, 0.2, 0.2]),
        ("cosine", [0.6 + 0.4 * math.cos(math.pi * x) for x in (0, 0.05, 0.25, 1, 1)]),
        ("warmup_cosine", [0, 1, 0.6 + 0.4 * math.cos(math.pi * 0.2 / 0.95), 0.2, 0.2]),
    ],
)
def test_a_named_schedule_has_its_shape(shape, shares):
    flags = [f"learning_rate_schedule={shape}", "decay_steps=1000"]
    algorithm = Descent(**parse_settings(Descent(), flags))
    rates = algorithm.scheduled(jnp.array([0, 5, 25, 100, 2**31 - 1])).learning_rate
    np.testing.assert_allclose(rates, RATE * np.array(shares), atol=1e-7)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"optimizer": "adamm"}, "adamw"),
        ({"optimizer": None}, "optimizer"),
        ({"weight_decay": 0.1}, "weight_decay=0.1 would have no effect"),
        ({"optimizer": optax.adamw, "weight_decay": 0.1}, "weight_decay=0.1 would have no effect"),
        ({"optimizer": optax.sgd(1), "learning_rate": 0.5}, "learning_rate=0.5 would have no"),
        ({"learning_rate_schedule": FALLING, "decay_steps": 5}, "decay_steps=5.0 would have no"),
        ({"optimizer": optax.sgd(1), "learning_rate_schedule": FALLING}, "finished optimiser"),
        ({"learning_rate_schedule": "cosine"}, "needs a span: decay_steps"),
        ({"learning_rate": FALLING}, "as learning_rate_schedule"),
        ({"optimizer": optax.scale_by_adam()}, "does not descend"),
        ({"optimizer": optax.scale_by_adam}, "does not descend"),
        ({"optimizer": optax.inject_hyperparams(optax.sgd)}, "ignores the rate"),
        ({"optimizer": lambda rate: optax.sgd(0.1)}, "ignores the rate"),
        ({"optimizer": optax.polyak_sgd}, "gets only gradients"),
        ({"optimizer": FALLING}, "must return an optax optimiser"),
        ({"learning_rate_schedule": lambda count: 1.0 if count else 0.0}, "cannot trace"),
    ],
)
def test_what_would_mislead_is_refused(options, message, tmp_path):
    with pytest.raises(ConfigError, match=message):
        jaxrl.train(Descent(**options), Nothing(), iterations=1, workdir=tmp_path / "run")
    assert not (tmp_path / "run" / "config.json").exists()


def test_files_tell_optimisers_apart_by_their_settings():
    def text(optimizer):
        return describe(Descent(optimizer=optimizer))["optimizer"]

    makers = [
        lambda: optax.adam(0.1),
        lambda: optax.adam(0.2),
        lambda: optax.adam(0.1, b2=0.9),
        lambda: optax.adam(optax.cosine_decay_schedule(0.1, 10**6)),
        lambda: optax.adam(optax.cosine_decay_schedule(0.1, 10**7)),
        lambda: optax.MultiSteps(optax.adam(0.1), 2),
        lambda: optax.MultiSteps(optax.adam(0.1), 4),
        lambda: optax.inject_hyperparams(optax.adam)(0.1),
        lambda: optax.inject_hyperparams(optax.adam)(0.2),
        lambda: optax.inject_hyperparams(optax.adam)(optax.constant_schedule(0.1)),
        lambda: optax.inject_hyperparams(optax.adam)(optax.constant_schedule(0.2)),
        lambda: optax.adagrad(0.1, initial_accumulator_value=0.5),
        lambda: optax.adagrad(0.1, initial_accumulator_value=0.6),
        lambda: functools.partial(optax.adam, b1=0.5),
        lambda: lambda rate: optax.sgd(rate, 0.5),
        lambda: lambda rate: optax.sgd(rate, 0.6),
    ]
    texts = [text(make()) for make in makers]
    assert texts == [text(make()) for make in makers] and len(set(texts)) == len(makers)
    assert text(optax.adamw).startswith("adamw() ")
    assert texts[2].startswith("[scale_by_adam(b2=0.9), scale(step_size=-0.1)] ")
    assert len({text[-6:] for text in texts}) == len(texts)  # A legend shows a label's end.


def test_schedules_of_one_name_can_be_swept():
    sweep = {"learning_rate_schedule": [lambda count: 0.5, lambda count: 0.25]}
    result = jaxrl.train(Descent(optimizer="sgd"), Nothing(), iterations=1, sweep=sweep)
    assert [run.final["bias"] for run in result.runs] == [0.25, 0.375]


def test_a_finished_optimiser_leaves_other_schedules_following_the_budget():
    momd = jaxrl.mean_field.MOMD(optimizer=optax.adam(0.1))
    fitted = schedules.fitted(momd, steps=1, iterations=40)
    usual = schedules.fitted(jaxrl.mean_field.MOMD(), steps=1, iterations=40)
    assert fitted.exploration_iterations == usual.exploration_iterations == 20
    assert describe(fitted)["learning_rate"] is describe(fitted)["decay_iterations"] is None


def test_stacked_networks_step_as_they_would_alone():
    alone = Descent(optimizer="muon", weight_decay=DECAY).make_optimizer()
    together = alone.replace(is_stacked=True)
    two = jax.tree.map(lambda x: np.stack([x, 2 * x]), WEIGHTS)
    update = jax.jit(lambda one, weights: one.update(weights, weights, one.init(weights))[0])
    expected = jax.vmap(update, (None, 0))(alone, two)
    assert_trees_close(update(together, two), expected, atol=1e-5)


def test_a_run_sweeps_resumes_and_notices_another_optimiser(tmp_path):
    def train(optimizer, iterations):
        sweep = {"learning_rate": [0.1, 0.5]}
        options = {"sweep": sweep, "workdir": tmp_path, "eval_every": 1, "progress": False}
        return jaxrl.train(
            Descent(optimizer=optimizer), Nothing(), iterations=iterations, **options
        )

    def halved(factor):
        own = optax.stateless(lambda steps, _: optax.tree.scale(factor, steps))
        return lambda rate: optax.chain(optax.sgd(rate), own)

    train(halved(0.5), 2)
    result = train(halved(0.5), 3)
    ends = [result.curve("bias", run)[1][-1] for run in (0, 1)]
    np.testing.assert_allclose(ends, [0.5 * 0.95**3, 0.5 * 0.75**3], rtol=1e-6)
    with pytest.raises(ConfigError, match=r"algorithm\.optimizer"):
        train(halved(0.25), 4)


def test_an_edit_of_the_users_own_schedule_is_noticed(tmp_path):
    def train(schedule, iterations):
        algorithm = Descent(learning_rate_schedule=schedule)
        jaxrl.train(algorithm, Nothing(), iterations=iterations, workdir=tmp_path, progress=False)

    train(lambda count: 0.1 / (1 + count), 1)
    with pytest.raises(ConfigError, match=r"algorithm\.learning_rate_schedule"):
        train(lambda count: 0.1 * (1 + count), 2)
