"""Files of models' scores, and the report that pairs them."""

import dataclasses
import json
from pathlib import Path

import pytest

import jaxrl
from jaxrl.experiments import cli
from jaxrl.reporting.model_scores import ScoredPrompt

HOSTILE = "<script>x</script> | $5 & \\input{a} \ud800"


def scores(marks, name="model", order=1, **changes):
    prompts = [
        ScoredPrompt(
            id=f"id {k}",
            group=f"group {k}",
            origin=f"line {k} of a.csv",
            prompt=f"Question {k} {HOSTILE}",
            answers=["yes"],
            is_trained_on=k == 0,
            replies=[f"{name} says {mark} {HOSTILE}" for mark in own],
            scores={"accuracy": list(own), "reward": list(own)},
        )
        for k, own in enumerate(marks)
    ]
    settings = {"num_samples": len(marks[0]), "temperature": 1.0, "max_new_tokens": 8, "seed": 0}
    found = jaxrl.ModelScores(
        model={"name": name},
        task={"name": "examples of a.csv", "examples": len(marks)},
        reward={"reward": None},
        settings=settings,
        ranges={"accuracy": [0, 1], "reward": [0, 1]},
        metrics={},
        prompts=prompts[::order],
    )
    return dataclasses.replace(found, **changes)


BEFORE = scores([[1]] * 50 + [[0]] * 50, "before")
AFTER = scores([[0]] + [[1]] * 61 + [[0]] * 38, "after", order=-1)


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_pairing_finds_a_difference_that_two_intervals_hide():
    first, second = (x.estimates()["accuracy"] for x in (BEFORE, AFTER))
    difference = jaxrl.paired_differences(BEFORE, AFTER)["accuracy"]
    assert first.high > second.low
    assert difference.value == pytest.approx(0.11) and 0.02 < difference.low < 0.045


def test_pass_at_k_is_given_only_for_scores_that_are_right_or_wrong():
    found = scores([[1, 0, 0, 0], [0, 0, 0, 0]])
    assert {k: x.value for k, x in found.estimates().items()} == {
        "accuracy": 1 / 8,
        "pass@1": 1 / 8,
        "pass@2": 1 / 4,
        "pass@4": 1 / 2,
    }
    assert found.pass_at(3).value == 3 / 8
    with pytest.raises(jaxrl.ConfigError, match="k=5"):
        found.pass_at(5)
    assert "There is no pass@k" in str(scores([[0.5, 1]]))


def test_the_command_writes_tables_and_a_page_in_which_text_stays_text():
    BEFORE.save("before.json"), AFTER.save("after.json")
    assert jaxrl.load_scores("after.json") == [AFTER]
    for suffix in ("html", "md", "tex"):
        line = ["report", "before.json", "after.json", f"--out=r.{suffix}", "--label=after=<b>50%_"]
        assert cli.run(line) == 0
    page, markdown, latex = (Path(f"r.{x}").read_text() for x in ("html", "md", "tex"))
    assert "<script>" not in page and "<b>" not in page + markdown
    assert "Question 50 &lt;script&gt;" in page and "after says 0 &lt;script&gt;" in page
    assert "Question 1 " not in page
    assert "| before | 0.500 (0.398 to 0.602) |" in markdown
    assert "| &lt;b&gt;50%\\_ \N{MINUS SIGN} before | +0.110 (+0.0" in markdown
    assert r"50\%\_ \ensuremath{-} before & +0.110" in latex
    assert "on 12 examples, lower on 1 and equal on 87" in markdown
    assert "over prompts" in latex and "trained on 1 of these 100" in latex


def test_order_chooses_the_model_that_the_others_are_compared_with():
    table = jaxrl.report([BEFORE, AFTER], "r.md", order=["after"]).read_text()
    assert "| before \N{MINUS SIGN} after | \N{MINUS SIGN}0.110" in table


def test_other_prompts_or_rewards_are_refused_and_other_settings_flagged(caplog):
    def report(**changes):
        return jaxrl.report([BEFORE, dataclasses.replace(AFTER, **changes)], "r.md").read_text()

    with pytest.raises(jaxrl.ConfigError, match=r"99 in common\. before has line 99 of a\.csv"):
        report(prompts=AFTER.prompts[1:])
    relabelled = dataclasses.replace(AFTER.prompts[0], id="other")
    with pytest.raises(jaxrl.ConfigError, match="other answers"):
        report(prompts=[relabelled, *AFTER.prompts[1:]])
    with pytest.raises(jaxrl.ConfigError, match="rewards differ: reward is None and 'mine'"):
        report(reward={"reward": "mine"})
    assert "‡" not in report(settings=AFTER.settings | {"seed": 1})
    flagged = report(settings=AFTER.settings | {"temperature": 0.0})
    assert "after \N{MINUS SIGN} before ‡" in flagged and "temperature is 1.0 and 0.0" in flagged


def test_nothing_is_overwritten_by_accident():
    BEFORE.save("a.json")
    with pytest.raises(jaxrl.ConfigError, match="exists"):
        AFTER.save("a.json")
    assert jaxrl.load_scores(AFTER.save("a.json", overwrite=True)) == [AFTER]
    Path("data.json").write_text("[]")
    with pytest.raises(jaxrl.ConfigError, match="only a file of scores"):
        AFTER.save("data.json", overwrite=True)
    assert Path("data.json").read_text() == "[]"


def test_a_damaged_file_and_a_mix_with_runs_are_refused():
    document = json.loads(BEFORE.save("a.json").read_text())
    with pytest.raises(jaxrl.ConfigError, match="not on both"):
        jaxrl.report(["a.json", "runs/a"])
    del document["models"][0]["prompts"][3]["scores"]["reward"]
    Path("a.json").write_text(json.dumps(document))
    with pytest.raises(jaxrl.StorageError, match="damaged"):
        jaxrl.report("a.json")
