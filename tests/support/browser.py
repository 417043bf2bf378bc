"""Headless Chromium that can reach nothing but local files and one loopback server."""

import shutil
from contextlib import contextmanager
from pathlib import Path

import pytest

LAPTOP = {"width": 1280, "height": 800}
PHONE = {"width": 390, "height": 844}

# The first has no window around the page, and takes half the CPU.
_PROGRAMS = ("chromium-headless-shell", "chromium", "chromium-browser", "google-chrome")
_OVERPRINTED = """() => [...document.querySelectorAll("figure")].flatMap((figure) => {
    const labels = [...figure.querySelectorAll(".textpoint text, .xtick text, .ytick text")]
        .filter((label) => label.checkVisibility({ visibilityProperty: true }))
        .map((label) => [label.textContent, label.getBoundingClientRect()]);
    const meet = (a, b) => Math.min(a.right, b.right) - Math.max(a.left, b.left) > 2
        && Math.min(a.bottom, b.bottom) - Math.max(a.top, b.top) > 2;
    return labels.flatMap(([text, box], at) =>
        labels.slice(0, at).filter(([, other]) => meet(box, other)).map(([under]) => [text, under]));
})"""
# A longer name may be wider than a phone, or than its share of a table, and has to break.
_BROKEN_WORDS = """() => {
    const texts = document.createTreeWalker(document.body, NodeFilter.SHOW_TEXT), broken = [];
    while (texts.nextNode()) {
        const { parentElement: parent, data } = texts.currentNode;
        if (parent.closest("script, svg") || (parent.closest("[data-in-view]") && /\\S{13}/.test(data)))
            continue;
        for (const { 0: word, index } of texts.currentNode.data.matchAll(/--[a-z-]{1,28}|\\b\\w{1,30}\\b/g)) {
            const range = new Range();
            range.setStart(texts.currentNode, index);
            range.setEnd(texts.currentNode, index + word.length);
            if (new Set([...range.getClientRects()].map((line) => line.top)).size > 1) broken.push(word);
        }
    }
    return broken;
}"""

# Those that the page puts first, and any that gives a verdict.
_OUT_OF_VIEW = """() => [...document.querySelectorAll(".scroll")].flatMap((frame) =>
    [...frame.querySelectorAll("th")]
        .filter((th) => "inView" in th.dataset || /^(Verdict|Outcome|Finding)/.test(th.textContent))
        .filter((th) => th.getBoundingClientRect().right > frame.getBoundingClientRect().right + 1)
        .map((th) => th.textContent))"""
_RESIZED = """() => [...document.querySelectorAll(".chart")].every((chart) => {
    const drawn = chart.querySelector(".main-svg");
    return drawn.clientWidth < innerWidth && drawn.clientHeight === chart.clientHeight;
})"""
_CRAMPED = """() => [...document.querySelectorAll("figure")].filter((figure) => {
    const [whole, plot, legend, toolbar] = [".chart", ".nsewdrag", ".legend", ".modebar"].map((part) =>
        figure.querySelector(part)?.getBoundingClientRect());
    const covered = legend && toolbar.width && toolbar.bottom > legend.top + 2 && toolbar.left < legend.right;
    return covered || legend?.right > whole.right + 2 || plot.width < 140 || plot.height < 30;
}).map((figure) => figure.querySelector("figcaption").textContent)"""


@contextmanager
def browse(target, viewport=LAPTOP, within=None):
    """Open a report (a Path) or a loopback URL, and yield Playwright's page.

    The block fails on a console error, a dialog or a request to anywhere else than it or `within`.
    """
    program = next(filter(None, map(shutil.which, _PROGRAMS)), None)
    if program is None:
        pytest.skip("there is no chromium on PATH")
    from playwright.sync_api import sync_playwright

    url = target.resolve().as_uri() if isinstance(target, Path) else target
    home = url if isinstance(target, Path) else "/".join(url.split("/")[:3]) + "/"
    home = within.resolve().as_uri() if within else home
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
    """Wait for a report's charts, check that each shows data and clear labels, and give its text by title."""
    page.wait_for_selector("body[data-drawn]")
    charts = page.evaluate(
        """() => [...document.querySelectorAll("figure")].map((figure) => ({
            title: figure.querySelector("figcaption").textContent,
            marks: figure.querySelectorAll(".trace path.js-line, .trace .point").length,
            texts: [...figure.querySelectorAll("svg text")].map((text) => text.textContent),
        }))"""
    )
    assert [chart["title"] for chart in charts if not chart["marks"]] == []
    assert not (cramped := page.evaluate(_CRAMPED)), cramped
    assert not (overprinted := page.evaluate(_OVERPRINTED)), overprinted
    return {chart["title"]: chart["texts"] for chart in charts}


def table(page, heading=None):
    """The rows of the first table, or the first under a heading, each by the names of the columns."""
    title = page.get_by_role("heading", name=heading, exact=True)
    found = (page.locator("section", has=title) if heading else page).locator("table")
    names = [" ".join(name.split()) for name in found.first.locator("th").all_text_contents()]
    rows = found.first.locator("tbody tr").all()
    return [dict(zip(names, row.locator("td").all_text_contents(), strict=True)) for row in rows]


def figure(page, title):
    return page.locator("figure", has=page.locator("figcaption", has_text=title))


def click_point(page, title, index):
    """Plotly covers its points with a layer that takes the mouse."""
    point = figure(page, title).locator(".trace .point").nth(index)
    point.hover(force=True)
    figure(page, title).locator(".hovertext").first.wait_for()
    with page.expect_navigation():
        page.mouse.down()
        page.mouse.up()


def fits_a_phone(page):
    """Narrow the window, check the tables and charts, and say whether it needs no sideways scrolling."""
    page.set_viewport_size(PHONE)
    page.wait_for_function(_RESIZED)
    assert not (broken := page.evaluate(_BROKEN_WORDS)), broken
    assert not (hidden := page.evaluate(_OUT_OF_VIEW)), hidden
    if page.locator("figure").count():
        drawn_charts(page)
    return page.evaluate("document.documentElement.scrollWidth <= innerWidth")
