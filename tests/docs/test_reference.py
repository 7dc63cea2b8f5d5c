"""The generated reference says what the code does, and leaves nothing out."""

import re
import runpy
import types

import pytest

import jaxrl
from jaxrl import envs
from jaxrl.core.config import list_options
from jaxrl.envs.registry import default_options
from jaxrl.experiments import cli
from jaxrl.experiments.presets import ALGORITHMS, default_algorithm
from tests.helpers import ROOT


@pytest.fixture(scope="module")
def reference():
    return types.SimpleNamespace(**runpy.run_path(str(ROOT / "docs/hooks/reference.py")))


@pytest.fixture(scope="module")
def algorithms(reference):
    return sections(reference.algorithms())


def sections(markdown):
    return dict(re.findall(r"^## (.+?)\n(.*?)(?=^## |\Z)", markdown, re.MULTILINE | re.DOTALL))


def rows(section):
    lines = re.findall(r"^\| `(.+?)` \| (.*) \|$", section.replace("&nbsp;", " "), re.MULTILINE)
    return {name: cells.split(" | ") for name, cells in lines}


def test_an_option_has_its_default_bounds_and_help(reference):
    class Mine(jaxrl.extend.Config):
        rate: float = jaxrl.extend.option(3e-4, "Of |x|.", above=0, maximum=1)
        rank: int | None = jaxrl.extend.option(None, "The rank. [all weights]", minimum=1000)
        network: jaxrl.MLP = jaxrl.extend.option(jaxrl.MLP(hidden_sizes=(8, 4)), "The layers.")

    found = rows(reference._table(("",) * 4, reference.option_rows(Mine())))
    assert found["rate"] == ["`0.0003`", "> 0, ≤ 1", r"Of \|x\|."]
    assert found["rank"] == ["`none` (all weights)", "≥ 1,000", "The rank."]
    assert found["network"][0].startswith("[`jaxrl.MLP`]")
    assert found["network.hidden_sizes"][0] == "`8,4`"
    assert "`silu`" in found["network.activation"][1]


def test_a_variant_shows_only_how_it_differs_from_its_base(algorithms):
    assert "the options of [`grpo`](#grpo)" in algorithms["dopr"]
    dopr = rows(algorithms["dopr"])
    assert dopr["group_size"][0] == "`16`" and rows(algorithms["grpo"])["group_size"][0] == "`8`"
    assert "scheduler.reuse_probe" in dopr and "learning_rate" not in dopr
    # A component that replaces another keeps the options that happen to be alike.
    assert "representation.reward_scale" in rows(algorithms["simsr"])


def test_every_option_of_every_algorithm_is_listed_and_explained(algorithms):
    def listed(name):
        base = re.search(r"the options of \[`(.+?)`\]", algorithms[name])
        return (listed(base[1]) if base else {}) | rows(algorithms[name])

    assert algorithms.keys() == ALGORITHMS.keys()
    for name in ALGORITHMS:
        found = listed(name)
        for option in list_options(default_algorithm(name)):
            assert found[option.name][2], f"{name}'s {option.name} needs help."


def test_every_task_is_listed_with_its_options(reference):
    found = sections(reference.tasks())
    for task in envs.names("all"):
        (section,) = (text for title, text in found.items() if title == task or f"`{task}`" in text)
        config = default_options(task)
        assert rows(section).keys() == {x.name for x in (list_options(config) if config else ())}
    assert rows(found["CraterWalk"])["slip"][0] == "`0.25`"


def test_components_are_the_public_classes_that_plug_in(reference):
    found = sections(reference.components())
    assert {"MLP", "PAVE", "Pixels", "ClippedLoss"} <= found.keys()
    assert not {"PPO", "BeachBar"} & found.keys()
    assert rows(found["Pixels"])["size"][:2] == ["`84`", "≥ 1, ≤ 1,024"]


def test_the_commands_flags_are_those_of_their_help(reference, capsys):
    found = sections(reference.commands())
    for name in cli.COMMANDS:
        assert cli.run([name, "--help"]) == 0
        printed = re.findall(r"^  (--\w+)", capsys.readouterr().out, re.MULTILINE)
        assert list(rows(found[f"jaxrl {name}"])) == printed
    assert rows(found["jaxrl play"])["--size"][0] == "`480`"


def test_a_public_name_is_described_once_in_the_first_package_that_has_it(reference):
    pages = reference.api_pages()
    entries = re.findall(r"^::: (.+)$", "\n".join(pages.values()), re.MULTILINE)
    assert len(entries) == len(set(entries))
    assert f"::: {jaxrl.PPO.__module__}.PPO\n" in pages["api/jaxrl.md"]
    assert "[`PPO`]" in pages["api/jaxrl.control.md"]
    for package in (jaxrl, jaxrl.llm, jaxrl.extend, jaxrl.extend.llm, jaxrl.testing):
        for name in package.__all__:
            is_package = f"api/{package.__name__}.{name}.md" in pages
            assert is_package or re.search(rf"\b{name}\b", pages[f"api/{package.__name__}.md"])
