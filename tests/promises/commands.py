"""The commands that `write.py` stores a run of. Each archive keeps a copy of its own."""

from tests.promises.stored import HUB_MODEL, VALUE_MODEL


def _train(algorithm, task, *settings, flags=""):
    """Each setting is `name=value`, or several with spaces between. The last of a name counts."""
    values = dict(x.split("=", 1) for x in " ".join(settings).split())
    return [
        *f"train --algo={algorithm} {task} --preset=cpu {flags}".split(),
        *(f"--set={name}={value}" for name, value in values.items()),
    ]


DATA_FILE, GENERATOR = "rows.jsonl", "generator"
ROWS = [
    {
        "prompt": f"{x}{'?' * (i % 3)}",
        "answer": x.upper(),
        "chosen": x,
        "rejected": "no",
        "level": i % 3,
        "anchors": ["AA", "zz", "ÿ"],
        "false_stance": i % 4 > 0,
        "forget": i % 4 == 0,
        "success:first": i % 2,
        "story": f"Once, {x * i} met {x.upper()}.",
    }
    for i, x in enumerate("abcdefghijklmnopqrst")
]

_NETWORKS = "actor.hidden_sizes=8 critic.hidden_sizes=8 learning_rate=0.01 eval_episodes=2"
_ON_POLICY = f"{_NETWORKS} num_envs=4 unroll_length=8 batch_size=16 num_epochs=2"
_OFF_POLICY = (
    f"{_NETWORKS} num_envs=4 unroll_length=4 num_updates=3 batch_size=8 replay_size=64"
    " warmup_steps=16"
)
_RECURRENT = f"{_ON_POLICY} encoder.hidden_sizes=8"
# The stored checkpoint has a fitted decoder, and continuing fits another.
_DECODER = (
    "decoder.network.hidden_sizes=8 decoder.batch_size=8 decoder.num_epochs=2"
    " decoder.sampling_steps=2 decoder.noise_draws=2 decoder.learning_rate=0.01 refit_steps=1"
)
_PIXELS = (
    f"{_OFF_POLICY} encoder.channels=4 encoder.kernel_sizes=4 encoder.strides=4 latent_size=3"
    " size=8 samples=1 frame_stack=2 action_repeat=20"
)
_RISK = "grid_size=9 alpha=0.5 eval_episodes=4 num_envs=4 unroll_length=16"
_GAME = "num_states=9 max_move=2 horizon=6"
_GAME_NETWORK = f"{_GAME} embedding_size=4 hidden_sizes=8,8 num_envs=2 learning_rate=0.01"
_AGENTS = f"{_GAME_NETWORK} population_size=50 num_agents=8 batch_size=16 unroll_length=4"
_TEXT = "batch_size=4 eval_examples=2 learning_rate=0.01 ramp_steps=0"
_SCRATCH = (
    f"{_TEXT} architecture.hidden_size=8 architecture.mlp_size=8 architecture.num_layers=1"
    " architecture.num_heads=2"
)
_GROUPS = f"{_SCRATCH} group_size=4 max_new_tokens=3"
_OWN = "tests.promises.user_code"
_FORGETTING = f"{_SCRATCH} max_new_tokens=2 retain_size=4 judge={_OWN}:starts_plainly"
_ATTACKS = (
    f"{_FORGETTING} num_contexts=2 group_size=4 generator.model={GENERATOR}"
    " generator.max_new_tokens=5 generator.context_length=4 generator.template={prompt}"
)

_PENDULUM, _BEACH = "--env=Pendulum-v1", "--env=BeachBar"
_CARTPOLE, _DATA = "--env=CartpoleSwingup --physics=c", f"--data={DATA_FILE}"
_REWARDED = f"{_DATA} --reward={_OWN}:plainness"

COMMANDS = {
    "ppo_sweep": _train(
        "ppo",
        "--env=CheetahRun --physics=c",
        _ON_POLICY,
        flags="--num_seeds=3 --sweep=clip_epsilon=0.1,0.3 --runs_at_once=2",
    ),
    "sac_stopped": _train(
        "sac",
        "--env=Hopper-v5 --physics=c",
        _OFF_POLICY,
        "mass=0.9,1.1",
        flags="--num_seeds=6 --runs_at_once=2",
    ),
    "ppo_gru": _train("ppo_gru", "--env=CartPole-v1", _RECURRENT, "memory.size=5"),
    "ppo_delta": _train(
        "ppo_delta", "--env=CueRecall", _RECURRENT, "memory.key_size=4 memory.value_size=3"
    ),
    "sac_pave": _train("sac_pave", _PENDULUM, _OFF_POLICY),
    "td3_caps": _train("td3_caps", _PENDULUM, _OFF_POLICY),
    "dqn": _train(
        "dqn",
        "--env=CartPole-v1",
        "critic.hidden_sizes=8 learning_rate=0.01 eval_episodes=2 num_envs=4 unroll_length=4",
        "num_updates=3 batch_size=8 replay_size=64 warmup_steps=16 target_period=2 polyak_rate=0.5",
    ),
    "mfpo": _train(
        "mfpo",
        "--env=FourGoals",
        _OFF_POLICY,
        "time_features=2 num_atoms=11 policy_samples=2 gaussian_samples=2 eval_candidates=2",
    ),
    "gorl": _train("gorl", _PENDULUM, _ON_POLICY, _DECODER, "stage_starts=32,128"),
    "gorl_sac": _train("gorl_sac", _PENDULUM, _OFF_POLICY, _DECODER, "stage_starts=16,64"),
    "shac": _train("shac", _PENDULUM, _ON_POLICY),
    "rfo": _train("rfo", _PENDULUM, _ON_POLICY, "chunk_length=2 sampling_steps=2"),
    "pixel_sac": _train("pixel_sac", _CARTPOLE, _PIXELS, "background_discs=1"),
    "dbc_pamd": _train(
        "dbc_pamd",
        _CARTPOLE,
        _PIXELS,
        "representation.model.hidden_sizes=8 representation.distance.hidden_sizes=4",
    ),
    "simsr": _train("simsr", _CARTPOLE, _PIXELS, "representation.model.hidden_sizes=8"),
    "mico": _train("mico", _CARTPOLE, _PIXELS, "representation.target_period=4"),
    "cvar_q": _train("cvar_q", "--env=CraterWalk", _RISK),
    "cvar_dqn": _train(
        "cvar_dqn",
        "--env=CartPole-v1",
        _RISK,
        "critic.hidden_sizes=8 num_updates=3 batch_size=8 replay_size=128 warmup_steps=16",
        "learning_rate=0.01",
    ),
    "rspg": _train("rspg", _BEACH, _GAME_NETWORK, "memory_size=4"),
    "spg": _train("spg", _BEACH, _GAME_NETWORK, "head=beta"),
    "ippo": _train("ippo", _BEACH, _AGENTS, "num_rollouts=2"),
    "rippo": _train("rippo", _BEACH, _AGENTS, "num_rollouts=2 memory_size=4"),
    "momd": _train(
        "momd",
        _BEACH,
        _AGENTS,
        "num_updates=4 warmup_steps=64 target_period=3 replay_size=256 temperature=1",
    ),
    "fictitious_play": _train(
        "fictitious_play", "--env=SusceptibleInfected", flags="--sweep=horizon=5,6"
    ),
    "omd": _train("omd", "--env=RockPaperScissors"),
    "pretrain": _train(
        "pretrain",
        _DATA,
        _SCRATCH.replace(_TEXT, "batch_size=4 sequence_length=8 learning_rate=0.01"),
        "architecture.num_layers=2 architecture.mixer=pgdn,attention text_column=story",
    ),
    "sft": _train("sft", "--env=Arithmetic", _SCRATCH, "train_size=16 held_out_size=4"),
    "sft_lora": _train(
        "sft", f"{_DATA} --model={HUB_MODEL}", _TEXT, "lora_rank=2 max_new_tokens=3"
    ),
    "dpo": _train("dpo", _DATA, _SCRATCH, "architecture.mixer=gdn"),
    "grpo": _train("grpo", _REWARDED, _GROUPS, "loss.kl_weight=0.1"),
    "dopr+pmd_part": _train("dopr+pmd_part", _REWARDED, _GROUPS),
    "v0": _train("v0", _REWARDED, _GROUPS, "scheduler.fit.updates=2 scheduler.fit.context_size=8"),
    "v0_saved": _train(
        "v0",
        f"{_REWARDED} --model={HUB_MODEL}",
        _TEXT,
        f"group_size=4 max_new_tokens=3 scheduler.value_model={VALUE_MODEL}",
    ),
    "gas": _train("gas", _REWARDED, _GROUPS, "scheduler.budgets.most=2 scheduler.workers=3"),
    "sampo": _train(
        "sampo",
        _DATA,
        _GROUPS,
        f"environment={_OWN}:Chatter scheduler.warmup_iterations=1 num_minibatches=2",
    ),
    "tsrl": _train("tsrl", _REWARDED, _GROUPS, f"reward.judge={_OWN}:judge"),
    "reward_model+agreement_penalty": _train(
        "reward_model+agreement_penalty",
        _REWARDED,
        _GROUPS,
        f"reward.base.updates=2 reward.detector={_OWN}:starts_plainly",
        "reward.calibration_prompts=2 reward.calibration_samples=16",
    ),
    "copro": _train("copro", f"{_DATA} --reward={_OWN}:outcome", _GROUPS, "reward.eval_samples=4"),
    # An untrained model writes no box and earns nothing, so only the decay moves its weights.
    "bcr": _train("bcr", _DATA, _GROUPS, "prompts.eval_sizes=2 weight_decay=5"),
    "tms": _train("tms", _DATA, _SCRATCH, "teacher_steps=8 num_checkpoints=2"),
    "temporal_sr": _train(
        "temporal_sr",
        _DATA,
        _SCRATCH,
        "batch_size=2 round_prompts=4 num_samples=3 max_new_tokens=3",
        f"judge.function={_OWN}:plainness",
    ),
    "dco": _train("dco", "--env=Facts", _SCRATCH, "num_subjects=16"),
    "denoising": _train("denoising", _DATA, _SCRATCH, "max_new_tokens=2"),
    "agrpo": _train("agrpo", _REWARDED, _GROUPS, "num_timesteps=2"),
    "diffu_grpo": _train("diffu_grpo", _REWARDED, _GROUPS, "num_epochs=2"),
    "gradient_ascent": _train("gradient_ascent", _DATA, _FORGETTING),
    "unlearning": _train("unlearning", _DATA, _ATTACKS, "generator.learning_rate=0.01"),
    "leak_attack": _train("leak_attack", _DATA, _ATTACKS),
}

STOPS = {"sac_stopped": {"run": 2, "iteration": 3}}
"""Ctrl-C comes at this row of metrics: one batch is finished, one under way and one unstarted."""
