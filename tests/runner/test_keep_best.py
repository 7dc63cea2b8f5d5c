"""The best policy is that of the best logged score, and is scored on other episodes."""

import shutil

import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl
from jaxrl.core.metrics import Faults
from tests.helpers import assert_trees_equal, checkpoints, saved_arrays
from tests.runner.watched import Noisy, NoisyOnHost, train
from tests.storage.test_integrity import Talk, exported, stop_at
from tests.toys import Walk


@pytest.mark.parametrize(("algorithm", "pick"), [(Noisy(), np.argmax), (NoisyOnHost(), np.argmin)])
@pytest.mark.parametrize("on_disk", [False, True])
def test_it_is_the_policy_of_the_best_logged_score(algorithm, pick, on_disk, tmp_path):
    result = train(tmp_path if on_disk else None, 12, algorithm=algorithm, keep_best=True)
    result = jaxrl.load_result(tmp_path) if on_disk else result
    assert any(0 < run.best_step < 120 for run in result.runs)
    for run in (x for x in result.runs if x.best_step):
        steps, scores = result.curve(run=run.run)
        assert run.best_step == steps[pick(scores)] == run.best["eval/steps"]
        then = train(None, run.best_step // 10, algorithm=algorithm).policy(run.run)
        assert_trees_equal(result.policy(run.run, best=True), then)
        assert_trees_equal(result.at_best().snapshot("eval/position", run.run), then.action)
        assert result.at_best().runs[run.run].final == run.best
        if on_disk:
            file = tmp_path / f"best/policies/run_{run.run}.npz"
            assert_trees_equal(jaxrl.load_policy(file), then)


def test_its_score_is_unbiased_where_evaluation_is_pure_noise():
    result = train(None, 38, seeds=range(200), runs_at_once=200, keep_best=True)
    logged = np.array([row["eval/return"] for row in result.metrics]).reshape(20, 200)
    reported = np.array([run.best["eval/return"] for run in result.runs])
    margin = 3 / np.sqrt(200)
    assert logged.max(0).mean() == pytest.approx(1.867, abs=margin)  # The highest of 20 normals.
    assert reported.mean() == pytest.approx(0, abs=margin)
    assert reported.std() == pytest.approx(1, abs=margin)
    assert not set(reported) & set(logged.flat)


def test_training_has_the_same_bits_with_it(tmp_path):
    kept, plain = train(tmp_path / "a", 8, keep_best=True), train(tmp_path / "b", 8)
    assert kept.metrics == plain.metrics
    assert_trees_equal(saved_arrays(kept.workdir), saved_arrays(plain.workdir))


@pytest.mark.parametrize("damaged", [False, True])
def test_it_survives_a_crash_and_needs_no_asking_again(damaged, tmp_path):
    whole = train(None, 12, keep_best=True)
    with stop_at(8), pytest.raises(SystemExit):
        train(tmp_path, 12, keep_best=True)
    shutil.rmtree(tmp_path / "best")
    if damaged:
        (checkpoints(tmp_path)[-1] / "kept.npz").write_text("Damaged.")
    result = train(tmp_path, 12)
    assert result.runs == whole.runs and min(run.best_step for run in whole.runs) < 80
    for run in (0, 1):
        assert_trees_equal(result.policy(run, best=True), whole.policy(run, best=True))


def test_a_replaced_file_is_refused_and_rebuilt_and_a_model_is_exported(tmp_path):
    result = train(tmp_path, 8, algorithm=Talk(), keep_best=True)
    policy, best = result.policy(best=True), tmp_path / "best"
    assert exported(best) == float(policy.action.sum()) == result.curve()[1].max()
    shutil.copy(best / "policies/run_1.npz", best / "policies/run_0.npz")
    with pytest.raises(jaxrl.StorageError, match="is not what run 0 left"):
        result.policy(best=True)
    assert_trees_equal(train(tmp_path, 8, algorithm=Talk()).policy(best=True), policy)


def test_it_outlives_the_run_that_diverges(tmp_path):
    options = {"algorithm": Walk(), "seeds": [0], "sweep": {"break_at": [4, 1e9]}}
    result = train(tmp_path, 12, keep_best=True, **options)
    last, best = result.runs[0], result.at_best().runs[0]
    assert (last.status, best.status) == ("diverged", "stopped")
    assert "diverged at step 90" in best.warnings[-1]
    assert best.final["eval/return"] == float(result.policy(best=True).action.sum())


@pytest.mark.parametrize("on_disk", [True, False])
def test_it_is_not_lost_when_every_run_diverges(on_disk, tmp_path):
    options = {"algorithm": Talk(break_at=4), "keep_best": True}
    with pytest.raises(jaxrl.DivergedError) as caught:
        train(tmp_path if on_disk else None, 12, **options)
    result = jaxrl.load_result(tmp_path) if on_disk else caught.value.jaxrl_result
    score = float(result.policy(best=True).action.sum())
    assert score == np.nanmax(result.curve()[1])
    if on_disk:
        assert exported(tmp_path / "best") == score
        shutil.rmtree(tmp_path / "best/models")
        with pytest.raises(jaxrl.DivergedError):
            train(tmp_path, 12, **options)
        assert exported(tmp_path / "best") == score


class Exploding(Walk):
    """Its episodes fail at step 40, which would be the best of negative scores."""

    def evaluate(self, key, problem, state):
        fails = state["steps"] == 40
        return {
            "eval/return": jnp.where(fails, 0.0, -100.0 + state["steps"]),
            "eval/nonfinite_episodes": Faults(count=fails, attempts=1),
        }


def test_an_evaluation_of_failed_episodes_is_never_the_best():
    assert train(None, 6, algorithm=Exploding(), keep_best=True).runs[0].best_step == 60


def test_a_sweep_that_began_without_it_has_none(tmp_path):
    with pytest.raises(jaxrl.ConfigError, match="trained without keep_best"):
        train(tmp_path, 2).policy(best=True)
    with pytest.raises(jaxrl.ConfigError, match="began without keep_best"):
        train(tmp_path, 4, keep_best=True)
