import re

from tests.helpers import run_python

TESTS = """
import pytest
from tests import slicing

@pytest.fixture(autouse=True)
def a_minute():
    slicing._STARTED -= 60

@pytest.mark.parametrize("number", range(20))
def test_alone(number): ...

class TestTogether:
    def test_first(self): ...
    def test_second(self): ...
"""


def test_a_seed_fixes_the_order_and_the_minutes_end_it(tmp_path):
    (tmp_path / "test_many.py").write_text(TESTS)

    def ran(seed, minutes):
        flags = "-v", "-ptests.slicing", "-pxdist.plugin", f"--slice={seed}", f"--minutes={minutes}"
        alone = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
        output = run_python("-m", "pytest", *flags, cwd=tmp_path, env=alone)
        assert f"--slice={seed}" in output
        return re.findall(r"::(\S+) PASSED", output)

    whole = ran("a", 99)
    assert len(set(whole)) == 22 and ran("a", 5) == whole[:5] != ran("b", 5)
    assert whole[whole.index("TestTogether::test_first") + 1] == "TestTogether::test_second"
