"""The page in a real browser."""

import os
import shutil
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

from camera import wait_for
from edge_fsdil import Classifier
from services import Served

NAMES = {"red": "<b>x</b>", "green": "a/b #[red]", "blue": "夜"}
SCREENS = {
    "phone": {"viewport": {"width": 360, "height": 740}, "is_mobile": True, "has_touch": True},
    "desktop": {"viewport": {"width": 1280, "height": 800}},
}


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    assert program, "Chromium is missing: tools/test.sh installs it"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.mark.parametrize("screen", SCREENS)
def test_capture_learn_swap_and_roll_back(browser, screen, home, spawn, camera, tmp_path):
    expect.set_options(timeout=60_000)
    for old, new in NAMES.items():
        Classifier(home).rename_class(old, new)
    served = Served(spawn, home, camera.url, "--token", "sesame", token="sesame")
    page, requested, errors = browser.new_page(**SCREENS[screen]), [], []
    page.on("request", lambda request: requested.append(request.url))
    page.on("pageerror", lambda error: errors.append(error))
    if screen == "phone":
        page.goto(f"{served.url}/#token=sesame")
    else:
        page.goto(served.url)
        page.get_by_label("This device's token").fill("sesame")
        page.get_by_role("button", name="Open").click()
    expect(page.locator("#state")).to_have_text("<b>x</b>")
    wait_for(lambda: page.evaluate("document.querySelector('#frame').naturalWidth") == 64)

    page.get_by_role("button", name="Draw region").click()
    view = page.locator("#frame").bounding_box()
    page.mouse.move(view["x"] + 0.1 * view["width"], view["y"] + 0.1 * view["height"])
    page.mouse.down()
    page.mouse.move(view["x"] + 0.9 * view["width"], view["y"] + 0.8 * view["height"])
    page.mouse.up()
    expect(page.locator("#region-note")).to_contain_text("has changed")
    assert served.get("status")["roi"] == pytest.approx([0.1, 0.1, 0.8, 0.7], abs=0.01)

    dropping = page.get_by_role("button", name="Drop this shot")
    for taken, (color, name) in enumerate(NAMES.items(), 1):
        camera.show(color, "night")
        page.wait_for_timeout(400)
        page.get_by_role("button", name=f"Capture {name}").click()
        expect(dropping).to_have_count(4 * taken)
    dropping.first.click()
    expect(dropping).to_have_count(11)
    page.get_by_role("button", name="Learn").click()
    expect(page.get_by_role("alert")).to_contain_text("name is empty")
    page.screenshot(path=Path(os.environ.get("SCREENSHOTS", tmp_path), f"{screen}.png"), full_page=True)
    assert page.evaluate("document.documentElement.scrollWidth") <= SCREENS[screen]["viewport"]["width"]

    page.get_by_label("Domain").fill("<i>night</i>")
    page.get_by_role("button", name="Learn").click()
    expect(page.locator("#progress")).to_be_visible()
    expect(page.locator("#outcome")).to_contain_text("Learned version 5. On 11 held-out frames")
    expect(page.locator("#detail")).to_contain_text("version 5")
    expect(page.locator("#state")).to_have_text("夜")
    expect(page.locator("#history")).to_contain_text("<i>night</i>")
    expect(dropping).to_have_count(0)

    page.get_by_role("button", name="Use version 4").click()
    expect(page.locator("#detail")).to_contain_text("version 4")
    expect(page.locator("#timeline li").first).to_contain_text("version 4")
    assert page.locator("b, i").count() == 0 and not errors
    assert all(url.startswith((served.url, "blob:")) for url in requested)
    page.close()
