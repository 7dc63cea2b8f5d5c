"""Every algorithm that `--algo` can name. A paper's code is imported only when it is used."""

import dataclasses
import importlib

from jaxrl.experiments.presets.method import Method


@dataclasses.dataclass(frozen=True)
class Entry:
    """Registers the `Method` called `name` in `experiments/papers/PAPER/presets.py`."""

    name: str
    family: str
    """Of the tasks that it trains on. Two families may register the same name."""
    paper: str
    is_listed: bool = True
    """False for a part of another method, which `--algo` accepts and `jaxrl list` leaves out."""

    def load(self) -> Method:
        """Imports the paper's presets."""
        presets = importlib.import_module(f"jaxrl.experiments.papers.{self.paper}.presets")
        method: Method = getattr(presets, self.name)
        return method


ENTRIES = (
    Entry("ppo", family="control", paper="ppo"),
    Entry("ppo_gru", family="control", paper="recurrent_ppo"),
    Entry("ppo_delta", family="control", paper="recurrent_ppo"),
    Entry("sac", family="control", paper="sac"),
    Entry("sac_caps", family="control", paper="pave"),
    Entry("sac_pave", family="control", paper="pave"),
    Entry("td3", family="control", paper="td3"),
    Entry("td3_caps", family="control", paper="pave"),
    Entry("td3_pave", family="control", paper="pave"),
    Entry("dqn", family="control", paper="dqn"),
    Entry("mfpo", family="control", paper="mfpo"),
    Entry("gorl", family="control", paper="gorl"),
    Entry("gorl_sac", family="control", paper="gorl"),
    Entry("shac", family="control", paper="rfo"),
    Entry("rfo", family="control", paper="rfo"),
    Entry("pixel_sac", family="control", paper="pamd"),
    Entry("dbc", family="control", paper="pamd"),
    Entry("dbc_pamd", family="control", paper="pamd"),
    Entry("simsr", family="control", paper="pamd"),
    Entry("simsr_pamd", family="control", paper="pamd"),
    Entry("mico", family="control", paper="pamd"),
    Entry("cvar_q", family="tabular", paper="cvar"),
    Entry("sft", family="text", paper="sft"),
    Entry("dpo", family="text", paper="dpo"),
    Entry("grpo", family="text", paper="grpo"),
    Entry("denoising", family="text", paper="diffusion"),
    Entry("agrpo", family="text", paper="agrpo"),
    Entry("diffu_grpo", family="text", paper="agrpo"),
    Entry("unlearning", family="text", paper="unlearning"),
    Entry("gradient_ascent", family="text", paper="unlearning"),
    Entry("leak_attack", family="text", paper="unlearning"),
    Entry("tms", family="text", paper="tms"),
    Entry("temporal_sr", family="text", paper="temporal_sr"),
    Entry("dco", family="text", paper="dco"),
    Entry("self_rewarding", family="text", paper="temporal_sr"),
    Entry("bcr", family="text", paper="bcr"),
    Entry("curriculum", family="text", paper="gas", is_listed=False),
    Entry("asynchronous", family="text", paper="gas", is_listed=False),
    Entry("dopr", family="text", paper="dopr"),
    Entry("group_filter", family="text", paper="sampo", is_listed=False),
    Entry("v0", family="text", paper="v0"),
    Entry("multi_turn", family="text", paper="sampo"),
    Entry("tsrl", family="text", paper="tsrl"),
    Entry("reward_model", family="text", paper="agreement_penalty"),
    Entry("agreement_penalty", family="text", paper="agreement_penalty"),
    Entry("copro", family="text", paper="copro"),
    Entry("step_advantage", family="text", paper="sampo", is_listed=False),
    Entry("sequence_clip", family="text", paper="sampo", is_listed=False),
    Entry("pmd_mean", family="text", paper="pmd_mean"),
    Entry("pmd_part", family="text", paper="pmd_mean"),
    Entry("gas", family="text", paper="gas"),
    Entry("sampo", family="text", paper="sampo"),
    Entry("cvar_dqn", family="control", paper="cvar"),
    Entry("rspg", family="mean_field", paper="rspg"),
    Entry("spg", family="mean_field", paper="rspg"),
    Entry("ippo", family="mean_field", paper="rspg"),
    Entry("rippo", family="mean_field", paper="rspg"),
    Entry("momd", family="mean_field", paper="rspg"),
    Entry("fictitious_play", family="mean_field", paper="rspg"),
    Entry("omd", family="mean_field", paper="rspg"),
)

ALGORITHMS = {
    entry.name: next(first for first in ENTRIES if first.name == entry.name)
    for entry in ENTRIES
    if entry.is_listed
}
"""By name. Of a name that two families have, it holds the first entry."""
