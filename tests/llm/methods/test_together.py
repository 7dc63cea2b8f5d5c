import itertools

import pytest

import jaxrl
from jaxrl import envs, llm
from jaxrl.experiments import preset
from jaxrl.experiments.presets import ALGORITHMS, default_algorithm as combined
from tests.helpers import assert_trees_equal
from tests.llm.helpers import LETTERS
from tests.llm.methods.cases import PLAIN, TURNS, Poison, small, task_of


def test_any_two_methods_give_one_algorithm_in_either_order_or_a_reason():
    allowed, methods = set(), [name for name, entry in ALGORITHMS.items() if entry.load().host]
    for pair in itertools.combinations(methods, 2):
        try:
            grpo = combined("+".join(pair))
        except jaxrl.ConfigError:
            continue
        assert grpo == combined("+".join(pair[::-1])) == combined(grpo.label)
        allowed.add(grpo.label)
    assert {
        "dopr+pmd_mean",
        "bcr+v0",
        "tsrl+agreement_penalty",
        "gas+multi_turn",
        "dopr+copro",
    } < allowed
    assert preset("dopr+pmd_mean", "Sorting").algorithm.num_epochs == 4


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("pmd_mean+pmd_part", "both replace GRPO's advantage"),
        ("gas+dopr", "gas and dopr both replace GRPO's scheduler"),
        ("bcr+tsrl", "both replace GRPO's reward"),
        ("dopr+multi_turn", "cannot play several turns"),
        ("dopr+curriculum", "both choose prompts"),
        ("v0+copro", "needs groups of one size"),
        ("tsrl+multi_turn", "compares whole completions"),
        ("bcr+agreement_penalty", "cannot be packed"),
        ("step_advantage", "need multi_turn"),
        ("dopr+pmd", "Did you mean pmd_"),
    ],
)
def test_a_combination_that_makes_no_sense_is_refused_with_the_reason(name, reason):
    with pytest.raises(jaxrl.ConfigError, match=reason):
        preset(name, "Sorting")


@pytest.mark.parametrize(
    ("name", "changes", "reason"),
    [
        ("dopr", {"num_minibatches": 2}, "cannot make 2 minibatches"),
        ("agreement_penalty", {"advantage": llm.GroupAdvantage()}, "standardize=False"),
        ("agreement_penalty", {"loss": llm.ClippedLoss()}, "averaging=constant"),
        ("agreement_penalty", {"sampling": llm.Sampling(top_p=0.9)}, "no top_k or top_p"),
        ("copro", {"advantage": llm.GroupAdvantage()}, "weights of 0 or more"),
        ("v0", {"scheduler": llm.Allocation(min_rollouts=9)}, "between min_rollouts"),
    ],
)
def test_an_option_that_undoes_a_method_is_refused(name, changes, reason):
    with pytest.raises(jaxrl.ConfigError, match=reason):
        combined(name).replace(**changes)


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("dopr", "there are only 6"),
        ("sampo", "has a single turn"),
        ("gas", "two or more levels"),
        ("tsrl", "In example 0: there must be 1 to 256 anchors"),
        ("copro", "has one objective"),
        ("agreement_penalty", "needs reward.detector"),
    ],
)
def test_a_task_that_lacks_what_a_method_reads_is_refused_before_training(name, reason, tmp_path):
    with pytest.raises(jaxrl.ConfigError, match=reason):
        jaxrl.train(
            combined(name), llm.TextTask(LETTERS[:6], LETTERS[6:]), steps=1, workdir=tmp_path / "a"
        )
    assert not any(tmp_path.iterdir())


def test_plain_grpo_refuses_turns_and_bcr_refuses_packs():
    with pytest.raises(jaxrl.ConfigError, match=r"has several turns\. Use sampo"):
        llm.GRPO().check(TURNS)
    with pytest.raises(jaxrl.ConfigError, match="packed already"):
        combined("bcr").check(envs.make("Sorting", packs=(2,), train_size=9, held_out_size=9))


@pytest.mark.slow(optimized=False)
@pytest.mark.parametrize(
    "name", ["dopr+pmd_mean", "tsrl+pmd_mean", "bcr+v0", "gas+multi_turn+sequence_clip"]
)
def test_a_combination_learns_and_resumes_to_the_same_bits_from_python(name, tmp_path):
    grpo = small(name).replace(learning_rate=1e-2)
    whole = jaxrl.train(grpo, task_of(grpo), iterations=160, eval_every=10)
    for iterations in (80, 160):
        resumed = jaxrl.train(
            grpo, task_of(grpo), iterations=iterations, eval_every=10, workdir=tmp_path
        )
    assert_trees_equal(resumed.policy(), whole.policy())
    rewards = whole.curve("train/reward")[1]
    assert rewards[-1] > 1.2 * rewards[0] > 0 and whole.config["algorithm"]["name"] == name


@pytest.mark.slow(optimized=False)
def test_a_judge_that_keeps_failing_stops_the_run_and_says_why(monkeypatch, caplog):
    monkeypatch.setattr(Poison, "_always", "text")
    with pytest.raises(jaxrl.DivergedError, match="nonfinite/judgments"):
        jaxrl.train(
            small("tsrl+pmd_mean").replace(learning_rate=1e-2), PLAIN, iterations=50, eval_every=50
        )
    assert "The judge raised TypeError" in caplog.text
