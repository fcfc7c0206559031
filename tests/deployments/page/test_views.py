import subprocess
from dataclasses import replace

import numpy as np
import pytest
import safetensors
from PIL import Image
from playwright.sync_api import expect

from tests.deployments import browser
from tests.deployments.fakes import ColorBackend, png
from tests.deployments.page.helpers import (
    BLUE,
    GREEN,
    MARKUP,
    PHONE,
    PICTURE,
    RED,
    color,
    copied,
    hottest,
    paste_into_python,
    start,
    transfer,
)
from vlmtap.errors import TooLargeError, UnavailableError
from vlmtap.types.engine_info import ImageView
from vlmtap.types.settings import EditSettings

pytestmark = pytest.mark.browser


class WordBackend(ColorBackend):
    """The lens reads three different words at one layer, and one word or punctuation at the others."""

    def __init__(self, wordy):
        super().__init__()
        self._wordy = wordy

    async def detokenize(self, token_ids):
        words = {1: " red", 2: " green", 3: "青", 4: " and", 5: ",", 6: "...\n"}
        texts = await super().detokenize(token_ids)
        return [words.get(token, text) for token, text in zip(token_ids, texts, strict=True)]

    async def extract(self, request, limits):
        record = await super().extract(request, limits)
        for name, indices in record.indices.items():
            first = 1 if record.columns[name].tap.startswith(f"{self._wordy}:") else 4
            indices[:, 0] = indices.new_tensor([first + row % 3 for row in range(len(indices))])
        return record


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


def test_the_last_used_word_shows_its_own_map_after_another_view(server, page, image):
    start(page, server, image, "r go b")
    browser.pick_word(page, "go")
    for view in ("Lens", "Components"):
        browser.pick_view(page, view)
        browser.pick_word(page, "go")
        assert (page.inner_text("#chosen"), hottest(page)) == ("“go”", GREEN)
    browser.pick_word(page, "go")
    assert page.inner_text("#chosen") == "the whole answer"


@pytest.mark.parametrize("wordy", ["layer.2", "final"])
def test_the_lens_opens_on_the_layer_with_the_most_different_words(server, page, image, wordy):
    server.configure(WordBackend(wordy))
    start(page, server, image, "r")
    browser.pick_layer(page, "layer.0")
    browser.pick_view(page, "Lens")
    assert page.inner_text("#layer-name") == wordy
    assert set(page.locator("#labels span").all_inner_texts()) == {"red", "green", "青"}
    browser.pick_layer(page, "layer.1")
    browser.run(page, image, "g")
    assert page.inner_text("#layer-name") == "layer.1"
    browser.pick_view(page, "Attention")
    assert page.inner_text("#layer-name") == "layer.0"


@pytest.mark.parametrize("fit", ["stretch", "crop"])
def test_a_panorama_s_lens_is_readable_on_a_phone(server, page, image, fit):
    server.backend.view = ImageView("last", fit)
    image.write_bytes(png(PICTURE.repeat(6, axis=1)))
    page.set_viewport_size(PHONE)
    start(page, server, image, "r", "Lens")
    for label in page.locator("#labels span").all()[::5]:
        expect(label).to_be_in_viewport(ratio=0.99)
        assert min(label.bounding_box()["height"], label.bounding_box()["width"] / 2) >= 18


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


def test_similarity_gives_the_cosines_as_numbers(server, page, image):
    yellow_below = PICTURE.copy()
    yellow_below[20:] = 255, 255, 0
    image.write_bytes(png(yellow_below))
    start(page, server, image, "g", "Similarity")
    numbers = ["0.00", "0.00", "1.00", "1.00"] * 2 + ["0.71"] * 8
    assert page.locator("#labels span").all_inner_texts() == numbers
    browser.click_picture(page, *GREEN)
    nearest = [" ".join(line.split()) for line in page.locator("#patch .guess").all_inner_texts()]
    assert nearest[2:4] == ["patch 1, 3 1.00", "patch 2, 0 0.71"]
    page.hover("#map", position={"x": 5, "y": 5})
    assert page.get_attribute("#map", "title") == "0.00"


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


def test_write_more_continues_the_shown_answer_and_keeps_an_edited_prompt(server, page, image):
    page.goto(server.url)
    page.fill("#new-tokens", "2")
    browser.run(page, image, "rgb")
    page.fill("#prompt", "my next question")
    page.click("#more")
    browser.wait_until_idle(page)
    assert (page.text_content("#answer"), page.input_value("#prompt")) == ("rgb", "my next question")


def test_pasted_text_keeps_the_photo_and_a_pasted_image_replaces_it(server, page, image):
    start(page, server, image, "r")
    # An office program puts a picture of the text on the clipboard too.
    office = {"text/plain": "What is it?\n", "text/html": "<table><tr><td>What is it?</td></tr></table>"}
    assert transfer(page, "paste", "#prompt", png(), texts=office)
    assert (page.is_visible("#answer"), page.get_attribute("#preview", "width")) == (True, "80")
    from_browser = {"text/plain": "https://example.com/a", "text/html": '<img src="https://example.com/a">'}
    for width, texts in enumerate(({}, {"text/plain": "/home/me/image.png"}, from_browser), 10):
        assert not transfer(page, "paste", "#prompt", png(PICTURE[:, :width]), texts=texts)
        assert page.get_attribute("#preview", "width") == str(width)


@pytest.mark.parametrize("screen", [PHONE, {"width": 1280, "height": 640}], ids=["phone", "laptop"])
def test_the_result_of_a_pick_is_on_screen(server, page, image, screen):
    image.write_bytes(png(PICTURE.repeat(3, axis=0)))
    page.set_viewport_size(screen)
    page.goto(server.url)
    page.fill("#new-tokens", "400")
    browser.run(page, image, "go\n" + "red, green and blue\n" * 15)
    browser.pick_word(page, "go")
    expect(page.locator("#map")).to_be_in_viewport(ratio=0.99)
    for view in ("Lens", "Similarity"):
        browser.pick_view(page, view)
        browser.click_picture(page, *RED)
        for part in ("#patch", "#map"):
            expect(page.locator(part)).to_be_in_viewport(ratio=0.99)
    page.locator("#tokens button").last.click()
    browser.wait_until_idle(page)
    expect(page.locator("#map")).to_be_in_viewport(ratio=0.99)


def test_a_phone_shows_the_answer_beside_the_map_and_hides_no_token(server, page, image):
    page.set_viewport_size(PHONE)
    start(page, server, image, "red, green and blue, " * 3)
    for part in ("#answer", "#map"):
        expect(page.locator(part)).to_be_in_viewport(ratio=0.99)
    browser.pick_view(page, "Similarity")
    hidden = "(box) => [box.scrollWidth - box.clientWidth, box.scrollHeight - box.clientHeight]"
    assert (page.eval_on_selector("#tokens", hidden), page.eval_on_selector("html", hidden)[0]) == ([0, 0], 0)


@pytest.mark.parametrize("embedded", [True, False])
def test_markup_stays_text_and_the_copied_request_runs(server, page, image, embedded, monkeypatch, capsys):
    image.write_bytes(png(np.random.default_rng(0).integers(0, 256, (40, 80, 3), np.uint8)))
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
            page.click("#files a")
        download.value.save_as(download.value.suggested_filename)
    before = set(folder.iterdir())
    assert subprocess.run(["sh", "-c", copied(page, "curl")], check=True, capture_output=True).stdout == b""
    paste_into_python(copied(page, "Python"))
    selected = "(code) => (getSelection().selectAllChildren(code), getSelection().toString())"
    assert page.eval_on_selector("#snippet", selected).strip() == page.text_content("#snippet").strip()
    assert capsys.readouterr().out == f"{MARKUP}\ntorch.Size([2, 8, 4, 4])\n"
    from_page, *_, from_curl, from_python = server.backend.requests
    assert from_curl == from_python == replace(from_page, taps=("similarity=layer.3:all",))
    (written,) = set(folder.iterdir()) - before
    assert "similarity.patches" in dict(safetensors.deserialize(written.read_bytes()))


def test_a_key_a_dropped_file_a_refusal_and_a_reply_too_large_for_all_layers(server, page):
    server.configure(ColorBackend(), api_key="secret")
    server.backend.errors = [UnavailableError("<b>busy</b>")]
    page.goto(server.url)
    transfer(page, "drop", "body", png())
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
