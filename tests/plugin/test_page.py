"""The HTML report on a suite's calls, in a real browser, and the picture of a tensor's error."""

import numpy as np
import pytest
from helpers import normal
from suites import run_pytest

import ampcheck
from ampcheck._judge.picture import map_of

NAME = "</script><img src=x onerror=alert(1)> &amp;" + "w" * 80
SUITE = f"""
    import pytest, torch, ampcheck

    def test_a_pass():
        x = torch.randn(64).half()
        ampcheck.assert_accurate(x.exp(), "exp", x)

    @pytest.mark.parametrize("name", [0], ids=[{NAME!r}])
    def test_tail(name):
        def kernel(x):
            y = x.sin()
            y[:, max(x.shape[1] // 8, 1) * 8 :] = 7
            return y
        ampcheck.compare(kernel, lambda x: x.sin(), torch.randn(4, 16).half(), effort=0.15)
"""


@pytest.mark.needs("playwright", "torch")
@pytest.mark.slow
def test_it_opens_on_the_worst_finding_at_any_width(cli, page):
    cli.write("test_it.py", SUITE)
    assert run_pytest(cli.folder, "--ampcheck-html=r.html").code == 1
    for width in (1280, 360):
        page.set_viewport_size({"width": width, "height": 800})
        page.goto((cli.folder / "r.html").as_uri())
        assert NAME in page.inner_text("#detail h2")
        assert "x: fp16 [1, 9]" in page.inner_text(".first")
        cells = page.locator(".picture rect[data-level]").all()
        assert [int(x.get_attribute("data-level")) > 4 for x in cells] == [False] * 8 + [True]
        box = page.locator(".picture svg").bounding_box()
        assert (box["x"] + box["width"] <= width, box["y"] + box["height"] <= 800) == (True, True)
        assert page.evaluate("document.documentElement.scrollWidth") == width
        assert "17" in page.inner_text("#coverage li")  # a length that was tried
        assert page.locator("img").count() == 0
    page.click("#map a.pass")
    page.wait_for_selector("h2:has-text('test_a_pass')")
    page.wait_for_function("() => document.querySelector('h2').getBoundingClientRect().top >= 0")
    page.click("h1 a")
    page.wait_for_selector("text=Environment")


def test_the_picture_shows_where_the_error_is():
    x = normal(2, 24, 128).astype(np.float16)
    got = -x
    got[1, :2, 126:], got[0, 0, 0] = 100, np.nan
    with pytest.raises(ampcheck.AuditError) as raised:
        ampcheck.assert_accurate(got, "negative", x)
    picture = raised.value.results[0]["picture"]
    assert picture["shape"] == [2, 24, 128]
    wrong = np.array([[int(digit, 16) for digit in row] for row in picture["rows"]]) > 4
    assert (wrong.shape, np.argwhere(wrong).tolist()) == ((24, 64), [[0, 0], [12, 63]])
    assert picture["rows"][0][0] == "f"


@pytest.mark.parametrize("shape", [(), (200,), (5, 1), (1, 1), (7, 9, 130), (50, 3, 70, 1)])
def test_the_maps_of_blocks_add_up_to_that_of_the_tensor(shape):
    used = np.abs(normal(*shape))
    flat = used.reshape(-1, next((n for n in shape[::-1] if n > 1), 1))
    due = np.zeros((min(len(flat), 24), min(flat.shape[1], 64)))
    for at, value in np.ndenumerate(flat):
        cell = tuple(i * cells // n for i, cells, n in zip(at, due.shape, flat.shape, strict=True))
        due[cell] = max(due[cell], value)
    assert (map_of(used, (0,) * len(shape), shape) == due).all()
    for axis in (axis for axis, n in enumerate(shape) if n > 2):
        corners = [tuple(at * (each == axis) for each in range(len(shape))) for at in (0, 2)]
        parts = map(map_of, np.split(used, [2], axis), corners, [shape] * 2)
        assert (np.maximum(*parts) == due).all()
