"""Which runs of GRPO and DPO have nothing to learn from."""

import pytest

import jaxrl
from jaxrl import llm
from jaxrl.core.evidence import Evidence
from jaxrl.experiments import cli
from jaxrl.llm.training import signal
from tests.llm.helpers import CHECKPOINTS, LETTERS, SMALL_MODEL

ANSWERS = llm.TextTask(LETTERS, exact=False)
OWN = llm.TextTask(LETTERS, reward=lambda reply, example: 3)
FLAT = {"grad_norm": 0, "entropy": 1, "reward": 0, "equal_rewards": 1, "truncated": 0}
LUCKY = {"grad_norm": 0.1, "reward": 0.01, "equal_rewards": 0.92}
WITH_KL = llm.GRPO(loss=llm.ClippedLoss(kl_weight=0.1))
PMD = llm.GRPO(loss=llm.PMDLoss(), advantage=llm.GroupAdvantage(standardize=False))


class WithEntropyBonus(llm.ClippedLoss):
    pass


def verdict(task, changes, iterations=16, grpo=None, recent=None):
    def named(means):
        return {x if x in signal.METRICS else f"train/{x}": y for x, y in (FLAT | means).items()}

    counts = {"train/equal_rewards": 8 * iterations, "train/truncated": 64 * iterations}
    evidence = Evidence(
        iterations=iterations,
        whole=named(changes),
        counts=counts,
        recent=named(changes if recent is None else recent),
    )
    found = (grpo or llm.GRPO()).no_signal(task, evidence)
    return (
        found and ("stops: " if found.is_certain and found.may_stop else "warns: ") + found.reason
    )


@pytest.mark.parametrize(
    ("task", "means", "options", "remedy"),
    [
        (ANSWERS, {"truncated": 0.98}, {"iterations": 8}, "Raise max_new_tokens"),
        (ANSWERS, LUCKY | {"truncated": 0.98}, {}, "Raise max_new_tokens"),
        (OWN, {"truncated": 0.98}, {}, "Raise max_new_tokens"),
        (ANSWERS, {}, {}, "answer_column"),
        (llm.TextTask(LETTERS), {"truncated": 1}, {}, "after SFT"),
        (OWN, {"reward": 3}, {}, "must depend on the completion"),
        (ANSWERS, {"reward": 0.5, "entropy": 0}, {}, "sampling.temperature"),
        (OWN, {"invalid": 1}, {}, "as actions"),
        (ANSWERS, {"grad_norm": 1e-7}, {"grpo": PMD}, "the lowest"),
        (ANSWERS, LUCKY, {"recent": {}, "iterations": 64}, "Since iteration 32"),
    ],
)
def test_it_stops_and_names_the_remedy(task, means, options, remedy):
    found = verdict(task, means, **options)
    assert found.startswith("stops") and remedy in found


@pytest.mark.parametrize(
    ("task", "means", "options"),
    [
        (ANSWERS, {"reward": 1}, {}),
        (ANSWERS, LUCKY, {}),
        (ANSWERS, LUCKY, {"recent": {}}),
        (OWN, LUCKY | {"truncated": 1, "equal_rewards": 0.1}, {}),
        (ANSWERS, LUCKY | {"truncated": 1, "reward": 0.3}, {}),
        (OWN, LUCKY, {"recent": {"reward": 3}, "iterations": 1024}),
        (ANSWERS, LUCKY, {"recent": {"reward": 0.8}, "iterations": 1024}),
        (ANSWERS, {"grad_norm": 0.1, "truncated": 1}, {"grpo": llm.GRPO(loss=WithEntropyBonus())}),
    ],
)
def test_it_leaves_alone_what_has_learnt_or_can(task, means, options):
    assert verdict(task, means, **options) is None


def test_little_evidence_and_a_loss_with_another_term_only_warn():
    assert verdict(ANSWERS, {}, iterations=8).startswith("warns")
    assert verdict(ANSWERS, {"truncated": 1}, grpo=WITH_KL).startswith("warns")
    assert verdict(OWN, LUCKY | {"truncated": 1}).startswith("warns")
    assert verdict(ANSWERS, {}, grpo=WITH_KL).startswith("warns")


def test_pairs_with_equal_sides_are_counted_and_refused_if_they_are_all(caplog):
    same = [row | {"rejected": row["chosen"]} for row in LETTERS]
    with pytest.raises(jaxrl.ConfigError, match="chosen and rejected are the same"):
        llm.DPO().check(llm.TextTask(same))
    llm.DPO().check(llm.TextTask([*same[:3], *LETTERS[3:10]], LETTERS[10:]))
    assert "3 of 10 training pairs" in caplog.text


@pytest.mark.slow
def test_a_compiled_sweep_that_is_never_right_stops():
    task = llm.TextTask([row | {"answer": "xyz"} for row in LETTERS])
    with pytest.raises(jaxrl.NoSignalError, match="first 128 groups") as caught:
        jaxrl.train(llm.GRPO(architecture=SMALL_MODEL), task, iterations=100, seeds=[0, 1])
    runs = caught.value.jaxrl_result.runs
    assert [(run.status, run.steps) for run in runs] == [("no_signal", 1024)] * 2


@pytest.mark.slow
def test_a_cap_too_short_fails_the_command_and_loses_nothing(tmp_path, capsys):
    (tmp_path / "a.csv").write_text(
        "prompt,answer\n" + "".join(f"{x}?,9{x}07\n" for x in range(20))
    )
    command = ["train", f"--workdir={tmp_path}/run", "--compilation_cache="]
    first = ["--algo=grpo", f"--data={tmp_path}/a.csv", f"--model={CHECKPOINTS / 'llama'}"]
    first += ["--iterations=10", "--eval_every=5", "--set=max_new_tokens=2", "--set=batch_size=2"]
    assert cli.run([*command, *first, "--set=group_size=8"]) == 1
    assert "Raise max_new_tokens" in capsys.readouterr().err
    (run,) = jaxrl.load_result(tmp_path / "run").runs
    assert (run.status, run.steps, run.final["eval/accuracy"]) == ("no_signal", 128, 0)
    assert (tmp_path / "run/models/run_0/config.json").exists()
    assert cli.run([*command, "--allow_no_signal"]) == 0
    (run,) = jaxrl.load_result(tmp_path / "run").runs
    assert (run.status, run.steps) == ("ok", 160) and "cut off" in run.warnings[0]
