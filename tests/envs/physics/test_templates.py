"""A template that is given its model's values steps as that model does."""

import mujoco
import numpy as np
import pytest

from jaxrl.envs.physics.dynamics import model_array
from jaxrl.envs.physics.state import RANDOMIZABLE
from jaxrl.envs.physics.templates import template
from tests.envs.physics.features import PARTS, model_of, states_of


@pytest.mark.parametrize("part", PARTS)
def test_no_feature_depends_on_the_shortcuts_that_it_gives_up(part):
    model, states = model_of([part]), states_of(part)
    varied = set(RANDOMIZABLE) - {"actuator_forcerange"}
    ours = template(model, varied)
    for name in varied:
        model_array(ours, name)[...] = model_array(model, name)
    results = []
    for one in (model, ours):
        data = mujoco.MjData(one)
        for name, values in states.items():
            getattr(data, name)[: len(values[5])] = values[5]
        mujoco.mj_step(one, data, 3)
        results.append(np.concatenate([data.qvel, data.sensordata]))
    np.testing.assert_allclose(*results, atol=1e-5)  # The convex collider is iterative.
