import pytest
from playwright.sync_api import expect

from tests.deployments import browser
from tests.deployments.fakes import ColorBackend, png
from tests.deployments.page.helpers import PICTURE


@pytest.fixture(scope="package")
def chromium():
    with browser.chromium() as running:
        yield running


@pytest.fixture
def page(chromium, server):
    """It fails the test if a script throws, or asks for anything from elsewhere."""
    server.configure(ColorBackend())
    problems = []

    def refuse(route):
        problems.append(route.request.url)
        route.abort()

    with chromium.new_context(permissions=["clipboard-read", "clipboard-write"]) as context:
        context.route(lambda url: not url.startswith(f"{server.url}/"), refuse)
        page = context.new_page()
        page.on("pageerror", lambda error: problems.append(error))
        page.set_default_timeout(120_000)
        expect.set_options(timeout=120_000)  # Assertions have a timeout of their own.
        yield page
    assert problems == []


@pytest.fixture
def image(tmp_path):
    (path := tmp_path / 'it\'s "a", b;c.png').write_bytes(png(PICTURE))
    return path
