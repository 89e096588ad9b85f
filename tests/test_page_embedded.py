"""The page behind a proxy's prefix, and in another site's frame."""

from contextlib import closing

import httpx
import pytest
from playwright.sync_api import expect

from edge_fsdil import EdgeFsdilError
from hubs import Mock

pytest_plugins = ["browsing"]

FIRST_WORDS = "Which camera should it watch?"


def test_a_prefix_without_its_last_slash(owner, start, tmp_path):
    served = start(tmp_path, token="sesame")

    def as_a_proxy(route):
        _, has_prefix, rest = route.request.url.partition("/cam")
        route.continue_(url=served.url + (rest or "/")) if has_prefix else route.fulfill(status=404)

    owner.url = served.url
    owner.page.route(f"{served.url}/**", as_a_proxy)
    owner.page.goto(f"{served.url}/cam#token=sesame", wait_until="commit")
    owner.sees(FIRST_WORDS)
    assert owner.page.url.startswith(f"{served.url}/cam/#")


def test_only_the_sites_that_are_named_may_frame_it(browser, start, tmp_path):
    class Dashboard(Mock):
        def answer(self, request, path):
            return 200, f'<iframe src="{served.url}/#token=sesame">'.encode(), {"Content-Type": "text/html"}

    with Dashboard() as dashboard, closing(browser.new_page()) as page:
        named = dashboard.url.replace("127.0.0.1", "localhost")
        served = start(tmp_path, token="sesame", allowed_frames=f"https://other.example, {named}/")
        page.goto(named)
        expect(page.frame_locator("iframe").locator("main")).to_contain_text(FIRST_WORDS)
        with page.expect_console_message(lambda line: "frame-ancestors" in line.text):
            page.goto(dashboard.url)
        assert httpx.get(f"{served.url}/api/site", headers={"origin": named}, trust_env=False).status_code == 403
    with pytest.raises(EdgeFsdilError, match="allowed_frames"):
        start(tmp_path, allowed_frames="https://a.example; script-src *")
