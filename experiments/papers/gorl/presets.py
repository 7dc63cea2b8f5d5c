"""A learner's own preset, cut into stages. docs/methods/gorl.md says what was tuned."""

from fractions import Fraction
from typing import Any

from jaxrl.control import PPO, SAC, ActionDecoder, GoRL
from jaxrl.core import planned
from jaxrl.experiments.papers.ppo.presets import ppo
from jaxrl.experiments.papers.sac.presets import sac
from jaxrl.experiments.presets.method import Method, Preset, Target
from jaxrl.experiments.presets.off_policy import check_continuous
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


def staged(learner: Any, steps: int, on_cpu: bool) -> Preset:
    """The paper's proportions in about `steps`, with every boundary a multiple of a refit."""
    parts = _PARTS[learner.name] if on_cpu else _PARTS_ON_ACCELERATOR
    iteration = learner.steps_per_iteration
    if isinstance(learner, PPO) and steps <= max(_SHORT_RUN, (parts - 1) * iteration):
        parts = _PARTS_OF_A_SHORT_RUN
    refit_steps = iteration * max(1, round(steps / parts / iteration))
    budget = parts * refit_steps
    decoder = _SMALL_DECODER if on_cpu else ActionDecoder(batch_size=8192)
    epochs = max(decoder.num_epochs, _LEAST_DRAWN_PAIRS // refit_steps)
    starts = tuple(int(share * budget) for share in _STARTS[learner.name])
    options: dict[str, Any] = {
        "decoder": decoder.replace(num_epochs=epochs),
        "stage_starts": planned(starts, steps=budget),
        "refit_steps": planned(refit_steps, steps=budget, grows=False),
    }
    return Preset(algorithm=GoRL(learner=learner, **options), steps=budget)


def _with_ppo(target: Target) -> Preset:
    """PPO's preset at a constant rate, and about its budget."""
    check_continuous("GoRL", target.task)
    found = ppo.preset(target)
    return staged(found.algorithm.replace(decay_steps=0), found.steps, target.on_cpu)


def _with_sac(target: Target) -> Preset:
    """SAC's preset, whose whole budget goes to stage 0."""
    check_continuous("GoRL", target.task)
    found: Any = sac.preset(target)
    # Every stage warms up again, and the later ones have half of these steps.
    warmup_steps = min(found.algorithm.warmup_steps, found.steps // 12)
    learner = found.algorithm.replace(warmup_steps=warmup_steps, eval_diagnostics=False)
    return staged(learner, 2 * found.steps, target.on_cpu)


gorl = Method(defaults=GoRL, preset=_with_ppo)
gorl_sac = Method(defaults=lambda: GoRL(learner=SAC()), preset=_with_sac)
