import shutil
from pathlib import Path

import pytest

import doppler_engine as de
from tests.report.sweeps import HOSTILE

pytestmark = pytest.mark.browser

OFFLINE = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api", reason="playwright is not installed")
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("no chromium on PATH")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=chromium, args=OFFLINE)


@pytest.fixture
def page(browser):
    with browser.new_context() as context:
        yield context.new_page()


def show(page, html):
    path = Path("report.html").absolute()
    path.write_text(html, encoding="utf-8")
    page.goto(path.as_uri())


def test_the_table_sorts_numbers_as_numbers_and_keeps_gaps_last(page, hostile_sweep):
    def jobs_by(heading):
        page.get_by_role("button", name=heading).click()
        return [int(job) for job in page.locator("#jobs td:first-child").all_inner_texts()]

    show(page, hostile_sweep)
    assert jobs_by("sampling.max_tokens") == [1, 2, 0, 3]
    assert jobs_by("sampling.max_tokens") == [3, 0, 2, 1]
    assert jobs_by("status") == [0, 2, 1, 3]
    assert not page.get_by_role("button", name="generated_tokens").is_visible()
    page.get_by_label("Show speed").check()
    assert jobs_by("generated_tokens") == [1, 2, 0, 3]
    assert jobs_by("generated_tokens") == [0, 2, 1, 3]


@pytest.mark.parametrize(
    ("fixture", "holders"),
    [("hostile_run", [".tokens"]), ("hostile_sweep", [".prompt", ".expected code", ".failure pre"])],
)
def test_markup_stays_text_and_the_page_asks_for_nothing(page, fixture, holders, request):
    requests, complaints = [], []
    page.on("request", lambda sent: requests.append(sent.url))
    page.on("console", lambda message: complaints.append(message.text))
    page.on("pageerror", lambda error: complaints.append(error))
    show(page, request.getfixturevalue(fixture))
    assert [page.locator(holder).inner_text() for holder in holders] == [HOSTILE] * len(holders)
    assert page.evaluate("window.ran") is None
    assert (requests, complaints) == ([page.url], [])


def test_the_policy_stops_markup_that_was_not_escaped(page, hostile_run):
    Path("beside.js").write_text("window.ran = 1")
    show(page, hostile_run.replace("<main>", f"<main>{HOSTILE}<script src=beside.js></script>"))
    assert page.locator("img").count() == 1
    assert page.evaluate("window.ran") is None


@pytest.mark.parametrize("fixture", ["hostile_run", "hostile_sweep"])
def test_the_page_fits_a_phone(page, fixture, request):
    page.set_viewport_size({"width": 360, "height": 700})
    show(page, request.getfixturevalue(fixture))
    page.evaluate("document.querySelectorAll('details').forEach(details => details.open = true)")
    assert page.evaluate("document.documentElement.scrollWidth") <= 360


@pytest.mark.parametrize(("width", "height", "seen"), [(1280, 720, "#ranking .best"), (360, 700, "#verdict")])
def test_the_answer_is_on_the_first_screen(page, graded_sweep, width, height, seen):
    page.set_viewport_size({"width": width, "height": height})
    page.goto(de.report(graded_sweep).as_uri())
    box = page.locator(seen).bounding_box()
    assert box["y"] + box["height"] < height
    page.evaluate("document.querySelectorAll('details').forEach(details => details.open = true)")
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert page.evaluate("window.ran") is None


def test_the_filter_keeps_the_questions_that_a_configuration_got_right_or_wrong(page, graded_sweep):
    def shown(state):
        page.locator(f".filter input[value={state}]").check()
        return page.locator(".question:visible .asked small").all_inner_texts()

    page.goto(de.report(graded_sweep).as_uri())
    assert (len(shown("all")), len(shown("right")), shown("wrong") + shown("unanswered")) == (13, 12, ["q15"])
    page.locator("#filter-configuration").select_option(index=2)
    assert shown("right") == ["q15"]
