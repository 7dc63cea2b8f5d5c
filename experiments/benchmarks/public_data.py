"""GSM8K and BANKING77, from the folder that `jaxrl bench --data` names."""

from pathlib import Path
from typing import Any

from jaxrl.core import ConfigError, files
from jaxrl.experiments.benchmarks import Options

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
COLUMNS: dict[str, dict[str, Any]] = {
    "BANKING77": {"prompt_column": "text", "answer_column": "category"},
    "GSM8K": {"prompt_column": "question"},
}
_FILES = {"BANKING77": "banking77_{}.csv", "GSM8K": "gsm8k_{}.jsonl"}


def path_of(options: Options, name: str, split: str) -> str:
    """The file of a data set's `train` or `test` split."""
    file = _FILES[name].format(split)
    if options.data is None or not (path := Path(options.data).expanduser() / file).is_file():
        raise ConfigError(f"This benchmark needs --data=FOLDER, with {file} in that folder.")
    return str(path)


def describe_files(*paths: str) -> dict[str, Any]:
    """Their checksums by name, to store with a result."""
    return {Path(x).name: f"{files.checksum(Path(x)):08x}" for x in paths}
