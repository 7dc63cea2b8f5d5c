"""The flags that the checks of language jobs and of kernels share."""

import argparse
import fnmatch
import sys
from pathlib import Path


def parse(mode, noun, example, cases, stored):
    """Returns them, and the names of the chosen cases. With --list, it prints those and exits."""
    parser = argparse.ArgumentParser(f"check-gpu-compile {mode}")
    parser.add_argument(
        "names", nargs="*", help=f"{noun.title()}s, or patterns such as '{example}'. [all]"
    )
    parser.add_argument("--list", action="store_true", help="Only print their names.")
    parser.add_argument("--out", type=Path, default=stored, help="What to update.")
    flags = parser.parse_args()
    for pattern in flags.names:
        if not fnmatch.filter(cases, pattern):
            parser.error(f"No {noun} is named {pattern}. --list shows them.")
    names = [x for x in cases if any(fnmatch.fnmatch(x, one) for one in flags.names or "*")]
    if flags.list:
        print("\n".join(names))
        sys.exit()
    return flags, names
