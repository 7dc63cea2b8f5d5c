"""The manual's examples give the results that it states."""

import re
import runpy

import numpy as np
import pytest

from tests.docs.pages import page


def examples(name):
    return re.findall(r"```python\n(import .*?)```", page(name), re.DOTALL)


@pytest.mark.parametrize(("index", "at_least"), [(0, -15), (1, -2)])
@pytest.mark.slow
def test_the_examples_of_own_environments_learn(index, at_least, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = _run(examples("docs/guides/environments.md")[index], tmp_path)
    _, returns = namespace["result"].curve()
    assert returns[0] < at_least < returns[-1]


@pytest.mark.slow
def test_the_example_of_an_own_game_is_short_and_learns(tmp_path):
    (source,) = examples("docs/guides/mean_field.md")
    _, scores = _run(source, tmp_path)["result"].curve("eval/exploitability")
    assert source.count("\n") <= 40 and scores[-1] < scores[0] / 5


@pytest.mark.slow
def test_the_example_of_an_own_mdp_has_the_values_in_its_comments(tmp_path):
    found = _run(*examples("docs/methods/cvar.md"), tmp_path)
    assert found["lower"] <= 1 <= found["upper"] < found["lower"] + 0.03 and found["score"] == 1
    assert found["solution"].bounds(1) == pytest.approx((1.55, 1.55), abs=0.01)


@pytest.mark.slow
def test_the_example_of_a_delta_layer_decodes_what_it_would_have_output(tmp_path):
    found = _run(*examples("docs/methods/delta_rule.md"), tmp_path)
    np.testing.assert_allclose(found["last"], found["outputs"][:, 99:], rtol=1e-3, atol=1e-6)


@pytest.mark.slow
def test_the_example_of_an_own_part_trains_by_it(tmp_path):
    result = _run(*examples("docs/methods/grpo.md"), tmp_path)["result"]
    assert all(result.curve("train/length", run)[1][-1] < 2 for run in range(2))
    assert result.curve("train/length")[1][0] > 7


def _run(source, folder):
    (folder / "example.py").write_text(source, encoding="utf-8")
    return runpy.run_path(str(folder / "example.py"))
