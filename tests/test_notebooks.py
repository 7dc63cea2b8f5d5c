"""Each notebook installs jaxrl into an environment of its own, and runs there."""

import json
import os
import site
import subprocess
import sys

import nbclient
import nbformat
import pytest

from tests.helpers import ROOT

FOLDER = ROOT / "experiments/notebooks"
# What each must have computed by its end.
CLAIMS = {
    "seed_sweep": "scores.groupby('learning_rate')['eval/return'].mean()[1e-3] > 900"
    " and video.total_reward > 450",
    "quadruped": "(x := result.curve('eval/mean/velocity_error')[1])[-1] < x[0] / 2"
    " and difference < 1e-5",
    "mean_field_game": "(x := result.curve('eval/exploitability')[1])[-1] < x[0] / 4",
    "cvar": "(abs(table['sampled CVaR'] - table['lower bound']) < 0.2).all()"
    " and abs(result.runs[0].final['eval/cvar'] - table['lower bound'][1]) < 0.4",
    "delta_rule": "errors.preconditioned.iloc[-1] < errors.plain.iloc[-1] < errors.plain[0] / 10"
    " and table['relative error'].max() < 1e-4 and abs(last - whole[:, 99:]).max() < 1e-5",
    "grpo": "(x := result.to_frame().groupby('step')['eval/accuracy'].mean()).iloc[-1]"
    " > x[0] + 0.1",
}
WITH_VIDEOS = ("seed_sweep", "quadruped")


def test_every_notebook_begins_by_installing_from_its_source_and_stores_no_output():
    assert {path.stem for path in FOLDER.glob("*.ipynb")} == CLAIMS.keys()
    for name in CLAIMS:
        nbformat.validate(notebook := nbformat.read(FOLDER / f"{name}.ipynb", 4))
        assert ' @ {SOURCE}"' in notebook.cells[0].source.splitlines()[-1]
        assert not any(cell.get("outputs") for cell in notebook.cells)


@pytest.fixture(scope="module")
def kernel_home(tmp_path_factory):
    """An environment that sees this one's packages, as Colab's has its own, but not jaxrl."""
    home = tmp_path_factory.mktemp("kernel")
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", home], check=True)
    (packages,) = home.glob("lib/*/site-packages")
    (packages / "shared.pth").write_text("\n".join(site.getsitepackages()))
    command = [str(home / "bin/python"), "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    (spec := home / "kernels/fresh/kernel.json").parent.mkdir(parents=True)
    spec.write_text(json.dumps({"argv": command, "display_name": "fresh", "language": "python"}))
    return home


@pytest.mark.slow
@pytest.mark.parametrize("name", CLAIMS)
def test_a_notebook_runs_and_shows_its_results(name, kernel_home, tmp_path, monkeypatch):
    monkeypatch.setenv("JUPYTER_PATH", str(kernel_home))
    monkeypatch.setenv("JAXRL_SOURCE", os.environ.get("JAXRL_SOURCE", str(ROOT)))
    monkeypatch.delenv("PYTHONPATH", raising=False)
    notebook = nbformat.read(FOLDER / f"{name}.ipynb", 4)
    installed = f"import jaxrl; assert jaxrl.__file__.startswith({str(kernel_home)!r})"
    notebook.cells += map(nbformat.v4.new_code_cell, (installed, f"assert {CLAIMS[name]}"))
    try:
        nbclient.execute(notebook, cwd=str(tmp_path), kernel_name="fresh", timeout=900)
    finally:
        nbformat.write(notebook, tmp_path / "executed.ipynb")
    shown = [x.get("data", {}) for cell in notebook.cells for x in cell.get("outputs", ())]
    assert any("image/png" in x for x in shown)
    assert any("<table" in x.get("text/html", "") for x in shown)
    assert any("<video" in x.get("text/html", "") for x in shown) == (name in WITH_VIDEOS)
