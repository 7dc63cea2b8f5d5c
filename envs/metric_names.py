"""Other libraries name their metrics freely, and a log does not."""

import itertools
import re
from collections.abc import Iterable

from jaxrl.core.task_metrics import MAX_NAME_BYTES, MAX_NAMES


def loggable_names(names: Iterable[str]) -> dict[str, str]:
    """The first of them that there is room for, each with underscores for what no name may hold."""
    originals: dict[str, str] = {}
    for name in names:
        cleaned = re.sub(r"^\W|^$|[^\w ./+-]", "_", name).encode()[:MAX_NAME_BYTES]
        originals.setdefault(cleaned.decode(errors="ignore"), name)
    return {name: logged for logged, name in itertools.islice(originals.items(), MAX_NAMES)}
