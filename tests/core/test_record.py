import collections
import importlib

import jaxrl
from jaxrl.core import archive
from jaxrl.core.record import Record, find_type, own_classes, type_name
from tests.helpers import run_python


def test_no_two_of_our_records_share_a_stored_name():
    owners = collections.defaultdict(list)
    for name, modules in own_classes().items():
        for module in modules if modules[1:] else ():
            kind = getattr(importlib.import_module(module), name.removeprefix("jaxrl."))
            owners[name] += [module] * issubclass(kind, Record)
    assert {name: modules for name, modules in owners.items() if modules[1:]} == {}


def test_a_users_class_may_have_the_name_of_ours(tmp_path):
    class MLP(Record):
        own: int

    archive.save(tmp_path / "both.npz", MLP(own=jaxrl.MLP(hidden_sizes=(3,))))
    loaded = archive.load(tmp_path / "both.npz")
    assert (type(loaded), loaded.own) == (MLP, jaxrl.MLP(hidden_sizes=(3,)))
    assert find_type(type_name(jaxrl.MLP)) is jaxrl.MLP and find_type("jaxrl.os") is None


def test_importing_is_light_and_a_stored_name_imports_its_class():
    script = """
import sys, jaxrl
print(sum(name.startswith("jaxrl") for name in sys.modules))
from jaxrl.core.record import find_type
print(find_type("jaxrl.CVaRQ").name, any(name.startswith("jaxrl.llm") for name in sys.modules))
"""
    count, *found = run_python("-c", script).split()
    assert int(count) <= 10 and found == ["cvar_q", "False"]
