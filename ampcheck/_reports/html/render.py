"""Joins a page's template, style, script and data into one file that works offline."""

from importlib.resources import files
from string import Template
from typing import Any

from ampcheck._results.file import dumps


def render_page(package: str, title: str, data: Any) -> str:
    """`package` holds the body, page.html, with page.css and page.js, which may use common.js."""
    body, css, js = (
        (files(package) / f"page.{kind}").read_text("utf-8") for kind in ("html", "css", "js")
    )
    frame, common = (
        (files(__package__) / name).read_text("utf-8") for name in ("frame.html", "common.js")
    )
    # With no `<` in it, nothing in the data can end its script element.
    return Template(frame).substitute(
        title=title, body=body, css=css, js=common + js, data=dumps(data).replace("<", "\\u003c")
    )
