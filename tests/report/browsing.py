"""What is asked of every page. Set SCREENSHOTS to a folder to keep pictures."""

import os
from pathlib import Path

MARKUP = '<img src=x onerror="alert(1)"></style>' + "W" * 120


def check_fit(page, name):
    backgrounds = set()
    for width, scheme in ((1200, "light"), (360, "dark")):
        page.set_viewport_size({"width": width, "height": 800})
        page.emulate_media(color_scheme=scheme)
        assert page.evaluate("document.documentElement.scrollWidth") == width
        backgrounds.add(page.evaluate("getComputedStyle(document.body).backgroundColor"))
        if folder := os.environ.get("SCREENSHOTS"):
            page.screenshot(path=Path(folder, f"{name}-{scheme}.png"), full_page=True)
    assert len(backgrounds) == 2
