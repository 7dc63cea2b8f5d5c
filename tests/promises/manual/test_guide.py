"""The guide to your own algorithm is short, and the conformance suite catches a broken copy."""

import re

import pytest

import jaxrl
from tests.helpers import start_python
from tests.promises.manual import manuals, reader

PAGE = next(x for x in manuals.PAGES.values() if "reinforce.py" in {one.file for one in x})
FILES = {example.file: example.text for example in PAGE if example.file}
METHOD = FILES["reinforce.py"]


def test_it_is_short_and_uses_only_public_names():
    assert METHOD.count("\n") < 100
    for module in (jaxrl, jaxrl.extend):
        used = re.findall(rf"\b{module.__name__.split('.')[-1]}\.(\w+)", "".join(FILES.values()))
        assert used and set(used) <= set(module.__all__)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("old", "new", "failing"),
    [
        ('step size.", minimum=0', 'step size."', "refuses_nonsense"),
        ("-self.learning_rate,", "-0.01,", "rate_zero"),
    ],
)
def test_a_broken_copy_fails_the_suite(old, new, failing, folder):
    reader.save_files(PAGE)
    (folder / "reinforce.py").write_text(METHOD.replace(old, new), encoding="utf-8")
    output, _ = start_python("-m", "pytest", "-k", failing).communicate()
    assert " 1 failed" in output, output
