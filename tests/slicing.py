"""`--slice=SEED` runs the selected tests in that seed's order, and starts none past `--minutes`."""

import hashlib
import time

import pytest

_STARTED = time.monotonic()


def pytest_addoption(parser):
    parser.addoption("--slice", metavar="SEED", help="Any text, such as a commit's hash.")
    parser.addoption("--minutes", type=float, default=15, help="The length of a slice.")


def pytest_report_header(config):
    if seed := config.option.slice:
        return f"slice: --slice={seed} --minutes={config.option.minutes:g}"


def _unit(item):
    """The tests of a class share what they compile, so they stay together."""
    return item.parent.nodeid if item.cls else item.nodeid


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(config, items):
    if not (seed := config.option.slice):
        return (yield)
    places = {x: hashlib.sha256(f"{seed} {_unit(x)}".encode()).hexdigest() for x in items}
    for item in (x for x in items if x.cls):
        item.add_marker(pytest.mark.xdist_group(item.cls.__name__))
    yield
    items.sort(key=places.__getitem__)  # Last, since pytest sorts by the parameters of fixtures.


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_protocol(item):
    options = item.config.option
    is_late = options.slice and time.monotonic() - _STARTED > 60 * options.minutes
    return True if is_late else None
