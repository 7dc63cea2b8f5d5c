"""`jaxrl list`."""

from jaxrl import envs
from jaxrl.envs import registry
from jaxrl.experiments import cli
from jaxrl.experiments.presets.registry import ENTRIES


def sections(capsys, *arguments):
    assert cli.run(["list", *arguments]) == 0
    blocks = [block.splitlines() for block in capsys.readouterr().out.split("\n\n") if block]
    return {
        title: dict(x.split(maxsplit=1) for x in lines if "  " in x[2:]) for title, *lines in blocks
    }


def test_every_algorithm_and_task_has_a_line_of_its_own():
    for lines in ([x.summary for x in ENTRIES], list(map(registry.summary, envs.names("all")))):
        assert len(set(lines)) == len(lines)
        assert [line for line in lines if not 15 < len(line) < 100] == []
    # Python gives an undocumented partial, and a dataclass, a docstring of its own.
    assert [x for x in envs.names("all") if not registry.summary(x).endswith((".", "?", "`"))] == []


def test_the_names_are_grouped_by_family(capsys):
    everything = sections(capsys)
    assert everything["Control algorithms:"]["td3"].startswith("Twin delayed DDPG")
    assert "brax/ant" in everything["Control tasks of other libraries:"]
    for family in ("control", "mean_field", "tabular", "text"):
        own = sections(capsys, family)
        assert own.items() <= everything.items()
        algorithms, tasks, *_ = own.values()
        assert list(algorithms) == [x.name for x in ENTRIES if x.family == family and x.is_listed]
        assert tuple(tasks) == envs.names(family)
