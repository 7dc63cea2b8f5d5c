"""The guide to your own algorithm works as it is printed."""

import json
import re
import shlex

import numpy as np
import pytest

import jaxrl
from tests.helpers import ROOT, run_python, start_python

PAGE = (ROOT / "docs/own_algorithm.md").read_text(encoding="utf-8")
METHOD, SUITE = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "reinforce.py").write_text(METHOD, encoding="utf-8")
    (tmp_path / "test_reinforce.py").write_text(SUITE, encoding="utf-8")
    return tmp_path


def test_it_is_short_and_uses_only_public_names():
    assert METHOD.count("\n") < 100
    for module in (jaxrl, jaxrl.extend):
        used = re.findall(rf"\b{module.__name__.split('.')[-1]}\.(\w+)", METHOD + SUITE)
        assert used and set(used) <= set(module.__all__)


@pytest.mark.slow
def test_its_commands_learn_report_and_export(folder):
    train, *others = re.search(r"```bash\n(.*?)```", PAGE, re.DOTALL)[1].splitlines()
    export = "jaxrl export runs/mine --algo=reinforce.py:Reinforce --run=1"
    for line in (train, *others, export):
        run_python("-m", *shlex.split(line), cwd=folder)
    result = jaxrl.load_result(folder / "runs/mine")
    first, last = np.median([result.curve(run=run)[1][[0, -1]] for run in (1, 3, 5, 7)], axis=0)
    assert first < 20 and last > 450 and "learning_rate=0.03" in (folder / "mine.html").read_text()
    script = """
import json, pathlib, sys, jax, numpy as np
sys.modules["jaxrl"] = None
policy = jax.export.deserialize(bytearray(pathlib.Path("policy.stablehlo").read_bytes()))
print(json.dumps(policy.call(np.float32([[0, 0, -0.1, -1], [0, 0, 0.1, 1]])).tolist()))
"""
    assert json.loads(run_python("-c", script, cwd=folder)) == [0, 1]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("old", "new", "failing"),
    [
        ("", "", None),
        ('step size.", minimum=0', 'step size."', "refuses_nonsense"),
        ("-self.learning_rate,", "-0.01,", "rate_zero"),
    ],
)
def test_it_passes_the_suite_and_a_broken_copy_does_not(old, new, failing, folder):
    (folder / "reinforce.py").write_text(METHOD.replace(old, new), encoding="utf-8")
    output, _ = start_python("-m", "pytest", "-k", failing or "test", cwd=folder).communicate()
    assert (" 1 failed" if failing else "= 11 passed") in output, output
