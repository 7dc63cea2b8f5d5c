"""GoRL's settings: a learner's own preset, cut into stages. docs/gorl.md says what was tuned."""

from fractions import Fraction
from typing import Any

from jaxrl.control import PPO, SAC, ActionDecoder, GoRL
from jaxrl.core.config import planned
from jaxrl.experiments import off_policy_presets, ppo_presets
from jaxrl.nn.networks import MLP

# Where the paper's later stages begin, as shares of the budget.
_STARTS = {
    PPO.name: (Fraction(1, 3), Fraction(2, 3), Fraction(5, 6)),
    SAC.name: (Fraction(1, 2), Fraction(3, 4)),
}
# The budget is this many times a refit's steps. The paper's is about 350 times.
_PARTS = {PPO.name: 90, SAC.name: 40}
_PARTS_ON_ACCELERATOR, _PARTS_OF_A_SHORT_RUN, _SHORT_RUN = 360, 30, 1_000_000
_SMALL_DECODER = ActionDecoder(
    network=MLP(hidden_sizes=(64, 64), activation="silu"),
    learning_rate=2e-3,
    batch_size=256,
    num_epochs=60,
    noise_draws=2,
)
_LEAST_DRAWN_PAIRS = 1_000_000


def with_ppo(task: str, on_accelerator: bool) -> tuple[GoRL, int]:
    """PPO's preset at a constant rate, and about its budget."""
    off_policy_presets.check_continuous(GoRL.__name__, task)
    ppo, steps = ppo_presets.for_task(task, on_accelerator)
    return staged(ppo.replace(decay_steps=0), steps, on_accelerator)


def with_sac(task: str, on_accelerator: bool) -> tuple[GoRL, int]:
    """SAC's preset, whose whole budget goes to stage 0."""
    off_policy_presets.check_continuous(GoRL.__name__, task)
    sac, steps = off_policy_presets.sac(task, on_accelerator)
    # Every stage warms up again, and the later ones have half of these steps.
    sac = sac.replace(warmup_steps=min(sac.warmup_steps, steps // 12), eval_diagnostics=False)
    return staged(sac, 2 * steps, on_accelerator)


def staged(learner: PPO | SAC, steps: int, on_accelerator: bool) -> tuple[GoRL, int]:
    """The paper's proportions in about `steps`, with every boundary a multiple of a refit."""
    parts = _PARTS_ON_ACCELERATOR if on_accelerator else _PARTS[learner.name]
    iteration = learner.steps_per_iteration
    if isinstance(learner, PPO) and steps <= max(_SHORT_RUN, (parts - 1) * iteration):
        parts = _PARTS_OF_A_SHORT_RUN
    refit_steps = iteration * max(1, round(steps / parts / iteration))
    budget = parts * refit_steps
    decoder = ActionDecoder(batch_size=8192) if on_accelerator else _SMALL_DECODER
    epochs = max(decoder.num_epochs, _LEAST_DRAWN_PAIRS // refit_steps)
    starts = tuple(int(share * budget) for share in _STARTS[learner.name])
    options: dict[str, Any] = {
        "decoder": decoder.replace(num_epochs=epochs),
        "stage_starts": planned(starts, steps=budget),
        "refit_steps": planned(refit_steps, steps=budget, grows=False),
    }
    return GoRL(learner=learner, **options), budget
