import base64
import subprocess

import numpy as np
import pytest
from playwright.sync_api import expect

from tests.service import browser
from tests.service.fakes import ColorBackend, png
from vlmtap.errors import TooLargeError, UnavailableError
from vlmtap.service import ImageView

pytestmark = pytest.mark.browser

MARKUP = """<img src=x onerror="document.title='run'"><b>it's</b> $(touch made) `touch made` \\n\n@é;"😀"""
# Twice as wide as high: red at the top left, green at the top right, blue below.
PICTURE = np.zeros((40, 80, 3), np.uint8)
PICTURE[:20, :40, 0] = PICTURE[:20, 40:, 1] = PICTURE[20:, :, 2] = 255
RED, GREEN, BLUE = (0.2, 0.2), (0.8, 0.2), (0.2, 0.8)


@pytest.fixture(scope="module")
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
        yield page
    assert problems == []


@pytest.fixture
def image(tmp_path):
    (path := tmp_path / 'it\'s "a", b;c.png').write_bytes(png(PICTURE))
    return path


def color(page, canvas, place):
    script = """(canvas, [x, y]) =>
        [...canvas.getContext("2d").getImageData(x * canvas.width, y * canvas.height, 1, 1).data]"""
    return np.array(page.eval_on_selector(canvas, script, list(place))[:3])


def hottest(page):
    return max((RED, GREEN, BLUE), key=lambda place: color(page, "#similarity", place)[0])


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_the_map_follows_the_token_the_patch_and_the_layer(server, page, image, dtype):
    server.configure(ColorBackend(dtype))
    page.goto(server.url)
    browser.run(page, image, "rg")
    assert (hottest(page), page.inner_text("#low"), page.inner_text("#high")) == (GREEN, "0.00", "1.00")
    page.locator("#tokens button").first.click()
    assert hottest(page) == RED
    browser.pick_layer(page, 4)
    assert (page.inner_text("#layer-name"), hottest(page)) == ("final", BLUE)
    browser.click_picture(page, *GREEN)
    assert (page.inner_text("#chosen"), hottest(page)) == ("patch 0, 3", GREEN)
    assert len(server.backend.requests) == 1


def test_principal_components_are_those_of_numpy(server, page, image):
    page.goto(server.url)
    rows = np.random.default_rng(0).normal(size=(50, 6)) * [9, 5, 3, 1, 1, 1] + 4
    script = "async (rows) => (await import('./page/vectors.js')).principalScores(rows, 3)"
    left, singular, _ = np.linalg.svd(rows - rows.mean(0), full_matrices=False)
    np.testing.assert_allclose(
        np.abs(page.evaluate(script, rows.tolist())), np.abs(left * singular).T[:3], atol=1e-6
    )
    browser.run(page, image, "r")
    red, green, blue, also_blue = (color(page, "#pca", place) for place in (RED, GREEN, BLUE, (0.8, 0.8)))
    assert min(np.abs(a - b).max() for a, b in ((red, green), (red, blue), (green, blue))) > 50
    assert np.array_equal(blue, also_blue)


def test_a_cropping_model_colours_only_what_it_saw(server, page, image):
    server.backend.view = ImageView("last", "crop")
    page.goto(server.url)
    browser.run(page, image, "r")
    assert [np.ptp(color(page, "#similarity", (x, 0.2))) > 0 for x in (0.24, 0.26)] == [False, True]


def test_markup_stays_text_on_the_page_and_in_the_copied_request(server, page, image):
    page.goto(server.url)
    page.fill("#new-tokens", "200")
    browser.run(page, image, MARKUP)
    assert page.text_content("#answer") == MARKUP
    assert (page.locator("main b, main img:not(#preview)").count(), page.title()) == (0, "vlmtap")

    def copied():
        page.click("#copy")
        expect(page.locator("#copy")).to_have_text("Copied")
        return page.evaluate("navigator.clipboard.readText()")

    subprocess.run(["sh", "-c", copied()], cwd=image.parent, check=True, capture_output=True)
    page.get_by_text("Python").click()
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(image.parent)
        exec(copied(), {})
    from_page, from_curl, from_python = server.backend.requests
    assert from_curl == from_python
    assert (from_curl.prompt, from_curl.images) == (from_page.prompt, from_page.images)
    assert (from_curl.taps, from_curl.sampling) == (("layer.3:all",), from_page.sampling)
    assert list(image.parent.iterdir()) == [image]


def test_a_key_a_dropped_file_a_refusal_and_a_reply_too_large_for_all_layers(server, page):
    server.configure(ColorBackend(), api_key="secret")
    server.backend.errors = [UnavailableError("<b>busy</b>"), TooLargeError("too many bytes")]
    page.goto(server.url)
    page.fill("#key", "secret")
    drop = """(data) => {
        const dataTransfer = new DataTransfer(), bytes = Uint8Array.from(atob(data), (c) => c.charCodeAt(0));
        dataTransfer.items.add(new File([bytes], "a.png", {type: "image/png"}));
        document.dispatchEvent(new DragEvent("drop", {dataTransfer}));
    }"""
    page.evaluate(drop, base64.b64encode(png()).decode())
    page.click("#run")
    page.get_by_text("<b>busy</b>").wait_for()
    page.click("#run")
    snippet = page.wait_for_selector("#snippet").inner_text()
    assert ("$VLMTAP_API_KEY" in snippet, "secret" in snippet) == (True, False)
    assert [len(request.taps) for request in server.backend.requests] == [5, 5, 1]


def test_the_api_reference_shows_the_routes(server, page):
    page.goto(f"{server.url}/docs")
    page.get_by_text("/v1/features").click()
    assert page.wait_for_selector("text=What is a cat?").is_visible()
