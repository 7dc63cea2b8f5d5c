"""Benchmarks. Each is a module with `TASKS`, `measure(options)` and `tables(results)`.

One that does not take every control task sets `ALLOWED_TASKS`. `results/NAME_cpu.json` is what
`jaxrl bench NAME --out` wrote on a CPU.
"""

import dataclasses

BENCHMARKS = {
    "ppo": f"{__name__}.ppo_speed",
    "ppo_scores": f"{__name__}.ppo_scores",
    "ppo_sweep": f"{__name__}.ppo_sweep",
    "quadruped": f"{__name__}.quadruped",
    "release": f"{__name__}.release_speed",
    "sac": f"{__name__}.sac_speed",
    "off_policy_scores": f"{__name__}.off_policy_scores",
    "gorl": f"{__name__}.gorl_speed",
    "mean_field": f"{__name__}.mean_field_speed",
    "cvar": f"{__name__}.cvar_speed",
    "pamd": f"{__name__}.pamd_speed",
    "delta_rule": f"{__name__}.delta_rule_speed",
    "llm": f"{__name__}.llm_speed",
    "lora_rates": f"{__name__}.lora_rates",
    "banking77": f"{__name__}.banking77",
    "gsm8k": f"{__name__}.gsm8k",
    "steps": f"{__name__}.step_rates",
    "seeds": f"{__name__}.many_seeds",
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """The flags of `jaxrl bench`."""

    tasks: tuple[str, ...]
    physics: str
    peers: bool
    peer_python: str | None
    quick: bool
    data: str | None = None
