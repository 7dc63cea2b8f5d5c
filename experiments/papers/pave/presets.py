"""The weights of PAVE and CAPS: the authors' for their tasks, and else their starting point."""

from collections.abc import Callable
from typing import Any

from jaxrl.control import CAPS, PAVE
from jaxrl.core import override
from jaxrl.experiments.papers.sac.presets import sac
from jaxrl.experiments.papers.td3.presets import td3
from jaxrl.experiments.presets.method import Method, Preset, Target

# (λ₁, λ₂, λ₃)
_PAVE_WEIGHTS = {
    ("td3", "Pendulum-v1"): (2, 0.005, 2),
    ("td3", "Reacher-v5"): (0.1, 0.1, 0.01),
    ("td3", "Ant-v5"): (0.1, 0.005, 0.5),
    ("td3", "Hopper-v5"): (0.1, 0.005, 0.5),
    ("td3", "Walker2d-v5"): (0.1, 0.1, 0.01),
    ("sac", "Pendulum-v1"): (0.1, 0.005, 0.5),
    ("sac", "Reacher-v5"): (0.1, 0.0005, 1),
    ("sac", "Ant-v5"): (0.1, 0.0005, 1),
    ("sac", "Hopper-v5"): (2, 0.0005, 3),
    ("sac", "Walker2d-v5"): (2, 0.005, 2),
}


def with_pave(host: Any, task: str = "") -> Any:
    """SAC or TD3 with PAVE, and the paper's SiLU."""
    weights = _PAVE_WEIGHTS.get((host.name, task), ())
    names = ("mixed_partial_weight", "consistency_weight", "curvature_weight")
    pave = PAVE(**dict(zip(names, weights, strict=False)))
    return _as_in_the_paper(host, task).replace(critic_regularizer=pave)


def with_caps(host: Any, task: str = "") -> Any:
    """SAC or TD3 with CAPS, and the paper's SiLU."""
    caps = CAPS(temporal_weight=1, spatial_weight=5) if task == "Pendulum-v1" else CAPS()
    return _as_in_the_paper(host, task).replace(actor_regularizer=caps)


def _as_in_the_paper(host: Any, task: str) -> Any:
    changes: dict[str, Any] = {"actor.activation": "silu", "critic.activation": "silu"}
    if (host.name, task) in _PAVE_WEIGHTS:  # Those weights are for raw observations.
        changes["normalize_observations"] = False
    return override(host, changes)


def _regularized(host: Method, add: Callable[..., Any]) -> Method:
    def preset(target: Target) -> Preset:
        found = host.preset(target)
        return Preset(algorithm=add(found.algorithm, target.task), steps=found.steps)

    return Method(defaults=lambda: add(host.defaults()), preset=preset)


sac_caps, sac_pave = _regularized(sac, with_caps), _regularized(sac, with_pave)
td3_caps, td3_pave = _regularized(td3, with_caps), _regularized(td3, with_pave)
