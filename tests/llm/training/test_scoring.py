"""What `jaxrl eval` scores a run's policy on."""

import types

import pytest

import jaxrl
from jaxrl import llm
from jaxrl.core.config import describe
from jaxrl.core.family import EvalRequest
from jaxrl.llm.methods.dco import consistency
from jaxrl.llm.training import scoring
from tests.llm.helpers import LETTERS

TASK = llm.TextTask(
    [row | {"retention": index < 3} for index, row in enumerate(LETTERS[:10])], LETTERS[10:]
)
POLICY = llm.LanguagePolicy(
    params={}, architecture=None, tokenizer_files=(), dtype="float32", chat=None, base=None
)


def request_of(algorithm, **swept):
    options = describe(algorithm) | swept
    return EvalRequest(episodes=7, seed=0, deterministic=True, metric="x", options=options)


def test_each_method_chooses_its_own_examples_and_options(monkeypatch):
    def asked(algorithm, **swept):
        return algorithm.score_saved(POLICY, TASK, request_of(algorithm, **swept)).metrics

    def noting(policy, task, **options):
        return options | {"task": task}

    def scoring_model(policy, task, **options):
        numbers = noting(policy, task, **options)
        return types.SimpleNamespace(numbers=lambda: numbers, extent=str)

    monkeypatch.setattr(scoring, "score_model", scoring_model)
    monkeypatch.setattr(consistency, "measure_consistency", noting)
    plain = asked(llm.GRPO(eval_max_new_tokens=5))
    assert (plain["task"], plain["examples"], plain["max_new_tokens"]) == (TASK, 7, 5)
    assert len(asked(llm.TMS())["task"].train) == 7
    packs = asked(llm.GRPO(prompts=llm.Packing(size=3)))["task"].held_out
    assert [len(pack.fields["problems"]) for pack in packs] == [1] * 10
    assert asked(llm.DCO(ranking="mean"))["ranking"] == "mean"
    denoising = llm.Denoising(decoding=llm.Unmasking(order="random"))
    unmasking = asked(denoising, **{"decoding.steps": 2})["unmasking"]
    assert unmasking == llm.Unmasking(order="random", steps=2)


def test_an_attack_is_not_scored():
    with pytest.raises(jaxrl.ConfigError, match="saves only its generator"):
        llm.LeakAttack.plan_eval(request_of(llm.LeakAttack()))
