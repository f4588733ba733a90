"""HTML for a page that needs no other file, no network and no script. All text is escaped."""

import base64
import io
from collections.abc import Iterable, Sequence
from html import escape

from matplotlib.figure import Figure

_HEAD = """<!DOCTYPE html>
<html lang="en"><head><meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
      content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<style>
body { font: 16px/1.5 system-ui, sans-serif; color: #222; background: #fff; max-width: 56rem;
       margin: 2rem auto; padding: 0 1rem; overflow-wrap: anywhere }
h2 { margin-top: 2.2rem; border-bottom: 1px solid #ddd }
th { white-space: nowrap }
img { width: 100% }
figure { margin: 1.2rem 0 }
figcaption, footer { color: #555; font-size: 0.9rem }
table { border-collapse: collapse; margin: 1rem 0; font-variant-numeric: tabular-nums }
th, td { padding: 0.15rem 0.8rem; text-align: left; border-bottom: 1px solid #e4e4e4 }
.warning { background: #fff3d6; border-left: 4px solid #edae49; padding: 0.4rem 0.8rem }
</style>
"""


def render_document(title: str, elements: Iterable[str]) -> str:
    """Return a complete page with the heading `title`, followed by the rendered `elements`."""
    lines = [_HEAD, render_element("title", title), "</head><body>", render_element("h1", title)]
    return "\n".join([*lines, *elements, "</body></html>\n"])


def render_element(tag: str, content: object, css_class: str = "") -> str:
    """Return an element that contains `content` as escaped text. A float has four significant digits."""
    text = f"{content:.4g}" if isinstance(content, float) else str(content)
    attribute = f' class="{css_class}"' if css_class else ""
    return f"<{tag}{attribute}>{escape(text)}</{tag}>"


def render_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Return a table with one header row."""
    body = "".join(_render_row("td", row) for row in rows)
    return f"<table>{_render_row('th', header)}{body}</table>"


def render_figure(figure: Figure, caption: str) -> str:
    """Return `figure` as an SVG inside an `img` element, where a browser runs no script that it may hold."""
    buffer = io.BytesIO()
    figure.savefig(buffer, format="svg", dpi=130, metadata={"Date": None})
    source = f"data:image/svg+xml;base64,{base64.b64encode(buffer.getvalue()).decode()}"
    image = f'<img alt="{escape(caption)}" src="{source}">'
    return f"<figure>{image}{render_element('figcaption', caption)}</figure>"


def _render_row(cell_tag: str, cells: Sequence[object]) -> str:
    return f"<tr>{''.join(render_element(cell_tag, cell) for cell in cells)}</tr>"
