"""The examples of a manual: today's from its pages, and the release's from `release.txt`."""

import dataclasses
import json
import re
import shlex
import textwrap
from pathlib import Path

from tests.helpers import ROOT

RELEASE = Path(__file__).with_name("release.txt")
RELEASE_NAMES = Path(__file__).with_name("release_names.txt")
PAGE_MARK = "=== "
_PAGES = ("README.md", "docs/**/*.md", "experiments/notebooks/*.ipynb")
_LANGUAGES = ("python", "bash")
_FENCE = re.compile(r"^ *```(\w*)([^\n]*)\n(.*?)^ *```", re.DOTALL | re.MULTILINE)
_QUOTED = r""""[^"]*"|'[^']*'"""


@dataclasses.dataclass(frozen=True)
class Example:
    """A block of Python, one shell command or a whole shell script."""

    language: str
    text: str
    file: str | None = None
    """The name under which the reader saves it, from the fence's `title`."""


def read_pages(root=ROOT):
    """The Markdown of each page, by its path. A notebook's code becomes fenced blocks."""
    paths = [path for pattern in _PAGES for path in sorted(root.glob(pattern))]
    return {path.relative_to(root).as_posix(): _markdown(path) for path in paths}


def split_pages(stored):
    """The same from the text of `release.txt`."""
    return dict(page.split("\n", 1) for page in stored.split(f"\n{PAGE_MARK}")[1:])


def split_names(stored):
    """Each `(owner, name)` in the text of `release_names.txt`."""
    for line in stored.splitlines()[1:]:
        owners, names = line.split(": ")
        start, _, several = owners.removesuffix("}").partition("{")
        yield from ((start + end, name) for end in several.split(",") for name in names.split())


def code_blocks(page):
    return [match for match in _FENCE.finditer(page) if match[1] in _LANGUAGES]


def inline_code(page):
    return re.findall(r"`([^`]+)`", _FENCE.sub("", page))


def examples(page):
    found = []
    for block in code_blocks(page):
        language, text = block[1], textwrap.dedent(block[3])
        if language == "python" or text.startswith("#!"):
            title = re.search(r'title="([\w.]+\.py)"', block[2])
            found.append(Example(language, text, title and title[1]))
        else:
            found += [Example(language, command) for command in _commands(text)]
    return found


def jaxrl_commands(shell):
    """The arguments of each `jaxrl` command, also of one that a launcher starts."""
    lines = re.findall(r"(?m)(?:^ *|\bsrun .*?|\bpython3? -m )jaxrl (.*)", _joined(shell))
    return [shlex.split(x.removesuffix('"') if x.count('"') % 2 else x) for x in lines]


def _markdown(path):
    text = path.read_text(encoding="utf-8")
    if path.suffix != ".ipynb":
        return text
    cells = ((x["cell_type"], "".join(x["source"])) for x in json.loads(text)["cells"])
    return "\n".join(f"```python\n{x}\n```" if kind == "code" else x for kind, x in cells)


def _commands(shell):
    without_comments = re.sub(rf"({_QUOTED})|(?<!\S)#.*", r"\1", _joined(shell))
    lines = re.findall(rf"(?:{_QUOTED}|.)+", without_comments)
    return [line.strip() for line in lines if line.strip()]


def _joined(shell):
    return re.sub(r" *\\\n *", " ", shell)
