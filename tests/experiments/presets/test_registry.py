import itertools
import sys
import types

import pytest

import jaxrl
from jaxrl import envs, llm
from jaxrl.experiments import presets
from jaxrl.experiments.presets import ALGORITHMS, default_algorithm, preset
from jaxrl.experiments.presets.method import Change, Method, Preset, combined, variant
from jaxrl.experiments.presets.registry import ENTRIES, Entry
from tests.helpers import ROOT, run_python


def test_every_method_of_a_paper_is_registered_once():
    assert len({(entry.name, entry.family) for entry in ENTRIES}) == len(ENTRIES)
    for path in ROOT.glob("experiments/papers/*/presets.py"):
        own = [entry.load() for entry in ENTRIES if entry.paper == path.parent.name]
        module = sys.modules[f"jaxrl.experiments.papers.{path.parent.name}.presets"]
        found = {name for name, x in vars(module).items() if isinstance(x, Method)}
        assert own and found <= {entry.name for entry in ENTRIES}


def test_a_preset_imports_only_its_own_paper():
    script = """
import sys
from jaxrl.experiments import preset
preset("ppo", "CartPole-v1")
print(*sorted(name for name in sys.modules if name.startswith("jaxrl.")))
"""
    loaded = run_python("-c", script, cwd=ROOT).split()
    papers = {name.split(".")[3] for name in loaded if name.startswith("jaxrl.experiments.papers.")}
    assert papers == {"ppo"}
    assert not {name.split(".")[1] for name in loaded} & {"llm", "mean_field", "risk"}


def test_the_tasks_family_decides_a_name_that_two_families_have(monkeypatch):
    ours = Method(defaults=jaxrl.PPO, preset=lambda x: Preset(algorithm=jaxrl.PPO(), steps=7))
    paper = types.SimpleNamespace(ippo=ours)
    monkeypatch.setitem(sys.modules, "jaxrl.experiments.papers.teams.presets", paper)
    entry = Entry("ippo", family="control", paper="teams")
    monkeypatch.setattr(presets, "ENTRIES", (*ENTRIES, entry))
    for task in ("CartPole-v1", envs.make("CartPole-v1")):
        assert preset("ippo", task).steps == 7
    for game in ("BeachBar", envs.make("BeachBar")):
        assert preset("ippo", game).algorithm.name == "ippo"
    assert default_algorithm("ippo", "control") == jaxrl.PPO() != default_algorithm("ippo")
    with pytest.raises(
        jaxrl.ConfigError, match=r"ippo cannot train on Taxi-v4\. These can: cvar_q"
    ):
        preset("ippo", "Taxi-v4")


def test_only_a_language_trainer_takes_a_model():
    model = str(ROOT / "tests/llm/checkpoints/qwen3")
    assert preset("dopr+pmd_mean", "Sorting", model=model).algorithm.model == model
    with pytest.raises(jaxrl.ConfigError, match="ppo trains no language model"):
        preset("ppo", "CartPole-v1", model=model)


def test_a_variant_adapts_to_the_others_in_any_order():
    for names in itertools.permutations(("dopr", "pmd_mean", "tsrl")):
        grpo = preset("+".join(names), "Sorting").algorithm
        assert (grpo.batch_size, grpo.num_minibatches, grpo.num_epochs) == (16, 1, 4)
        assert grpo.loss == llm.PMDLoss()
    assert default_algorithm("gas+curriculum") == default_algorithm("gas")
    assert "curriculum" not in ALGORITHMS
    with pytest.raises(jaxrl.ConfigError, match="method that combines 'sft'"):
        default_algorithm("dopr+sft")


def test_variants_of_any_algorithm_combine_unless_they_disagree():
    ppo, sac = (ALGORITHMS[name].load() for name in ("ppo", "sac"))
    short = variant(ppo, Change({"gamma": 0.5}))
    both = combined({"short": short, "wide": variant(ppo, Change({"gamma": 0.5, "num_envs": 256}))})
    assert both.defaults() == jaxrl.PPO(gamma=0.5, num_envs=256)
    with pytest.raises(jaxrl.ConfigError, match="short and long both replace PPO's gamma"):
        combined({"short": short, "long": variant(ppo, Change({"gamma": 1}))})
    with pytest.raises(jaxrl.ConfigError, match="not variants of one algorithm"):
        combined({"short": short, "other": variant(sac, Change({}))})
