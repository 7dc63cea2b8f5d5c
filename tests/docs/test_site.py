"""The manual holds together, on a git host and as a site."""

import re
import shutil
import subprocess
import sys

import pytest

from jaxrl import envs
from tests.docs.pages import page
from tests.helpers import ROOT


def test_every_link_leads_to_a_file_of_the_repository():
    for path in (ROOT / "README.md", *ROOT.glob("docs/**/*.md")):
        prose = re.sub(r"```.*?```", "", path.read_text(encoding="utf-8"), flags=re.DOTALL)
        for target in re.findall(r"\]\(([\w./]+)[#)]", prose):
            assert (path.parent / target).is_file(), f"{path.name} links to {target}."


def test_every_path_of_the_repository_that_a_page_names_exists():
    for path in (ROOT / "README.md", *ROOT.glob("docs/**/*.md")):
        named = re.findall(
            r"[`= ]((?:\.ci|docs|envs|experiments|jaxrl|tests)/[\w./-]*)", page(path)
        )
        lost = [x for x in named if "NAME" not in x and not (ROOT / x.rstrip(".")).exists()]
        assert not lost, f"{path.name} names {lost}."


def test_every_task_is_described():
    guides = "".join(page(path) for path in ROOT.glob("docs/*/*.md"))
    assert [name for name in envs.names("all") if f"`{name}`" not in guides] == []


@pytest.mark.parametrize("name", ["ddpg.py", "language_methods.py"])
def test_a_guide_shows_the_method_that_the_tests_train(name):
    _, code = page(f"tests/extend/{name}").split('"""\n\n', 1)
    block = f'```python title="{name}"\n{code}```'
    assert any(block in page(path) for path in ROOT.glob("docs/guides/*.md"))


@pytest.fixture
def build(tmp_path):
    """Builds a copy of the manual, with one more method."""

    def with_page(text):
        shutil.copytree(ROOT / "docs", tmp_path / "docs")
        for name in ("mkdocs.yml", "CHANGELOG.md"):
            shutil.copy(ROOT / name, tmp_path)
        (tmp_path / "jaxrl").symlink_to(ROOT / "jaxrl")
        (tmp_path / "docs/methods/newest.md").write_text(text, encoding="utf-8")
        command = [sys.executable, "-m", "mkdocs", "build", "--strict", "--site-dir=site"]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    return with_page


@pytest.mark.slow
def test_the_site_finds_a_new_page_and_loads_nothing_from_other_hosts(build, tmp_path):
    assert (done := build("# The newest method\n")).returncode == 0, done.stderr
    site = tmp_path / "site"
    assert 'href="methods/newest.html"' in page(site / "index.html")
    assert "To upgrade" in page(site / "CHANGELOG.html")
    assert "Decay of the advantage trace." in page(site / "reference/algorithms.html")
    assert "Trains every seed" in page(site / "reference/api/jaxrl.html")
    for path in site.rglob("*.html"):
        assert not re.search(r'<(script|link|img)[^>]*(src|href)="(https?:)?//', page(path))


@pytest.mark.slow
def test_a_broken_anchor_fails_the_build(build):
    done = build("# The newest method\n\nIt is [like PPO](ppo.md#no-such-section).\n")
    assert done.returncode != 0 and "#no-such-section" in done.stderr
