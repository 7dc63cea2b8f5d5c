"""Every stored run is a source for `--init_from`, as a whole and by its policies."""

import functools

import jax
import jax.numpy as jnp
import pytest

import jaxrl
from jaxrl.core import trees
from jaxrl.core.family import family_of
from jaxrl.experiments import cli
from jaxrl.rl import transfer
from tests.helpers import assert_trees_close
from tests.promises import stored

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("unoptimized_programs")]


class PlannedError(Exception):
    """Holds the plan, so that nothing is compiled."""


def stop(plan, *others):
    raise PlannedError(plan)


@pytest.mark.parametrize("name", stored.archives())
def test_a_new_run_would_begin_with_its_policy(name, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("jaxrl.runner.training.compile_plan", stop)
    stored.unpack(stored.archives()[name], tmp_path)
    result = jaxrl.load_result(tmp_path / "run")
    if family_of(result.config["env"]).name in ("text", "corpus"):
        pytest.skip("A language model starts from --model.")
    run = max(x.run for x in result.runs if x.steps)
    for source in ("run", "run/policies"):
        command = ["train", f"--init_from={source}", f"--init_runs={run}", "--workdir=new"]
        with stored.working_in(tmp_path), pytest.raises(PlannedError) as caught:
            pytest.fail(f"{cli.run(command)} {capsys.readouterr().err}")
        plan = caught.value.args[0]
        spec = plan.sweep.specs[0]
        first = jax.jit(functools.partial(first_policy, spec))(plan.warm_start.of_seed(spec.seed))
        assert_trees_close(transfer.weights(first), transfer.weights(result.policy(run)), 1e-6)


def first_policy(spec, source):
    """In a state whose other floats are NaN."""
    found = transfer.transfer_of(*spec.program_key)
    blank = {k: jnp.full(x.shape, jnp.nan).astype(x.dtype) for k, x in found.learned.items()}
    state = transfer.with_arrays(trees.zeros_like(found.state), blank)
    arrays = source.arrays or found.from_policy(spec.algorithm, state, source.policy)
    return spec.algorithm.policy(transfer.with_arrays(state, arrays))
