"""Every algorithm that `--algo` can name. A paper's code is imported only when it is used."""

import dataclasses
import functools
import importlib

from jaxrl.experiments.presets.method import Method


@dataclasses.dataclass(frozen=True)
class Entry:
    """Registers the `Method` called `name` in `experiments/papers/PAPER/presets.py`."""

    name: str
    paper: str
    summary: str = ""
    """Its line in `jaxrl list`."""
    _: dataclasses.KW_ONLY
    family: str
    """Of the tasks that it trains on. Two families may register the same name."""
    is_listed: bool = True
    """False for a part of another method, which `--algo` accepts and `jaxrl list` leaves out."""

    def load(self) -> Method:
        """Imports the paper's presets."""
        presets = importlib.import_module(f"jaxrl.experiments.papers.{self.paper}.presets")
        method: Method = getattr(presets, self.name)
        return method


_control = functools.partial(Entry, family="control")
_mean_field = functools.partial(Entry, family="mean_field")
_tabular = functools.partial(Entry, family="tabular")
_text = functools.partial(Entry, family="text")
_corpus = functools.partial(Entry, family="corpus")

ENTRIES = (
    _control("ppo", "ppo", "Proximal policy optimisation, the on-policy baseline"),
    _control("ppo_gru", "recurrent_ppo", "PPO with a GRU, for partial observations"),
    _control(
        "ppo_delta", "recurrent_ppo", "PPO with a delta-rule memory, for partial observations"
    ),
    _control("sac", "sac", "Soft actor-critic, an off-policy baseline for continuous actions"),
    _control("sac_caps", "pave", "SAC with CAPS's penalties on the policy, for smooth actions"),
    _control("sac_pave", "pave", "SAC with PAVE's penalties on the critics, for smooth actions"),
    _control("td3", "td3", "Twin delayed DDPG, an off-policy baseline for continuous actions"),
    _control("td3_caps", "pave", "TD3 with CAPS's penalties on the policy, for smooth actions"),
    _control("td3_pave", "pave", "TD3 with PAVE's penalties on the critics, for smooth actions"),
    _control("dqn", "dqn", "Deep Q-learning, the off-policy baseline for discrete actions"),
    _control("mfpo", "mfpo", "Mean flow policy optimisation: a flow policy with several modes"),
    _control("gorl", "gorl", "A flow or diffusion policy whose latent is trained by PPO"),
    _control("gorl_sac", "gorl", "A flow or diffusion policy whose latent is trained by SAC"),
    _control("shac", "rfo", "Short-horizon actor-critic, from the simulator's gradients"),
    _control("rfo", "rfo", "A flow policy that learns from the simulator's gradients"),
    _control("pixel_sac", "pamd", "SAC from a camera's frames"),
    _control("dbc", "pamd", "SAC from frames, with a bisimulation loss on the encoder"),
    _control("dbc_pamd", "pamd", "DBC with PAMD's learned distance between latents"),
    _control("simsr", "pamd", "SAC from frames, with SimSR's cosine distance between latents"),
    _control("simsr_pamd", "pamd", "SimSR with PAMD's learned distance between latents"),
    _control("mico", "pamd", "SAC from frames, with MICo's distance between latents"),
    _tabular("cvar_q", "cvar", "Risk-averse Q-learning, for the CVaR of the return"),
    _corpus("pretrain", "pretrain", "Next-token prediction on a corpus, from scratch"),
    _text("sft", "sft", "Supervised fine-tuning on demonstrations"),
    _text("dpo", "dpo", "Direct preference optimisation on pairs of completions"),
    _text("grpo", "grpo", "Group relative policy optimisation, which learns from rewards"),
    _text("denoising", "diffusion", "Supervised training of a masked diffusion model"),
    _text("agrpo", "agrpo", "GRPO for diffusion models, with denoising steps as actions"),
    _text("diffu_grpo", "agrpo", "GRPO for diffusion models, scoring all tokens in one pass"),
    _text(
        "unlearning", "unlearning", "Suppresses a diffusion model's answers against an adversary"
    ),
    _text(
        "gradient_ascent",
        "unlearning",
        "The unlearning baseline, which raises the loss of the facts",
    ),
    _text(
        "leak_attack", "unlearning", "Trains prompts that make an unlearned model leak its facts"
    ),
    _text("tms", "tms", "Fine-tuning that mixes labels with a first run's completions"),
    _text(
        "temporal_sr", "temporal_sr", "Self-rewarding, with pairs from a past and a future model"
    ),
    _text("dco", "dco", "Makes a model's answers agree across languages"),
    _text("self_rewarding", "temporal_sr", "Rounds of DPO on the model's own judgments"),
    _text("bcr", "bcr", "GRPO with several problems packed under one token limit"),
    _text("curriculum", "gas", "The curriculum of GAS alone", is_listed=False),
    _text(
        "asynchronous",
        "gas",
        "GRPO on completions that stale weights have sampled",
        is_listed=False,
    ),
    _text("dopr", "dopr", "GRPO that probes prompts, and learns from one in each step"),
    _text("group_filter", "sampo", "SAMPO's filter of uninformative groups alone", is_listed=False),
    _text("v0", "v0", "GRPO that allocates completions by their predicted success"),
    _text("multi_turn", "sampo", "GRPO on episodes of several turns"),
    _text("tsrl", "tsrl", "GRPO that rewards wins against anchors"),
    _text("reward_model", "agreement_penalty", "GRPO with a reward fitted to preferences"),
    _text("agreement_penalty", "agreement_penalty", "GRPO with a penalty against sycophancy"),
    _text("copro", "copro", "GRPO with several objectives and constraints"),
    _text("step_advantage", "sampo", "SAMPO's advantage for each turn alone", is_listed=False),
    _text("sequence_clip", "sampo", "SAMPO's clipping of whole sequences alone", is_listed=False),
    _text("pmd_mean", "pmd_mean", "Policy mirror descent: regression on stale completions"),
    _text("pmd_part", "pmd_mean", "Policy mirror descent with an estimated partition function"),
    _text("gas", "gas", "Asynchronous GRPO with a curriculum and staleness budgets"),
    _text("sampo", "sampo", "A stable form of GRPO for episodes of several turns"),
    _control("cvar_dqn", "cvar", "Risk-averse DQN, for the CVaR of the return"),
    _mean_field("rspg", "rspg", "Structural policy gradient with a memory"),
    _mean_field("spg", "rspg", "Structural policy gradient, from the game's probabilities"),
    _mean_field("ippo", "rspg", "Independent PPO, from samples alone"),
    _mean_field("rippo", "rspg", "Independent PPO with a memory"),
    _mean_field("momd", "rspg", "Munchausen online mirror descent, from samples alone"),
    _mean_field("fictitious_play", "rspg", "A tabular solver that averages best responses"),
    _mean_field("omd", "rspg", "Online mirror descent, a tabular solver"),
)

ALGORITHMS = {
    entry.name: next(first for first in ENTRIES if first.name == entry.name)
    for entry in ENTRIES
    if entry.is_listed
}
"""By name. Of a name that two families have, it holds the first entry."""
