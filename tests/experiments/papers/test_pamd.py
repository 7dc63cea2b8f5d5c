import numpy as np
import pytest

from jaxrl.experiments.papers.pamd import diagnostic, reproduction as pamd


def test_pamds_paper_scale_has_the_papers_settings():
    for condition in pamd.conditions("paper"):
        sac, pixels = condition.algorithm, condition.task_options["pixels"]
        assert (pixels.size, pixels.frame_stack, pixels.grayscale) == (84, 3, False)
        assert pixels.action_repeat == (2 if condition.task in ("FingerSpin", "WalkerRun") else 4)
        assert (sac.replay_size, sac.batch_size, sac.latent_size) == (10**6, 128, 50)
        assert (sac.encoder.channels, sac.encoder.strides) == ((32,) * 4, (2, 1, 1, 1))
        assert (sac.num_envs, sac.unroll_length, sac.num_updates) == (1, 16, 16)
        assert condition.num_seeds == 5
    assert diagnostic.distances(50)["Free MLP"].hidden_sizes == (392, 392)


def test_a_probe_scores_the_share_of_variance_that_it_explains_on_new_data():
    rng = np.random.default_rng(0)
    latents = rng.normal(size=(2, 20_000, 3))
    targets = 5 + latents[..., :2] * np.sqrt(3) + rng.normal(size=(2, 20_000, 2))
    score = diagnostic.probe_score
    assert score(latents[0], targets[0], latents[1], targets[1]) == pytest.approx(0.75, abs=0.01)
    assert score(latents[0], targets[0], latents[0], targets[1]) < 0
