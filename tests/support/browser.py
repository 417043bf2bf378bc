"""Headless Chromium that can reach nothing but local files and one loopback server."""

import shutil
from contextlib import contextmanager
from pathlib import Path

import pytest

LAPTOP = {"width": 1280, "height": 800}
PHONE = {"width": 390, "height": 844}


@contextmanager
def browse(target, viewport=LAPTOP):
    """Open a report (a Path) or a loopback URL, and yield Playwright's page.

    The block fails on a console error, a dialog or a request to anywhere else.
    """
    program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if program is None:
        pytest.skip("there is no chromium on PATH")
    from playwright.sync_api import sync_playwright

    url = target.resolve().as_uri() if isinstance(target, Path) else target
    home = url if isinstance(target, Path) else "/".join(url.split("/")[:3]) + "/"
    problems = []

    def guard(route):
        if route.request.url.startswith(home):
            route.continue_()
        else:
            problems.append(f"request to {route.request.url}")
            route.abort()

    with sync_playwright() as playwright:
        no_network = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        browser = playwright.chromium.launch(executable_path=program, args=[no_network])
        page = browser.new_page(viewport=viewport)
        page.set_default_timeout(90_000)
        page.route("**/*", guard)
        page.on("console", lambda message: message.type == "error" and problems.append(message.text))
        page.on("pageerror", lambda error: problems.append(str(error)))
        page.on("dialog", lambda dialog: (problems.append(f"dialog: {dialog.message}"), dialog.dismiss()))
        page.goto(url)
        yield page
        browser.close()
    assert problems == []


def drawn_charts(page):
    """Wait for a report's charts, check that each shows data, and give the text in each by its title."""
    page.wait_for_selector("body[data-drawn]")
    charts = page.evaluate(
        """() => [...document.querySelectorAll("figure")].map((figure) => ({
            title: figure.querySelector("figcaption").textContent,
            marks: figure.querySelectorAll(".trace path.js-line, .trace .point").length,
            texts: [...figure.querySelectorAll("svg text")].map((text) => text.textContent),
        }))"""
    )
    assert [chart["title"] for chart in charts if not chart["marks"]] == []
    return {chart["title"]: chart["texts"] for chart in charts}


def fits_a_phone(page):
    """Narrow the window, and say whether the page then needs no sideways scrolling."""
    page.set_viewport_size(PHONE)
    page.wait_for_function(
        "() => [...document.querySelectorAll('.chart .main-svg')].every((s) => s.clientWidth < innerWidth)"
    )
    return page.evaluate("document.documentElement.scrollWidth <= innerWidth")
