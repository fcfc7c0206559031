import base64
import subprocess
from dataclasses import replace

import numpy as np
import pytest
import safetensors
from PIL import Image
from playwright.sync_api import expect

from tests.deployments import browser
from tests.deployments.fakes import ColorBackend, png
from vlmtap.errors import TooLargeError, UnavailableError
from vlmtap.types.engine_info import ImageView
from vlmtap.types.settings import EditSettings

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
        page.set_default_timeout(120_000)
        yield page
    assert problems == []


@pytest.fixture
def image(tmp_path):
    (path := tmp_path / 'it\'s "a", b;c.png').write_bytes(png(PICTURE))
    return path


def color(page, place, canvas="#map"):
    script = """(canvas, [x, y]) =>
        [...canvas.getContext("2d").getImageData(x * canvas.width, y * canvas.height, 1, 1).data]"""
    return np.array(page.eval_on_selector(canvas, script, list(place)))


def hottest(page):
    return max((RED, GREEN, BLUE), key=lambda place: color(page, place)[0])


def start(page, server, image, prompt, view=None):
    page.goto(server.url)
    browser.run(page, image, prompt)
    if view:
        browser.pick_view(page, view)


def choose(page, file):
    page.set_input_files("#file", file)
    browser.wait_until_idle(page)


def shown(page):
    return [name for name in ("answer", "map", "snippet", "error") if page.is_visible(f"#{name}")]


@pytest.mark.parametrize("edits", [(), ("layer.0:generated+scale[2]",)])
def test_a_word_shows_where_the_model_looked_as_it_chose_it(server, page, image, edits):
    server.backend.info = replace(server.backend.info, default_edit_settings=EditSettings(edits=edits))
    start(page, server, image, "r go b")
    assert page.inner_text("#title") == "Where it looked for the whole answer, at layer.3"
    for word, place in (("r", RED), ("go", GREEN), ("b", BLUE)):
        browser.pick_word(page, word)
        assert (page.inner_text("#chosen"), hottest(page)) == (f"“{word}”", place)
    assert page.inner_text("#about").startswith("50.0% of the attention went to the image, and 25.0% to the")
    page.select_option("#head", "0")
    browser.click_picture(page, *BLUE)
    assert page.inner_text("#patch p") == "6.3% of the attention"
    browser.pick_layer(page, "layer.0")
    assert (page.inner_text("#title"), hottest(page)) == ("Where it looked for “b”, at layer.0", BLUE)
    # One request a word. Only a service that edits generates the answer again.
    assert [request.sampling.max_new_tokens for request in server.backend.requests] == [64] + [
        64 * bool(edits)
    ] * 4


def test_the_lens_writes_each_patch_s_word_on_it_and_the_keyboard_reaches_them(server, page, image):
    start(page, server, image, "r", "Lens")
    assert "".join(page.locator("#labels span").all_inner_texts()) == "rrgg" * 2 + "bbbb" * 2
    label, whole = page.locator("#labels span").nth(7).bounding_box(), page.locator("#map").bounding_box()
    place = [(label[at] - whole[at]) / whole[size] for at, size in (("x", "width"), ("y", "height"))]
    np.testing.assert_allclose(place, [0.75, 0.25], atol=0.01)

    page.focus("#layer")
    for key in ("End", "Tab", "ArrowDown", "ArrowDown", "ArrowRight", "ArrowRight", "ArrowUp", "ArrowUp"):
        page.keyboard.press(key)
        browser.wait_until_idle(page)
    assert "".join(page.locator("#labels span").all_inner_texts()) == "RRGG" * 2 + "BBBB" * 2
    assert page.inner_text("#patch").split()[:5] == ["Patch", "0,", "2", "G", "100.0%"]
    taps = server.backend.requests[-1].taps
    assert {"final=final:16..32+logits+softmax+top5", "layer_3=layer.3:16..32+norm+logits+softmax+top5"} < {
        *taps
    }


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_similarity_follows_the_token_the_patch_and_the_layer(server, page, image, dtype):
    server.configure(ColorBackend(dtype))
    start(page, server, image, "rg", "Similarity")
    assert (hottest(page), page.inner_text("#low"), page.inner_text("#high")) == (GREEN, "0.00", "1.00")
    assert page.inner_text("#title") == "Similarity to the prompt's last token, “g”, at layer.3"
    page.locator("#tokens button").first.click()
    browser.wait_until_idle(page)
    assert hottest(page) == RED
    browser.pick_layer(page, "final")
    assert (page.inner_text("#layer-name"), hottest(page)) == ("final", BLUE)
    browser.click_picture(page, *GREEN)
    assert (page.inner_text("#chosen"), hottest(page)) == ("patch 0, 3", GREEN)
    assert len(server.backend.requests) == 3


def test_principal_components_are_those_of_numpy(server, page, image):
    start(page, server, image, "r", "Components")
    rows = np.random.default_rng(0).normal(size=(50, 6)) * [9, 5, 3, 1, 1, 1] + 4
    script = "async (rows) => (await import('./page/vectors.js')).principalScores(rows, 3)"
    left, singular, _ = np.linalg.svd(rows - rows.mean(0), full_matrices=False)
    np.testing.assert_allclose(
        np.abs(page.evaluate(script, rows.tolist())), np.abs(left * singular).T[:3], atol=1e-6
    )
    red, green, blue, also_blue = (color(page, place) for place in (RED, GREEN, BLUE, (0.8, 0.8)))
    assert min(np.abs(a - b).max() for a, b in ((red, green), (red, blue), (green, blue))) > 50
    assert np.abs(blue - also_blue).max() <= 1


def test_the_map_covers_what_a_model_that_crops_or_pads_saw(server, page, image):
    server.backend.view = ImageView("last", "crop")
    start(page, server, image, "r")
    assert [np.ptp(color(page, (x, 0.2))[:3]) > 0 for x in (0.24, 0.26)] == [False, True]
    server.backend.view = ImageView("last", "pad")
    browser.run(page, image, "r")
    box = page.locator("#map").bounding_box()
    browser.click_picture(page, 0.9, 0.1)
    assert (round(box["width"] / box["height"], 2), page.inner_text("#patch h2")) == (1, "Patch 0, 3")


def test_a_picture_is_upright_and_opaque_as_for_the_model(server, page, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(PICTURE)).save(turned := tmp_path / "a.webp", lossless=True, exif=exif)
    page.emulate_media(color_scheme="dark")
    start(page, server, turned, "g")
    box = page.locator("#map").bounding_box()
    assert (round(box["width"] / box["height"], 2), hottest(page)) == (2, GREEN)
    assert [color(page, place, "#preview")[:3].argmax() for place in (RED, GREEN, BLUE)] == [0, 1, 2]
    (clear := tmp_path / "clear.png").write_bytes(png(np.zeros((8, 8, 4), np.uint8)))
    choose(page, clear)
    assert color(page, RED, "#preview").tolist() == [255] * 4


def test_nothing_old_stays_after_a_failure_or_a_new_photo(server, page, image):
    start(page, server, image, "r")
    server.backend.errors = [UnavailableError("busy")]
    browser.pick_view(page, "Lens")
    assert shown(page) == ["answer", "error"]
    browser.pick_layer(page, "layer.1")
    assert shown(page) == ["answer", "map", "snippet"]
    server.backend.errors = [UnavailableError("busy")]
    browser.run(page, image, "g")
    assert shown(page) == ["error"]
    browser.run(page, image, "g")
    # A browser reports no change if the input still holds the file that is chosen.
    assert page.input_value("#file") == ""
    choose(page, image)
    assert shown(page) == []

    page.route("**/v1/*", lambda route: route.abort("connectionrefused"))
    browser.run(page, image, "g")
    assert page.inner_text("#error").startswith(f"No answer from {server.url.removeprefix('http://')}. Check")


def test_a_cut_answer_says_so_and_tokens_are_whole_characters(server, page, image):
    page.goto(server.url)
    page.fill("#new-tokens", "4")
    browser.run(page, image, "é 猫:")
    assert page.text_content("#answer") == "é \\xe7"
    assert page.inner_text("#cut").startswith("The answer was cut off at 4 tokens.")
    page.click("#more")
    browser.wait_until_idle(page)
    # It now ends with the last token that it may write.
    assert (page.text_content("#answer"), page.is_visible("#cut")) == ("é 猫:", False)
    browser.pick_view(page, "Similarity")
    assert page.locator("#tokens button").all_inner_texts() == ["é", "␣", "猫", ":"] * 2


def test_a_phone_shows_the_answer_beside_the_map_and_hides_no_token(server, page, image):
    page.set_viewport_size({"width": 360, "height": 640})
    start(page, server, image, "red, green and blue, " * 3)
    for part in ("#answer", "#map"):
        expect(page.locator(part)).to_be_in_viewport(ratio=0.99)
    browser.pick_view(page, "Similarity")
    hidden = "(box) => [box.scrollWidth - box.clientWidth, box.scrollHeight - box.clientHeight]"
    assert (page.eval_on_selector("#tokens", hidden), page.eval_on_selector("html", hidden)[0]) == ([0, 0], 0)


@pytest.mark.parametrize("embedded", [True, False])
def test_markup_stays_text_and_the_copied_request_runs(server, page, image, embedded, monkeypatch, capsys):
    page.goto(server.url)
    page.fill("#new-tokens", "200")
    browser.run(page, image, MARKUP)
    assert page.text_content("#answer") == MARKUP
    browser.pick_view(page, "Similarity")
    assert (page.locator("main b, main img").count(), page.title()) == (0, "vlmtap")
    (folder := image.parent / "elsewhere").mkdir()
    monkeypatch.chdir(folder)
    if not embedded:
        page.uncheck("#embed")
        with page.expect_download() as download:
            page.click("#save")
        download.value.save_as(download.value.suggested_filename)
    before = set(folder.iterdir())

    def copied():
        page.click("#copy")
        expect(page.locator("#copy")).to_have_text("Copied")
        return page.evaluate("navigator.clipboard.readText()")

    assert subprocess.run(["sh", "-c", copied()], check=True, capture_output=True).stdout == b""
    page.get_by_text("Python").click()
    exec(copied(), {})
    assert capsys.readouterr().out == f"{MARKUP}\ntorch.Size([2, 8, 4, 4])\n"
    from_page, *_, from_curl, from_python = server.backend.requests
    assert from_curl == from_python == replace(from_page, taps=("similarity=layer.3:all",))
    (written,) = set(folder.iterdir()) - before
    assert "similarity.patches" in dict(safetensors.deserialize(written.read_bytes()))


def test_a_key_a_dropped_file_a_refusal_and_a_reply_too_large_for_all_layers(server, page):
    server.configure(ColorBackend(), api_key="secret")
    server.backend.errors = [UnavailableError("<b>busy</b>")]
    page.goto(server.url)
    drop = """(data) => {
        const dataTransfer = new DataTransfer(), bytes = Uint8Array.from(atob(data), (c) => c.charCodeAt(0));
        dataTransfer.items.add(new File([bytes], "a.png", {type: "image/png"}));
        document.dispatchEvent(new DragEvent("drop", {dataTransfer}));
    }"""
    page.evaluate(drop, base64.b64encode(png()).decode())
    page.fill("#key", "secret")
    page.press("#key", "Enter")
    page.get_by_text("<b>busy</b>").wait_for()
    page.click("#run")
    browser.wait_until_idle(page)
    server.backend.errors = [TooLargeError("too many bytes")]
    browser.pick_view(page, "Similarity")
    snippet = page.inner_text("#snippet")
    assert ("$VLMTAP_API_KEY" in snippet, "secret" in snippet) == (True, False)
    assert [len(request.taps) for request in server.backend.requests[-2:]] == [5, 1]


def test_the_api_reference_s_form_works_with_its_own_defaults(server, page):
    page.goto(f"{server.url}/docs")
    page.get_by_text("/v1/features").click()
    assert page.wait_for_selector("text=What is a cat?").is_visible()
    page.get_by_role("button", name="Try it out").click()
    page.select_option(".body-param-content-type select", "multipart/form-data")

    def execute():
        with page.expect_response("**/v1/features") as reply:
            page.get_by_role("button", name="Execute").click()
        assert reply.value.status == 200, reply.value.text()
        return server.backend.requests[-1]

    taps = page.locator("[data-property-name=taps]")
    taps.wait_for()
    server.post()
    assert server.backend.requests[0] == execute()
    for tap in ("layer.0,1", "final"):
        taps.get_by_role("button", name="Add string item").click()
        taps.locator("input[type=text]").last.fill(tap)
        taps.locator("input[type=text]").last.blur()
    assert execute().taps == ("layer.0,1", "final")
