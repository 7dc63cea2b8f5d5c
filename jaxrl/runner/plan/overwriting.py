"""Whether a command may take the place of the run in its directory."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jaxrl.core import ConfigError
from jaxrl.storage import removal
from jaxrl.storage.directory import RunDirectory
from jaxrl.storage.history import History
from jaxrl.storage.paths import CONFIG_FILE


def planned(directory: RunDirectory, config: dict[str, Any]) -> removal.Removal | None:
    """None if there is no run to remove. Refuses to remove what the new `config` reads."""
    if not (removal.config_folder(directory.path) / CONFIG_FILE).exists():
        History(directory).check_no_foreign_files()
        return None
    seeds = config.get("init_from", {}).get("seeds", {})
    found = removal.Removal(directory, spared={seed["sha256"] for seed in seeds.values()})
    settings = [config.get(name) for name in ("algorithm", "env", "sweep", "sources", "init_from")]
    if needed := found.takes([Path(text) for text in _texts(settings) if text]):
        raise ConfigError(
            f"This command reads {needed}, which overwrite would remove. Copy it out of "
            f"{directory.path} first, or use another workdir. Nothing has been removed."
        )
    return found


def _texts(data: Any) -> Iterator[str]:
    if isinstance(data, str):
        yield data
    elif isinstance(data, dict | list):
        for item in data.values() if isinstance(data, dict) else data:
            yield from _texts(item)
