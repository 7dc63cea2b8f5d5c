"""Every language method on a checkpoint that is just too large to count as tiny.

Such a model takes another path: a loop over its blocks, packs, and steps that Python drives.
"""

import functools

import jax
import numpy as np
import pytest

import jaxrl
from jaxrl import llm
from jaxrl.core.config import list_options, override
from jaxrl.experiments.presets import default_algorithm
from jaxrl.experiments.presets.registry import ENTRIES
from jaxrl.llm.models.architecture import is_tiny
from jaxrl.llm.models.tokenizer import BYTE_VOCABULARY, byte_tokenizer
from jaxrl.llm.training.base_model import BaseModel
from jaxrl.llm.training.diffusion import DiffusionTrainer
from tests.llm.helpers import KEY
from tests.llm.methods import cases

LARGER = llm.Architecture(vocab_size=BYTE_VOCABULARY, hidden_size=256)
METHODS = [entry.name for entry in ENTRIES if entry.family == "text"]
# It is refused alone.
PARTNERS = {"step_advantage": "step_advantage+multi_turn"}
CASES = [(name, "attention", index % 2 == 0) for index, name in enumerate(METHODS)]
CASES += [("grpo", "gdn", False), ("grpo", ("pdn", "attention"), True)]
OPTIONS = {
    "learning_rate": 1e-3,
    "ramp_steps": 0,
    "teacher_steps": 4,
    "num_checkpoints": 1,
    "round_prompts": 4,
    "num_samples": 4,
    "judge.function": "task",
    "retain_size": 4,
    "num_contexts": 2,
}
TASKS = {
    "dco": llm.TextTask(cases.ALIGNED),
    "tms": llm.TextTask([row | {"retention": i % 5 == 0} for i, row in enumerate(cases.ROWS)]),
}


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    @functools.cache
    def saved(mixer, causal):
        # A delta layer's own weights do not count towards the size.
        width = 2560 if mixer == "attention" else 2688
        model = llm.Decoder.create(KEY, LARGER.replace(mixer=mixer, causal=causal, mlp_size=width))
        assert not is_tiny(model.architecture)
        llm.save_model(folder := tmp_path_factory.mktemp("model") / "it", model, byte_tokenizer())
        return str(folder)

    return saved


def trainer_and_task(name, mixer, lora_rank, checkpoint):
    trainer = default_algorithm(PARTNERS.get(name, name))
    is_causal = not isinstance(trainer, DiffusionTrainer) or trainer.converts
    options = cases.SMALL | OPTIONS
    options |= {"model": checkpoint(mixer=mixer, causal=is_causal), "lora_rank": lora_rank}
    task = TASKS.get(name, cases.PLAIN)
    if isinstance(trainer, llm.GRPO):
        trainer = cases.small(PARTNERS.get(name, name), options["model"])
        task, options["num_epochs"] = cases.task_of(trainer), min(trainer.num_epochs, 2)
    if hasattr(trainer, "retain_size"):
        task, writer = cases.SECRETS, checkpoint(mixer="attention", causal=True)
        generator = cases.AnyContext(
            model=writer, lora_rank=lora_rank, max_new_tokens=3, context_length=3
        )
        options |= {"judge": cases.gives_away, "generator": generator.replace(template="{prompt}")}
    if name == "gas":  # `asynchronous` has the virtual clock.
        options["scheduler.clock"] = "real"
    known = {one.name for one in list_options(trainer)} | set(vars(trainer))
    return override(trainer, {x: options[x] for x in options if x in known}), task


@pytest.mark.slow(optimized=False)
@pytest.mark.parametrize(("name", "mixer", "has_adapters"), CASES)
def test_two_iterations_move_the_weights(name, mixer, has_adapters, checkpoint):
    trainer, task = trainer_and_task(name, mixer, 2 if has_adapters else None, checkpoint)
    result = jaxrl.train(trainer, task, iterations=2, eval_every=1)
    (run,) = result.runs
    assert run.status == "ok" and not any(run.nonfinite.values())
    assert np.isfinite([x for x in run.final.values() if isinstance(x, float)]).all()
    assert trainer.score_metric in run.final

    own = trainer.generator.trainer if name == "leak_attack" else trainer
    norms = result.curve("generator/grad_norm" if name == "leak_attack" else "grad_norm")[1]
    assert len(norms) == 2 and norms.min() > 0
    if has_adapters:
        moved = result.policy().params[0]["down"].up
    else:
        start = BaseModel(own).first_params(KEY)
        moved = jax.tree.map(np.subtract, result.policy().params, start)["layers"][0]["down"]
    assert 5e-4 < np.abs(moved).max() < 1e-2  # Adam moves a weight by up to about 1e-3 a step.

    if isinstance(trainer, llm.GRPO):
        gaps = result.curve("sampler_gap")[1]
        is_stale = name in ("gas", "asynchronous")
        assert gaps[: 1 if is_stale else 2].max() < 1e-4


@pytest.mark.slow(optimized=False)
def test_a_reference_in_bfloat16_is_the_model_that_all_weights_start_from(checkpoint):
    grpo = cases.small("grpo", checkpoint(mixer="attention", causal=True))
    options = {"lora_rank": None, "dtype": "bfloat16", "remat": True, "micro_batch_size": 1}
    grpo = grpo.replace(loss=llm.ClippedLoss(kl_weight=0.1), learning_rate=1e-3, **options)
    first, second = (
        jaxrl.train(grpo, cases.PLAIN, iterations=2, eval_every=1).curve("kl")[1].ravel()
    )
    assert first < 1e-5 and second > 1e-3
