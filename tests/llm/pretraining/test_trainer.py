"""Pretraining, beside losses that are worked out for each document alone."""

import functools
import json
import math
import shutil
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxrl
from jaxrl import llm
from jaxrl.core import ConfigError, hardware
from jaxrl.core.metrics import to_numbers
from jaxrl.core.problem import variant
from jaxrl.experiments import cli, preset
from jaxrl.experiments.papers.pretrain.recipe import TOKENS, paper_recipe
from jaxrl.llm.pretraining import passes, scoring
from tests.helpers import assert_trees_close, assert_trees_equal, cpu_only, saved_arrays
from tests.llm.helpers import CHECKPOINTS, KEY, SMALL_MODEL, edit_json, logits_of, shaken

LLAMA = str(CHECKPOINTS / "llama")
TRAIN = [f"Row {x} says {'ab' * (x % 7)} é." for x in range(24)]
HELD_OUT = ["The first one.", "ü", "A third document, longer than a window is, 語.", "Row four."]
SMALL = llm.Pretrain(architecture=SMALL_MODEL, sequence_length=16, batch_size=4)
HYBRID = SMALL_MODEL.replace(num_layers=2, mixer=("pgdn", "attention"))
FLAGS = [
    *("--algo=pretrain", "--set=sequence_length=16", "--set=batch_size=4"),
    *(f"--set=architecture.{x}={vars(SMALL_MODEL)[x]}" for x in ("hidden_size", "mlp_size")),
    *("--set=architecture.num_layers=1", "--set=architecture.num_heads=2"),
]


@functools.cache
def corpus():
    return llm.Corpus(TRAIN, HELD_OUT)


def with_params(state, change):
    return state.replace(weights=state.weights.replace(params=change(state.weights.params)))


def train(algorithm=SMALL, **options):
    return jaxrl.train(algorithm, corpus(), **{"iterations": 4, "progress": False} | options)


def losses_alone(policy, documents, length, first=0):
    """Of each target from `first` on, by a plain pass over a window's part of its document."""
    tokenizer, found, position = policy.tokenizer, [], -first
    for document in documents:
        tokens = np.array([*tokenizer.encode(document), tokenizer.end_token])
        places = position + np.arange(len(tokens) - 1)
        for window in np.unique(places[places >= 0] // length):
            own = np.flatnonzero(places // length == window)
            padded = np.pad(tokens[own], (0, length - len(own)))
            logits = np.float64(logits_of(policy.model, padded[None])[0, : len(own)])
            totals = np.log(np.exp(logits).sum(1))
            found.extend(totals - logits[np.arange(len(own)), tokens[own + 1]])
        position += len(places)
    return np.array(found)


def test_a_uniform_model_has_the_entropy_of_its_vocabulary():
    state = with_params(SMALL.init(KEY, corpus()), lambda x: jax.tree.map(jnp.zeros_like, x))
    size = len("".join(HELD_OUT).encode())
    expected = {
        "eval/loss": math.log(257),
        "eval/perplexity": 257,
        "eval/bits_per_byte": math.log2(257) * (size + 4) / size,  # With the four end tokens.
        "eval/tokens": size + 4,
    }
    assert to_numbers(SMALL.evaluate(KEY, corpus(), state)) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"tokenizer": LLAMA, "sequence_length": 64},
        pytest.param({"architecture": HYBRID}, marks=pytest.mark.slow(optimized=False)),
    ],
)
def test_the_held_out_loss_is_that_of_each_document_alone(changes):
    algorithm = SMALL.replace(**changes)
    state = with_params(algorithm.init(KEY, corpus()), shaken)
    losses = losses_alone(algorithm.policy(state), HELD_OUT, algorithm.sequence_length)
    expected = {
        "eval/loss": losses.mean(),
        "eval/perplexity": math.exp(losses.mean()),
        "eval/bits_per_byte": losses.sum() / math.log(2) / len("".join(HELD_OUT).encode()),
        "eval/tokens": len(losses),
    }
    assert losses.std() > 0.3
    assert to_numbers(algorithm.evaluate(KEY, corpus(), state)) == pytest.approx(expected, 2e-5)


def test_a_best_policy_is_scored_on_the_text_after_that_which_chose_it():
    algorithm = SMALL.replace(eval_bytes=30)
    state = with_params(algorithm.init(KEY, corpus()), shaken)
    policy, unseen = algorithm.policy(state), variant(corpus(), is_unseen=True)
    for problem, first, count in ((corpus(), 0, 32), (unseen, 32, 30)):
        scores = to_numbers(algorithm.evaluate(KEY, problem, state))
        loss = losses_alone(policy, HELD_OUT, 16, first)[:count].mean()
        assert (scores["eval/loss"], scores["eval/tokens"]) == pytest.approx((loss, count), 1e-5)
    with pytest.raises(ConfigError, match=r"holds out only 72\. Set eval_bytes=36"):
        train(keep_best=True)


@pytest.mark.parametrize("tokenizer", [None, LLAMA])
def test_part_of_the_held_out_text_is_drawn_evenly_from_its_sources(tokenizer):
    sources = llm.Corpus(TRAIN, [letter * 25_000 for letter in "wxyz"])
    stream = SMALL.replace(tokenizer=tokenizer)._tokens(sources).held_out
    unseen = variant(sources, is_unseen=True)
    chosen, fresh = (scoring.scored_targets(x, stream, 32_000) for x in (sources, unseen))
    for stretches in (chosen, fresh):
        parts = [stream.windows([x.start], len(x)) for x in stretches]
        assert [x.num_bytes.sum() for x in parts] == pytest.approx([8000] * 4, abs=4)
        assert len({x.targets[0, 10] for x in parts}) == 4
    rest = scoring.scored_targets(unseen, stream, 32_000, takes_rest=True)
    assert sorted(x for own in chosen + rest for x in own) == list(range(len(stream)))
    assert all(a.start == b.start and a.stop < b.stop for a, b in zip(fresh, rest, strict=True))


@pytest.mark.parametrize("micro_batch_size", [None, 2])
def test_steps_are_those_of_optax_on_the_mean_loss_however_the_batch_is_split(micro_batch_size):
    options = {"ramp_steps": 0, "decay_steps": 0, "learning_rate_schedule": "linear"}
    options |= {"batch_size": 3, "micro_batch_size": micro_batch_size, "weight_decay": 0.5}
    algorithm = SMALL.replace(max_grad_norm=0.1, **options)
    state = with_params(algorithm.init(KEY, corpus()), shaken)
    params = jax.tree.map(jnp.copy, state.weights.params)
    matrices = jax.tree.map(lambda x: x.ndim == 2, params)
    adamw = optax.adamw(3e-3, 0.9, 0.95, weight_decay=0.5, mask=matrices)
    optimizer = optax.chain(optax.clip_by_global_norm(0.1), adamw)
    moments = optimizer.init(params)
    for iteration in range(2):
        [batch] = algorithm.replace(micro_batch_size=None)._batch(
            corpus(), state.order_seed, iteration
        )
        loss, gradients = _loss_and_gradient(params, algorithm.frozen(), batch)
        steps, moments = jax.jit(optimizer.update)(gradients, moments, params)
        params = jax.tree.map(np.add, params, steps)
        state, metrics = algorithm.step(KEY, corpus(), state, iteration)
        logged = to_numbers(metrics)
        expected = float(loss), float(jax.jit(optax.tree.norm)(gradients))
        assert (logged["loss"], logged["grad_norm"]) == pytest.approx(expected, 1e-5)
    assert_trees_close(state.weights.params, params, 2e-5)


@jax.jit
@jax.value_and_grad
def _loss_and_gradient(params, frozen, batch):
    model = frozen.replace(params=params)
    logits = model.logits(model.hidden_of_documents(batch.inputs, batch.segment_ids))
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch.targets).mean()


def test_passes_are_the_fewest_that_fit_and_that_the_mesh_divides():
    for count, most, shards in np.random.default_rng(0).integers(1, [40, 20, 5], (200, 3)):
        size, room = passes.pass_size(count, most, shards), max(most // shards, 1) * shards
        assert size % shards == 0 and size <= room
        assert math.ceil(count / size) == math.ceil(count / room)
        assert size == shards or math.ceil(count / (size - shards)) > math.ceil(count / size)


def test_no_array_of_a_pass_has_a_logit_for_every_token_and_word():
    model = llm.Decoder(params={}, architecture=SMALL_MODEL.replace(vocab_size=32_000))
    params = jax.eval_shape(lambda: llm.Decoder.create(KEY, model.architecture).params)
    [batch] = SMALL._batch(corpus(), np.zeros(2, np.uint32), 0)
    text = passes.add_gradient.lower(params, params, model, batch, 1.0).as_text()
    assert "32000x16x" in text and "x32000xf32" not in text


def test_the_papers_rate_rises_and_then_falls_as_a_cosine():
    recipe = paper_recipe("pgdn")
    each = recipe.steps_per_iteration
    expected = optax.warmup_cosine_decay_schedule(0, 4e-4, 5e8 / each, TOKENS / each, 4e-5)
    # The warm-up counts an iteration's own tokens, so that the first one learns too.
    for iteration, count in ((0, 1), (500, 501), (954, 954), (15_000, 15_000), (40_000, 40_000)):
        rate = recipe.optimizer_at(iteration).learning_rate
        assert float(rate) == pytest.approx(float(expected(count)), rel=1e-4)


@pytest.mark.parametrize(("mixer", "millions"), [("dn", 342), ("pgdn", 342), ("pkda", 355)])
def test_the_papers_recipe_has_its_count_of_weights(mixer, millions):
    """It gives 340M, and 355M for KDA."""
    assert paper_recipe(mixer).architecture.num_parameters / 1e6 == pytest.approx(millions, abs=1)


def test_what_cannot_train_is_refused_by_name(tmp_path):
    refusals = {
        "Corpus is too short: it has 530 tokens": SMALL.replace(sequence_length=600),
        "needs causal=True": SMALL.replace(architecture=SMALL_MODEL.replace(causal=False)),
        "sequence_length=9999 is more than": llm.Pretrain(model=LLAMA, sequence_length=9999),
        "vocab_size=999 needs a": SMALL.replace(architecture=SMALL_MODEL.replace(vocab_size=999)),
        "needs 64 devices": SMALL.replace(mesh=(64, 1)),
    }
    for message, algorithm in refusals.items():
        with pytest.raises(ConfigError, match=message):
            algorithm.check(corpus())
    with pytest.raises(ConfigError, match="trains on a corpus"):
        SMALL.check(jaxrl.envs.make("Arithmetic"))
    with pytest.raises(ConfigError, match="warms up over ramp_steps"):
        llm.Pretrain(learning_rate_schedule="warmup_cosine")
    with pytest.raises(ConfigError, match="has its own tokenizer"):
        llm.Pretrain(model=LLAMA, tokenizer=LLAMA)
    with pytest.raises(jaxrl.StorageError, match=r"has no tokenizer\.json"):
        train(SMALL.replace(tokenizer=str(tmp_path)))
    shutil.copy(f"{LLAMA}/tokenizer.json", tmp_path)
    with pytest.raises(ConfigError, match=r"names no end token.*tokenizer_config\.json"):
        train(SMALL.replace(tokenizer=str(tmp_path)))


def test_a_window_that_cannot_fit_is_refused_with_the_longest_that_does():
    algorithm = SMALL.replace(sequence_length=4096)
    with hardware.limiting_memory(5_000_000):
        with pytest.raises(ConfigError, match=r"It fits with sequence_length=\d+") as refusal:
            algorithm.check(corpus())
        longest = int(str(refusal.value).partition("sequence_length=")[2].rstrip("."))
        fits = [algorithm.replace(sequence_length=longest + x).plan().fits for x in (0, 1)]
    assert fits == [True, False]


def test_an_accelerators_preset_is_larger_and_in_bfloat16():
    small, large = (preset("pretrain", "Corpus", hardware=x) for x in ("cpu", "accelerator"))
    assert small.algorithm == llm.Pretrain() and small.steps == 300 * 4096
    assert large.algorithm.dtype == "bfloat16"
    assert large.algorithm.architecture.num_parameters > 25e6


@cpu_only
def test_a_run_resumes_exactly_and_seeds_and_rates_share_its_programs(tmp_path):
    fixed = SMALL.replace(ramp_steps=128, decay_steps=256)
    unbroken = train(fixed, workdir=tmp_path / "unbroken")
    with mock.patch.object(passes, "scores_of", side_effect=AssertionError("It is traced again.")):
        for iterations in (2, 4):
            resumed = train(fixed, workdir=tmp_path / "resumed", iterations=iterations)
        swept = train(fixed, seeds=[0, 1], sweep={"learning_rate": [3e-3, 0]})
    assert resumed.metrics == unbroken.metrics
    assert_trees_equal(saved_arrays(resumed.workdir), saved_arrays(unbroken.workdir))
    assert_trees_equal(swept.policy(0), unbroken.policy())
    assert len({run.final["eval/loss"] for run in swept.runs}) == 4
    assert {(run.steps, run.final["eval/tokens"]) for run in swept.runs} == {(256, 76)}


@pytest.mark.slow(optimized=False)
def test_the_command_line_keeps_the_best_scores_it_and_goes_on_from_its_model(tmp_path, capsys):
    for name, documents in {"train": TRAIN, "held": HELD_OUT}.items():
        rows = (json.dumps({"text": x}) + "\n" for x in documents)
        (tmp_path / f"{name}.jsonl").write_text("".join(rows))
    data = f"--data={tmp_path}/train.jsonl", f"--set=held_out_path={tmp_path}/held.jsonl"
    run, budget = tmp_path / "run", ("--iterations=4", "--set=eval_bytes=30")
    assert cli.run(["train", *FLAGS, *data, *budget, "--keep_best", f"--workdir={run}"]) == 0
    result = jaxrl.load_result(run)

    def scored(*flags):
        capsys.readouterr()
        assert cli.run(["eval", str(run), "--json", *flags]) == 0
        return json.loads(capsys.readouterr().out)["eval/loss"]

    whole = losses_alone(result.policy(), HELD_OUT, 16)
    rest = losses_alone(result.policy(best=True), HELD_OUT, 16, first=32)
    found = scored(), scored("--episodes=2"), scored("--best"), result.runs[0].best["eval/loss"]
    assert found == pytest.approx(
        [x.mean() for x in (whole, np.r_[whole[:16], whole[32:48]], rest, rest[:30])], 1e-5
    )
    assert "tokens" in jaxrl.report(run, tmp_path / "report.html").read_text()

    more = llm.Pretrain(model=str(run / "models/run_0"), sequence_length=16, eval_bytes=30)
    more, final = train(more.replace(batch_size=4)), result.runs[0].final
    assert more.curve("eval/loss")[1][0] == pytest.approx(final["eval/loss"])
    assert more.runs[0].final["loss"] < final["loss"]


@pytest.mark.slow(optimized=False)
def test_a_run_follows_its_tokenizers_content_and_not_its_place(tmp_path):
    first, run = shutil.copytree(LLAMA, tmp_path / "first"), tmp_path / "run"
    policy = train(SMALL.replace(tokenizer=str(first)), workdir=run).policy()
    assert len(policy.params["embedding"]) == llm.load_tokenizer(LLAMA).vocab_size
    assert llm.load_tokenizer(run / "models/run_0").encode("a")[0] == policy.tokenizer.start_token
    moved = SMALL.replace(tokenizer=str(first.rename(tmp_path / "moved")))
    assert train(moved, workdir=run, iterations=5).runs[0].steps == 5 * 64
    edit_json(tmp_path / "moved/tokenizer.json", normalizer={"type": "Lowercase"})
    with pytest.raises(ConfigError, match=r"has another tokenizer\.json"):
        train(moved, workdir=run, iterations=6)


@pytest.mark.slow(optimized=False)
def test_a_sweep_over_mixers_gives_each_the_same_windows():
    with mock.patch.object(passes, "gradient", wraps=passes.gradient) as spy:
        result = train(sweep={"architecture.mixer": ["attention", "pdn"]}, iterations=1)
    batches = [x.args[2] for x in spy.call_args_list if isinstance(x.args[2][0].mask, np.ndarray)]
    assert_trees_equal(*batches)
    assert [result.policy(x).architecture.mixer for x in (0, 1)] == ["attention", "pdn"]
