"""A new off-policy method needs only public names."""

import numpy as np
import pytest

import jaxrl
from jaxrl.core.config import find_option
from tests.extend.ddpg import DDPG
from tests.helpers import run_python
from tests.toys import Aim

SMALL = DDPG(
    **dict.fromkeys(("actor", "critic"), jaxrl.MLP(hidden_sizes=(16,), activation="silu")),
    num_envs=8,
    num_updates=2,
    batch_size=32,
    replay_size=1000,
    warmup_steps=0,
    learning_rate=1e-2,
    normalize_observations=True,
    eval_diagnostics=False,
)


@pytest.mark.slow(optimized=False)
class TestDDPG(jaxrl.testing.Conformance):
    algorithm = SMALL
    problem = Aim()


@pytest.mark.slow(optimized=False)
def test_it_learns_the_best_action():
    ddpg = SMALL.replace(gamma=0, noise_std=0.3, actor_keys=("privileged",))
    policy = jaxrl.train(ddpg, Aim(), iterations=1500, progress=False).policy()
    targets = np.array([[-1.0], [0.0], [1.0]])
    np.testing.assert_allclose(policy({"privileged": targets}), 15 + 2 * targets, atol=0.3)


def test_importing_it_loads_no_family_until_its_llm_is_used():
    script = """
import sys
from jaxrl import extend
def families():
    loaded = {name.split(".")[1] for name in sys.modules if name.startswith("jaxrl.")}
    return loaded & {"control", "envs", "llm", "mean_field", "risk", "runner"}
assert all(getattr(extend, name) for name in extend.__all__)
assert families() == set(), families()
assert extend.llm.LanguageTrainer and "llm" in families()
"""
    run_python("-c", script)


def test_a_subclass_that_changes_a_default_keeps_the_options_bounds():
    class Wide(DDPG):
        batch_size: int = 1024

    assert Wide().batch_size == 1024 and find_option(Wide(), "batch_size").doc.startswith("Trans")
    with pytest.raises(jaxrl.ConfigError, match="batch_size=0 must be a whole number at least 1"):
        Wide(batch_size=0)
