"""The picture that the page's tests use, and ways to act on the page and read it."""

import base64
import code

import numpy as np
from playwright.sync_api import expect

from tests.deployments import browser

MARKUP = """<img src=x onerror="document.title='run'"><b>it's</b> $(touch made) `touch made` \\n\n@é;"😀"""
# Twice as wide as high: red at the top left, green at the top right, blue below.
PICTURE = np.zeros((40, 80, 3), np.uint8)
PICTURE[:20, :40, 0] = PICTURE[:20, 40:, 1] = PICTURE[20:, :, 2] = 255
RED, GREEN, BLUE = (0.2, 0.2), (0.8, 0.2), (0.2, 0.8)
PHONE = {"width": 360, "height": 640}

_TRANSFER = """(target, [kind, name, file, texts]) => {
    const data = new DataTransfer(), bytes = Uint8Array.from(atob(file), (c) => c.charCodeAt(0));
    data.items.add(new File([bytes], name, {type: "image/png"}));
    for (const [type, text] of Object.entries(texts)) data.setData(type, text);
    const options = {bubbles: true, cancelable: true, clipboardData: data, dataTransfer: data};
    return target.dispatchEvent(new (kind === "paste" ? ClipboardEvent : DragEvent)(kind, options));
}"""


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


def transfer(page, kind, target, file, name="image.png", texts=None):
    """Pastes or drops a file, with texts by media type. Returns whether the browser may insert the text."""
    arguments = [kind, name, base64.b64encode(file).decode(), texts or {}]
    allowed = page.eval_on_selector(target, _TRANSFER, arguments)
    browser.wait_until_idle(page)
    return allowed


def blocked_positions(edits):
    lists = [edit.removesuffix("+block").partition(":")[2] for edit in edits if edit.endswith("+block")]
    return {int(position) for one in lists for position in one.split(",")}


def copied(page, language):
    page.locator("#request .tab").get_by_text(language).click()
    page.click("#copy")
    expect(page.locator("#copy")).to_have_text("Copied")
    return page.evaluate("navigator.clipboard.readText()")


def paste_into_python(program):
    """Runs it line by line, as the >>> prompt does."""

    class Console(code.InteractiveConsole):
        def write(self, error):
            raise AssertionError(error)

    console = Console()
    *lines, unfinished = program.split("\n")
    waits = [console.push(line) for line in lines]
    assert (unfinished, waits[-1]) == ("", False)
    # While Python is busy, a terminal cuts off longer lines.
    assert max(map(len, lines)) < 1024
