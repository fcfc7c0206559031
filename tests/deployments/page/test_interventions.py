import json
import subprocess
from dataclasses import replace

import numpy as np
import pytest
from playwright.sync_api import expect

from tests.deployments import browser
from tests.deployments.fakes import ColorBackend, png
from tests.deployments.page.helpers import (
    BLUE,
    GREEN,
    PHONE,
    PICTURE,
    RED,
    blocked_positions,
    color,
    copied,
    paste_into_python,
    start,
    transfer,
)
from vlmtap.errors import BadRequestError
from vlmtap.types.settings import EditSettings

pytestmark = pytest.mark.browser

PROMPT = "I see red green blue"
POSITIONS = {"red": {0, 1, 4, 5}, "green": {2, 3, 6, 7}, "blue": set(range(8, 16))}
ALL_GREEN = png(np.full((8, 8, 3), (0, 255, 0), np.uint8))


class SeeingBackend(ColorBackend):
    """With an edit, it names the colours that are not blocked, or those that steering makes stronger.

    It has only the overview, whose patches are at positions 0 to 15.
    """

    def _fill(self, record, bound, rows, patches):
        overview = patches[16:].clone()
        overview[:16, 1] = 0
        super()._fill(record, bound, rows[16:], overview)

    async def extract(self, request, limits):
        if isinstance(request.prompt, list):
            request = replace(request, prompt=[0] * 16 + request.prompt)
        record = await super().extract(request, limits)
        del record.prompt_token_ids[:16]
        edits, tensors = request.edit_settings.edits, request.edit_settings.tensors
        if tensors:
            (direction,) = tensors.values()
            seen = [name for name, value in zip(POSITIONS, direction[0], strict=False) if value > 0]
        elif any(edit.endswith("+block") for edit in edits):
            blocked = set(range(16)) if edits[-1].endswith(":image+block") else blocked_positions(edits)
            seen = [name for name, positions in POSITIONS.items() if positions - blocked]
        else:
            return record
        text = " ".join(["I see", *seen])
        return replace(record, output_text=text, output_token_ids=[*text.encode(), self.END])


@pytest.fixture
def backend(server, page):
    server.configure(SeeingBackend())
    return server.backend


def answers(page):
    return [page.text_content(part) for part in ("#answer", "#edited", "#edited-note")]


def last_edits(backend):
    return backend.requests[-1].edit_settings.edits


def click(page, name):
    page.get_by_role("button", name=name).click()
    browser.wait_until_idle(page)


def test_blocking_patches_shows_both_answers_side_by_side(server, backend, page, image):
    start(page, server, image, PROMPT, "Block")
    assert answers(page) == [PROMPT, "", "Mark patches on the picture."]
    browser.click_picture(page, *RED)
    assert answers(page) == [PROMPT, PROMPT, "The answer is the same."]
    assert last_edits(backend) == ("layer.0..4.attention[all]:0+block",)
    browser.click_picture(page, *RED)
    browser.drag_over_picture(page, (0.6, 0.4), (1.05, 0.1))
    assert answers(page) == [PROMPT, "I see red blue", ""]
    assert (page.inner_text("#edited mark").strip(), page.inner_text("#chosen")) == (
        "blue",
        "4 of 16 patches",
    )
    assert [color(page, place)[:3].max() > 200 for place in (RED, GREEN, BLUE)] == [True, False, True]
    left, right = (page.locator(part).bounding_box() for part in ("#answer", "#edited"))
    assert (left["y"], left["x"] + left["width"] < right["x"]) == (right["y"], True)

    browser.pick_layer(page, "layer.2")
    assert last_edits(backend) == ("layer.2..4.attention[all]:2,3,6,7+block",)
    click(page, "Invert")
    browser.run(page, image, PROMPT)
    assert page.inner_text("#chosen") == "0 of 16 patches"  # A photo that is chosen again is a new one.
    click(page, "Invert")
    assert answers(page)[1:] == ["I see", "The answer ends sooner."]
    page.fill("#prompt", "Another prompt")
    click(page, "Run")
    assert last_edits(backend) == ("layer.2..4.attention[all]:image+block",)
    click(page, "Clear")
    assert (page.text_content("#edited"), page.is_visible("#snippet")) == ("", False)
    browser.pick_word(page, "prompt")
    assert (page.is_visible("#edited-box"), page.inner_text("#chosen")) == (False, "“prompt”")


def test_the_keyboard_marks_patches_and_the_service_s_own_edits_stay(server, backend, page, image):
    own = "layer.0:generated+scale[2]"
    points = {
        name: point for name, point in backend.info.catalog.points.items() if name != "layer.1.attention"
    }
    catalog = replace(backend.info.catalog, points=points)
    backend.info = replace(backend.info, catalog=catalog, default_edit_settings=EditSettings(edits=(own,)))
    start(page, server, image, PROMPT, "Block")
    for key in ("ArrowDown", "ArrowRight", "Space", "ArrowDown", "Enter", "ArrowDown"):
        page.press("#map", key)
        browser.wait_until_idle(page)
    assert last_edits(backend) == (own, "layer.0,2,3.attention[all]:1,5+block")
    # Moving without marking asks nothing.
    assert sum(len(request.edit_settings.edits) == 2 for request in backend.requests) == 2


def test_a_new_mark_cancels_the_last_request_and_a_refusal_leaves_no_old_answer(server, backend, page, image):
    start(page, server, image, PROMPT, "Block")
    held = []
    with page.expect_request("**/v1/features"):
        page.route("**/v1/features", lambda route: route.fallback() if held else held.append(route))
        page.click("#map", position={"x": 5, "y": 5})
    with page.expect_event("requestfailed"):
        browser.drag_over_picture(page, (0.1, 0.1), (0.4, 0.4))
    held[0].abort()
    assert (page.text_content("#edited"), page.is_visible("#error")) == ("I see green blue", False)
    backend.errors = [BadRequestError(f"edit {','.join(map(str, range(99)))}: compiled")]
    browser.click_picture(page, *BLUE)
    assert (page.inner_text("#error"), answers(page)[1:]) == ("edit 0,1,2,3,4,…: compiled", ["", ""])
    assert (page.is_visible("#map"), page.is_visible("#snippet")) == (True, False)


def test_steering_adds_the_difference_of_the_two_photos_mean_rows(server, backend, page, image):
    start(page, server, image, PROMPT, "Steer")
    assert answers(page)[1:] == ["", "Choose a second photo."]
    transfer(page, "drop", "#second-drop", b"no image")
    assert (page.is_visible("#error"), page.is_visible("#second-drop")) == (True, True)
    transfer(page, "paste", "body", ALL_GREEN)
    assert answers(page) == [PROMPT, "I see green", ""]
    assert [color(page, RED, canvas)[:3].argmax() for canvas in ("#preview", "#second-drop canvas")] == [0, 1]
    page.press("#strength", "ArrowRight")
    browser.pick_layer(page, "layer.2")
    assert last_edits(backend) == ("layer.2:image+add[to_second_photo,1.25]",)
    rows = 16 + len(PROMPT)  # The backend's mean is over all rows of the prompt.
    np.testing.assert_allclose(
        backend.requests[-1].edit_settings.tensors["to_second_photo"],
        np.array([[-4, 12, -8, 0, 0, 0, 0, 0]]) / rows,
        atol=1e-6,
    )
    # One request for each photo brings its means at every layer.
    assert sum(request.taps[0].endswith(":mean") for request in backend.requests) == 2


@pytest.mark.parametrize(("view", "embedded"), [("Block", True), ("Steer", True), ("Steer", False)])
def test_the_copied_intervention_runs(server, backend, page, image, view, embedded, monkeypatch, capsys):
    start(page, server, image, PROMPT, view)
    if view == "Block":
        browser.drag_over_picture(page, (0.1, 0.1), (0.9, 0.4))
    else:
        browser.choose_second_photo(page, {"name": image.name, "mimeType": "image/png", "buffer": ALL_GREEN})
    shown, from_page = page.text_content("#edited"), backend.requests[-1].edit_settings
    (folder := image.parent / "elsewhere").mkdir()
    monkeypatch.chdir(folder)
    page.set_checked("#embed", embedded)
    program = copied(page, "Python")
    for link in [] if embedded else page.locator("#files a").all():
        with page.expect_download() as download:
            link.click()
        download.value.save_as(download.value.suggested_filename)
    paste_into_python(program)
    reply = subprocess.run(["sh", "-c", copied(page, "curl")], check=True, capture_output=True).stdout
    assert capsys.readouterr().out.strip() == json.loads(reply)["output_text"] == shown != PROMPT
    for request in backend.requests[-2:]:
        assert request.edit_settings.edits == from_page.edits
        np.testing.assert_equal(request.edit_settings.tensors, from_page.tensors)


def test_a_phone_keeps_both_answers_in_sight_while_a_patch_is_marked(server, backend, page, image):
    image.write_bytes(png(PICTURE.repeat(3, axis=0)))
    page.set_viewport_size(PHONE)
    start(page, server, image, PROMPT, "Block")
    page.eval_on_selector("#map", "(map) => scrollBy(0, map.getBoundingClientRect().top - 150)")
    browser.click_picture(page, *BLUE)
    for part in ("#answer", "#edited", "#map"):
        expect(page.locator(part)).to_be_in_viewport(ratio=0.99)
    assert page.eval_on_selector("html", "(page) => page.scrollWidth - page.clientWidth") == 0


def test_without_an_answer_there_is_nothing_to_compare(server, backend, page, image):
    start(page, server, image, PROMPT, "Block")
    page.fill("#new-tokens", "0")
    click(page, "Run")
    assert [page.is_disabled(f"[value={view}]") for view in ("lens", "block", "steer")] == [False, True, True]
    assert page.is_checked("[value=attention]")
