"""The pieces of the HTML report. What is called text is escaped here, and the rest is markup."""

import base64
from collections.abc import Iterable, Sequence
from html import escape

from matplotlib.figure import Figure

from jaxrl.reporting.figures import as_svg

HEAD = """<!DOCTYPE html>
<html lang="en"><head><meta charset="utf-8"><title>jaxrl report</title>
<meta name="viewport" content="width=device-width, initial-scale=1">
<style>
body { font: 15px/1.5 system-ui, sans-serif; color: #222; background: #fff;
       max-width: 64rem; margin: 2rem auto; padding: 0 1rem; overflow-wrap: break-word }
h2 { margin-top: 2.5rem; border-bottom: 1px solid #ccc }
table { border-collapse: collapse; display: block; overflow-x: auto; margin: 1rem 0;
        /* A shadow at the edge shows that there is more to scroll to. */
        background: linear-gradient(to left, #fff 1rem, #fff0) right / 2rem 100% no-repeat local,
                    linear-gradient(to left, #0004, #0000) right / .8rem 100% no-repeat }
th, td { padding: .3rem .8rem; border-bottom: 1px solid #e4e4e4; text-align: left }
.scores :is(th, td):not(:first-child) { text-align: right }
.scores td:not(:first-child) { white-space: nowrap }
.samples td { white-space: pre-wrap; vertical-align: top }
.keyed { display: inline-flex; align-items: center; gap: .5em }
.key { flex: 0 0 auto; width: 1.7em }
.legend { position: sticky; top: 0; background: #fff; margin: 0; padding: .4rem 0;
          max-height: 25vh; overflow-y: auto }
.legend > span { margin-right: 1.2rem }
.grid { display: grid; gap: 1rem;
        grid-template-columns: repeat(auto-fill, minmax(min(var(--least), 100%), 1fr)) }
.note { color: #555 } figure { margin: .5rem 0 } img, video { max-width: 100% }
figure .note { margin: 0; font-size: 90% }
figcaption, summary { font-weight: 600 } details { margin: .6rem 0 } pre { overflow-x: auto }
@media (max-width: 36rem) { table { font-size: 12px } th, td { padding: .3rem } }
</style></head><body>"""


def note(text: str) -> str:
    """A paragraph."""
    return f'<p class="note">{escape(text)}</p>'


def keyed(text: str, color: str, dash: str = "solid", pixels: int = 3) -> str:
    """Text after a sample of its line."""
    key = f'<span class="key" style="border-top: {pixels}px {dash} {color}"></span>'
    return f'<span class="keyed">{key}{escape(text)}</span>'


def picture(figure: Figure, caption: str, description: str, narrow: Figure | None = None) -> str:
    """A narrow window shows `narrow`, since a wide figure would shrink until no one can read it."""
    image = f'<img alt="{escape(description)}" src="{_data("image/svg+xml", as_svg(figure))}">'
    if narrow:
        source = f'media="(max-width: 36rem)" srcset="{_data("image/svg+xml", as_svg(narrow))}"'
        image = f"<picture><source {source}>{image}</picture>"
    return captioned(image, caption)


def video(content: bytes) -> str:
    """A player for an MP4 file."""
    return f'<video controls loop muted playsinline src="{_data("video/mp4", content)}"></video>'


def captioned(content: str, text: str) -> str:
    """A figure."""
    return f"<figure><figcaption>{escape(text)}</figcaption>{content}</figure>"


def grid(figures: Iterable[str], least_rem: int = 18) -> str:
    """As many in a row as the window has room for."""
    return f'<div class="grid" style="--least: {least_rem}rem">{"".join(figures)}</div>'


def table(columns: Sequence[str], rows: Iterable[Iterable[str]], style: str) -> str:
    """The columns are text."""
    header = "".join(f"<th>{escape(name)}</th>" for name in columns)
    body = "\n".join(f"<tr>{''.join(f'<td>{cell}</td>' for cell in row)}</tr>" for row in rows)
    return f'<table class="{style}"><tr>{header}</tr>\n{body}</table>'


def details(text: str, content: str) -> str:
    """A section that opens on a click."""
    return f"<details><summary>{escape(text)}</summary>{content}</details>"


def _data(media_type: str, content: bytes) -> str:
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"
