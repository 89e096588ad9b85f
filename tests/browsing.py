"""An owner at the page, in a real browser: on a phone by touch, or at a desk by keyboard. The fixtures for it."""

import os
import shutil
from contextlib import ExitStack, closing
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

from edge_fsdil import Classifier
from pictures import CLASSES, shots
from services import Running

TIMEOUT_MS = 90_000
SCREENS = {
    "phone": {"viewport": {"width": 360, "height": 740}, "is_mobile": True, "has_touch": True},
    "desk": {"viewport": {"width": 1280, "height": 800}},
}
_BROWSER = {"reduced_motion": "reduce", "locale": "en-US", "timezone_id": "Europe/Berlin"}


class Owner:
    def __init__(self, browser, screen):
        self.screen, self.page = screen, browser.new_page(**SCREENS[screen], **_BROWSER)
        self.requests, self.errors = [], []
        self.page.set_default_timeout(TIMEOUT_MS)
        self.page.on("request", lambda request: self.requests.append(request.url))
        self.page.on("pageerror", lambda error: self.errors.append(error.stack))
        self.page.on("console", lambda line: "Content Security" in line.text and self.errors.append(line.text))

    def open(self, served, ending="", prefix=""):
        """With a `prefix`, the browser takes it off each request, as a proxy would."""
        self.url = served.url + prefix
        if prefix:
            self.page.route(f"{self.url}/**", lambda route: route.continue_(url=route.request.url.replace(prefix, "")))
        self.page.goto(f"{self.url}/{ending}")

    def control(self, name, role="button", within=None):
        """An open sheet hides the rest."""
        in_front = self.page.locator("dialog[open], body:not(:has(dialog[open]))")
        return (within or in_front).get_by_role(role, name=name, exact=True).first

    def press(self, name, role="button", within=None):
        control = self.control(name, role, within).and_(self.page.locator(":not(:disabled, [aria-busy])"))
        control.tap() if self.screen == "phone" else control.press("Enter")

    def visit(self, tab):
        self.press(tab, "link", self.page.get_by_role("navigation"))

    def type(self, label, text):
        self.page.get_by_label(label, exact=True).last.fill(text)

    def sees(self, text, where="body"):
        expect(self.page.locator(where)).to_contain_text(text)

    def sees_no(self, text):
        expect(self.page.locator("body")).not_to_contain_text(text)

    def picture_box(self):
        """Of the camera's whole picture, once that has come and the page is at its top."""
        self.page.wait_for_function("() => document.querySelector('.picture')?.style.getPropertyValue('--ratio')")
        self.page.evaluate("scrollTo(0, 0)")
        return self.page.locator(".canvas").bounding_box()

    def swipe(self, x, y, right, down):
        finger = self.page.context.new_cdp_session(self.page)
        for kind, share in (("touchStart", 0), ("touchMove", 0.5), ("touchMove", 1)):
            point = {"x": x + share * right, "y": y + share * down}
            finger.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": [point]})
        self.page.wait_for_timeout(150)  # a finger that lifts in motion flings the page, and that eats the next tap
        finger.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})

    def move(self, handle, right, down):
        """With a finger, by fractions of the picture."""
        picture, start = self.picture_box(), self.control(f"Move the {handle}").bounding_box()
        x, y = start["x"] + start["width"] / 2, start["y"] + start["height"] / 2
        self.swipe(x, y, right * picture["width"], down * picture["height"])

    def look(self, name):
        """Nothing sticks out sideways. With SCREENSHOTS set to a folder, keep the picture."""
        assert self.page.evaluate("document.documentElement.scrollWidth") <= SCREENS[self.screen]["viewport"]["width"]
        if folder := os.environ.get("SCREENSHOTS"):
            self.page.wait_for_timeout(500)
            self.page.screenshot(path=Path(folder, f"{self.screen}-{name}.png"))


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    assert program, "Chromium is missing: tools/test.sh installs it"
    expect.set_options(timeout=TIMEOUT_MS)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=["--disable-gpu"])


@pytest.fixture
def owner(request, browser, start):
    """On a phone by default. Afterwards: no script failed, no name became markup, and only the device was asked."""
    with closing((person := Owner(browser, getattr(request, "param", "phone"))).page):
        yield person
        assert not person.errors and person.page.locator("b, i").count() == 0
        assert all(url.startswith((person.url, "blob:")) for url in person.requests)


@pytest.fixture
def start():
    with ExitStack() as running:
        yield lambda *place, **settings: running.enter_context(closing(Running(*place, **settings)))


@pytest.fixture(scope="session")
def quick_original(tmp_path_factory, tiny_dino):
    path = tmp_path_factory.mktemp("quick") / "home"
    assert Classifier.create(path, CLASSES, tiny_dino).learn("day", shots("day", 6), method="lda").activated
    return path


@pytest.fixture
def quick_home(tmp_path, quick_original):
    """It has learned the day with `lda`, so its lessons train no prompts."""
    return shutil.copytree(quick_original, tmp_path / "home")
