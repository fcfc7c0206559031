"""The maps of models that crop, pad or tile, against the pixels that their own processors make."""

import numpy as np
import pytest
import transformers
from PIL import Image

from tests.deployments import browser
from tests.deployments.fakes import ReferenceBackend, png
from tests.deployments.page.helpers import blocked_positions
from tests.tiny import build

pytestmark = pytest.mark.browser

# A pixel's red and green are its x and y, so a patch's colour says where it came from.
# Blue fills the top right quarter.
PICTURE = np.zeros((128, 256, 3), np.uint8)
PICTURE[..., 0], PICTURE[..., 1] = np.arange(256), 2 * np.arange(128)[:, None]
PICTURE[:64, 128:, 2] = 255

_BLUE_CORNERS = """(canvas) => {
    const { data, width, height } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
    const blue = [];
    for (let at = 0; at < width * height; at++) if (data[4 * at + 2] > 220) blue.push(at);
    return [blue[0], blue.at(-1)].map((at) => [(at % width) / width, Math.floor(at / width) / height]);
}"""


def checkpoint(family, pads, folder):
    build(family, folder, layers=1)
    if pads:
        processor = transformers.AutoProcessor.from_pretrained(folder)
        sizes = {"size": {"shortest_edge": 336}, "crop_size": {"height": 336, "width": 336}}
        processor.image_processor = transformers.LlavaImageProcessor(do_pad=True, **sizes)
        processor.save_pretrained(folder)
    return folder


def patch_colors(backend):
    """The colour at the centre of each patch, by its position and by its tile, row and column."""
    processor = backend.reference.processor
    placeholder = getattr(processor.image_token, "content", processor.image_token)
    pixels = processor(
        images=[Image.fromarray(PICTURE)], text=placeholder, do_normalize=False, return_tensors="pt"
    ).pixel_values
    tiles = pixels.reshape(-1, *pixels.shape[-3:]).permute(0, 2, 3, 1).numpy()
    patches = backend.prompt_processor.prepare(backend.requests[0]).layout.patches("tokens")[:, 1:]
    side = tiles.shape[1] / (patches[:, 1].max() + 1)
    return {
        (position, (tile, row, column)): tiles[tile, int((row + 0.5) * side), int((column + 0.5) * side)]
        for position, (tile, row, column) in enumerate(patches.tolist())
        if row >= 0
    }


@pytest.mark.parametrize(
    ("family", "pads", "overview", "tolerance"),
    [
        pytest.param("llava", False, 0, 1 / 48, id="crop"),
        pytest.param("llava", True, 0, 1 / 24, id="pad"),
        pytest.param("llava_next", False, 0, 1 / 8, id="overview-first"),
        pytest.param("idefics3", False, 6, 1 / 4, id="overview-last"),
    ],
)
def test_a_place_on_the_map_is_that_place_for_the_model(
    server, page, image, tmp_path, family, pads, overview, tolerance
):
    server.configure(backend := ReferenceBackend(checkpoint(family, pads, tmp_path / "model")))
    image.write_bytes(png(PICTURE))
    page.goto(server.url)
    page.fill("#new-tokens", "2")
    browser.run(page, image, "?")
    colors = patch_colors(backend)
    by_patch = {patch: color for (_, patch), color in colors.items()}
    for x, y in ((0.3, 0.15), (0.68, 0.85)):
        browser.click_picture(page, x, 0.25 + y / 2 if pads else y)
        row, column = map(int, page.inner_text("#patch h2").removeprefix("Patch ").split(","))
        # The tolerance is half a patch.
        np.testing.assert_allclose(by_patch[overview, row, column][:2], (x, y), atol=tolerance + 0.005)

    browser.pick_view(page, "Block")
    first, last = np.array(page.eval_on_selector("#map", _BLUE_CORNERS))
    browser.drag_over_picture(page, first + 0.01, last - 0.01)
    assert not page.is_visible("#error"), page.inner_text("#error")
    blue = {position for (position, _), color in colors.items() if color[2] > 0.9}
    assert blocked_positions(backend.requests[-1].edit_settings.edits) == blue
    # So many positions of LLaVA's need more than one edit.
    browser.drag_over_picture(page, (0.01, 0.01), (0.99, 0.99))
    browser.click_picture(page, 0.01, 0.99)
    edits = backend.requests[-1].edit_settings.edits
    left_out = {position for position, _ in colors} - blocked_positions(edits)
    assert len(edits) == (2 if family == "llava" else 1)
    assert 0 < len(left_out) <= len(colors) / 4 and not left_out & blue
