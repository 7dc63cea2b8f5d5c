import json
import sys
import time

import pytest

from tests import accelerator
from tests.accelerator import Job
from tests.helpers import ROOT, read_json, run_python

MEASURE = "import sys; open(sys.argv[1].removeprefix('--out='), 'w').write('[7]')"


def test_it_keeps_to_its_time_and_the_next_call_does_what_is_left(tmp_path):
    path, jobs = tmp_path / "results.json", [
        Job("good", ["-c", "import time; print(time.time())"]),
        Job("bad", ["-c", "1 / 0"]),
        Job("endless", ["-c", "import time; time.sleep(99)"]),
        Job("bench", ["-c", MEASURE], is_benchmark=True),
    ]  # fmt: skip
    began, statuses = time.monotonic(), accelerator.run_all(jobs, path, 8, 3)
    assert list(statuses.values()) == ["passed", "failed", "out of time", "passed"]
    first = read_json(path)
    assert time.monotonic() - began < 60 and first["bench"]["measured"] == [7]
    assert "ZeroDivisionError" in first["bad"]["output"]
    jobs[2] = Job("endless", ["-c", "pass"])
    assert accelerator.run_all(jobs, path, 60, 3)["endless"] == "passed"
    assert json.loads(path.read_text())["good"] == first["good"]


def test_only_kernels_that_run_on_the_device_are_checked():
    """On a T4, the tests of `pallas_gpu` would pass on the XLA form."""

    def checked(*kernels):
        names = [job.name for job in accelerator.jobs_for("gpu", False, kernels)]
        return names[: names.index("delta_xla")]

    assert checked() == []
    assert checked("pallas_gpu") == ["kernels", "kernels_bfloat16"]
    assert checked("pallas_gpu", "pallas_mosaic_gpu")[2:] == ["kernels_mosaic"]


@pytest.mark.parametrize("peers", [True, False])
def test_an_installed_fla_is_the_peer(peers, tmp_path, monkeypatch):
    (tmp_path / "fla.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    jobs = accelerator.jobs_for("gpu", peers, [])
    given = [job.name for job in jobs if f"--peer_python=fla={sys.executable}" in job.arguments]
    assert given == ["bench_delta_rule"] * peers


@pytest.mark.slow
def test_every_check_selects_some_tests():
    kernels = {"gpu": ["pallas_gpu", "pallas_mosaic_gpu"], "tpu": ["pallas_tpu"]}
    jobs = {(*job.arguments,) for x in kernels for job in accelerator.jobs_for(x, True, kernels[x])}
    for arguments in (x for x in jobs if "pytest" in x):
        assert "::" in run_python(*arguments, "--collect-only", cwd=ROOT)
