"""Joins a page's template, style, script and data into one file that works offline."""

from importlib.resources import files
from string import Template
from typing import Any

from ampcheck._results.file import dumps


def render_page(package: str, data: Any) -> str:
    """`package` holds page.html, page.css and page.js. The script may use what common.js has."""
    html, css, js = (
        (files(package) / f"page.{kind}").read_text("utf-8") for kind in ("html", "css", "js")
    )
    common = (files(__package__) / "common.js").read_text("utf-8")
    # With no `<` in it, nothing in the data can end its script element.
    return Template(html).substitute(
        css=css, js=common + js, data=dumps(data).replace("<", "\\u003c")
    )
