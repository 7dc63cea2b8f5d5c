"""Whether a task is the one that a stored run trained on."""

from typing import Any

from jaxrl.core.behaviour import comparison, fingerprints
from jaxrl.core.behaviour.comparison import SECTION
from jaxrl.core.behaviour.fingerprints import without_addresses
from jaxrl.core.differences import differences
from jaxrl.core.problem import as_stored
from jaxrl.storage import migrations


def task_changes(config: dict[str, Any], task: Any, swept: dict[str, Any]) -> list[str]:
    """What differs, in words. `swept` are the options that the run's sweep gave its task."""
    current = without_addresses(as_stored(task.describe()))
    recorded = without_addresses(migrations.completed_task(config["env"], current))
    found = differences(("env",), recorded, {name: current.get(name) for name in recorded})
    if not swept and (settings := list(map(str, found))):
        return settings
    if SECTION not in config:
        return []
    now = {SECTION: {"tasks": [fingerprints.of_task(task, swept)]}}
    return comparison.changes(config, now, only="task")
