"""`python -m tests.promises.manual.store COMMIT` makes that commit's manual the promise.

`release.txt` gets its code blocks. `release_names.txt` gets each name in its prose that the same
commit's jaxrl knows, after the owners that have it.
"""

import collections
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.helpers import ROOT
from tests.promises.manual import pages

_FOR_CONTRIBUTORS = ("docs/development.md", "docs/contributing.md", "docs/architecture.md")
# The classes of the variables that the prose uses without defining them.
_VARIABLES = {
    "env": "jaxrl.Environment",
    "model": "jaxrl.llm.Decoder",
    "policy": "jaxrl.Policy",
    "solution": "jaxrl.risk.CVaRSolution",
}


def store(commit):
    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.check_output(["git", "archive", commit], cwd=ROOT)
        subprocess.run(["tar", "-x"], input=archive, cwd=folder, check=True)
        sys.path.insert(0, folder)
        manual = pages.read_pages(Path(folder))
        manual = {path: page for path, page in manual.items() if path not in _FOR_CONTRIBUTORS}
        shown = _shown_names(manual.values())

    header = f"Written by: python -m tests.promises.manual.store {commit}"
    lines = [header]
    for path, page in manual.items():
        if blocks := pages.code_blocks(page):
            lines += [pages.PAGE_MARK + path, *(block[0] for block in blocks)]
    pages.RELEASE.write_text("\n".join([*lines, ""]), encoding="utf-8")
    pages.RELEASE_NAMES.write_text("\n".join([header, *_lines(shown), ""]), encoding="utf-8")


def _shown_names(manual):
    # Late, so that the commit's own jaxrl is imported.
    import jaxrl
    from tests.promises.manual import names

    packages = [f"jaxrl.{x}" for x in jaxrl.__all__ if hasattr(getattr(jaxrl, x), "__all__")]
    public = {x: f"{one}.{x}" for one in (*packages, "jaxrl") for x in names.resolve(one).__all__}
    scope = public | names.USUAL_NAMES | _VARIABLES
    shown, all_words = set(), set()
    for page in manual:
        spans = pages.inline_code(page)
        words = {word for span in spans for word in _words(span)}
        pairs = {pair for span in spans for pair in names.in_prose(span, scope)}
        pairs |= {tuple(public[x].rsplit(".", 1)) for x in words & public.keys()}
        blocks = [x.text for x in pages.examples(page) if x.language == "python"]
        used = pairs.union(*(names.in_prose(block) for block in blocks))
        # A word may be a parameter or a member of anything that the same page names.
        for path in {f"{owner}.{name}" for owner, name in used if re.fullmatch(r"[\w.]+", owner)}:
            found = names.resolve(path)
            if isinstance(found, type) and jaxrl.extend.Algorithm not in found.__mro__[1:]:
                pairs |= {(path, word) for word in words if word.isidentifier()}
            else:
                pairs |= {(f"{path}()", word) for word in words & names.parameters(found)}
        shown |= {pair for pair in pairs if names.has(*pair)}
        all_words |= words

    all_words |= {word.replace("--no", "--").removeprefix("env.") for word in all_words}
    commands = [f"jaxrl {x} --help" for x in names.printed("jaxrl --help") if x.isalpha()]
    listed = names.printed("jaxrl list")
    commands += [f"jaxrl list {x}" for x in listed | all_words if re.fullmatch(r"\w[\w+-]*", x)]
    for command in commands:
        options = names.printed(command)
        shown |= {(command, x) for x in options if _endings(x) & all_words}
    return shown | {("jaxrl list", name) for name in listed & all_words}


def _words(span):
    """`--set=env.mass=2` shows `--set` and `env.mass`, and `observe(now)` shows `observe`."""
    if span.startswith("--"):
        return re.findall(r"--\w+", span) + re.findall(r"--(?:algo|set|sweep)=([\w.+]+)", span)
    return re.findall(r"^\.?(\w[\w.+-]*)(?:[(=]|$)", span)


def _endings(option):
    """A table may give `representation.model_weight` as `model_weight`."""
    parts = option.split(".")
    return {".".join(parts[start:]) for start in range(len(parts))}


def _lines(shown):
    """Owners that have the same names share a line, such as `jaxrl list {sac,td3}: gamma`."""
    owners, lines = collections.defaultdict(list), collections.defaultdict(list)
    for owner, name in sorted(shown):
        if re.match(r"jaxrl list \w", owner):
            owners[name].append(owner.removeprefix("jaxrl list "))
        else:
            lines[owner].append(name)
    for name, listed in sorted(owners.items()):
        lines[f"jaxrl list {{{','.join(listed)}}}"].append(name)
    return [f"{owner}: {' '.join(found)}" for owner, found in sorted(lines.items())]


if __name__ == "__main__":
    store(*sys.argv[1:])
