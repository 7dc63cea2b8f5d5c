"""The MkDocs hook: it adds the generated pages, and lists folders in the navigation."""

import re
from pathlib import Path
from typing import Any

import reference  # MkDocs puts this folder on the path.
from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

_CHANGELOG = "CHANGELOG.md"
# A marker, and the line after it that stands in for the section on a git host.
_MARKER = re.compile(r"^<!-- generated: (\w+) -->\n.+$", re.MULTILINE)


def on_files(files: Files, config: MkDocsConfig) -> Files:
    """Adds the repository's changelog, and a page for each public package."""
    changelog = (Path(config.config_file_path).parent / _CHANGELOG).read_text(encoding="utf-8")
    pages = {f"reference/{path}": text for path, text in reference.api_pages().items()}
    for path, text in (pages | {_CHANGELOG: changelog.replace("](docs/", "](")}).items():
        files.append(File.generated(config, path, content=text))
    config.nav = _expanded(config.nav, [file.src_uri for file in files.documentation_pages()])
    return files


def on_page_markdown(markdown: str, **_: Any) -> str:
    """Fills in a page's generated section, and keeps links to the changelog within the site."""
    markdown = markdown.replace(f"../{_CHANGELOG}", _CHANGELOG)
    return _MARKER.sub(lambda marker: reference.SECTIONS[marker[1]](), markdown)


def _expanded(entry: Any, paths: list[str]) -> Any:
    """A navigation entry with each folder replaced by its pages, the index first."""
    if isinstance(entry, list):
        return [_expanded(item, paths) for item in entry]
    if isinstance(entry, dict):
        return {title: _expanded(item, paths) for title, item in entry.items()}
    if not entry.endswith("/"):
        return entry
    inside = (Path(path) for path in paths if path.startswith(entry))
    order = sorted(inside, key=lambda path: (len(path.parts), path.stem != "index", path.stem))
    return [path.as_posix() for path in order]
