"""Both manuals, as the tests see them."""

import dataclasses
import re

from tests.promises.manual import expected, pages


def _upgraded(path):
    text = path.read_text(encoding="utf-8")
    for change in expected.BREAKS:
        text = text.replace(change.old, change.new)
    return text


def _examples(manual):
    def with_file(example):
        files = [file for text, file in expected.SAVED_AS.items() if text in example.text]
        return dataclasses.replace(example, file=example.file or next(iter(files), None))

    found = {path: list(map(with_file, pages.examples(page))) for path, page in manual.items()}
    return {path: examples for path, examples in found.items() if examples}


TODAYS_PAGES = pages.read_pages()
RELEASE_NAMES = set(pages.split_names(_upgraded(pages.RELEASE_NAMES)))
_RELEASE = _examples(pages.split_pages(_upgraded(pages.RELEASE)))
PAGES = _examples(TODAYS_PAGES) | {f"release/{path}": x for path, x in _RELEASE.items()}
"""The examples of each page, by its path."""
EXAMPLES = {example: path for path, page in reversed(PAGES.items()) for example in page}
"""Each distinct example, with the first page that shows it."""


def is_run(example):
    return not any(re.search(pattern, example.text) for pattern in expected.NOT_RUN)


def to_run(manual):
    """Each page as far as its last new example, which may need those before it.

    Today's notebooks are left to their own tests, which run them whole in a kernel.
    """
    is_elsewhere = {x: x.endswith(".ipynb") and not x.startswith("release/") for x in manual}
    seen, found = {x for path, page in manual.items() if is_elsewhere[path] for x in page}, {}
    for path, page in manual.items():
        page = list(filter(is_run, page))
        if new := [place for place, example in enumerate(page) if example not in seen]:
            found[path] = [x for place, x in enumerate(page) if place <= new[-1] or x.file]
            seen.update(page)
    return found
