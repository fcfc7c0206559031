"""Drives the service's page in Chromium. As a script, it takes the manual's screenshot:

python -m tests.deployments.browser http://127.0.0.1:8000
"""

import argparse
import os
import shutil
from contextlib import contextmanager
from pathlib import Path

from playwright.sync_api import sync_playwright

ROOT = Path(__file__).parents[2]

_QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-quic", "--disable-sync"]
_SLIDE = """(slider, point) => {
    for (let stop = 0; stop <= slider.max && slider.ariaValueText !== point; stop++) {
        slider.value = stop;
        slider.dispatchEvent(new Event("input"));
    }
    slider.dispatchEvent(new Event("change"));
}"""


@contextmanager
def chromium():
    names = ("chromium", "chromium-browser", "google-chrome")
    if not (program := next(filter(None, map(shutil.which, names)), None)):
        raise RuntimeError("Chromium is not on PATH; install it, as with `apt-get install chromium`")
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=program, args=_QUIET) as browser,
    ):
        yield browser


def run(page, image, prompt):
    page.set_input_files("#file", image)
    page.fill("#prompt", prompt)
    page.click("#run")
    wait_until_idle(page)


def pick_view(page, name):
    page.locator("#views").get_by_text(name).click()
    wait_until_idle(page)


def pick_layer(page, point):
    """Moves the slider to the stop of this name, which may be at another place in each view."""
    page.eval_on_selector("#layer", _SLIDE, point)
    wait_until_idle(page)


def pick_word(page, word):
    page.locator("#answer").get_by_role("button", name=word, exact=True).last.click()
    wait_until_idle(page)


def wait_until_idle(page):
    page.wait_for_selector("main[aria-busy=false]")


def click_picture(page, x, y):
    """At these shares of its width and height."""
    box = page.locator("#map").bounding_box()
    page.click("#map", position={"x": x * box["width"], "y": y * box["height"]})
    wait_until_idle(page)


def drag_over_picture(page, start, end):
    """Between two places, each given as shares of its width and height."""
    page.locator("#map").scroll_into_view_if_needed()
    box = page.locator("#map").bounding_box()
    for (x, y), press in ((start, page.mouse.down), (end, page.mouse.up)):
        page.mouse.move(box["x"] + x * box["width"], box["y"] + y * box["height"])
        press()
    wait_until_idle(page)


def choose_second_photo(page, image):
    page.set_input_files("#second-file", image)
    wait_until_idle(page)


def main():
    parser = argparse.ArgumentParser(description="Take a screenshot of a running service's page.")
    parser.add_argument("url")
    parser.add_argument("--image", default=ROOT / "examples/photos/cat.jpg")
    parser.add_argument("--prompt", default="What animal is this, and what colour are its eyes?")
    parser.add_argument("--view", default="Attention")
    parser.add_argument("--layer", help="such as layer.20")
    parser.add_argument("--word", help="a word of the answer to pick")
    parser.add_argument("--patch", type=float, nargs=2, metavar=("X", "Y"), help="from 0 to 1")
    parser.add_argument("--block", type=float, nargs=4, metavar=("LEFT", "TOP", "RIGHT", "BOTTOM"))
    parser.add_argument("--towards", help="the second photo, with --view Steer")
    parser.add_argument("--output", default=ROOT / "docs/images/page.png")
    args = parser.parse_args()
    with chromium() as browser:
        page = browser.new_page(viewport={"width": 1280, "height": 640})
        page.set_default_timeout(600_000)
        page.goto(args.url)
        if key := os.environ.get("VLMTAP_API_KEY"):
            page.fill("#key", key)
        run(page, args.image, args.prompt)
        if page.is_visible("#error"):
            parser.exit(1, page.inner_text("#error") + "\n")
        pick_view(page, args.view)
        if args.layer:
            pick_layer(page, args.layer)
        if args.word:
            pick_word(page, args.word)
        if args.patch:
            click_picture(page, *args.patch)
        if args.block:
            drag_over_picture(page, args.block[:2], args.block[2:])
        if args.towards:
            choose_second_photo(page, args.towards)
        page.screenshot(path=args.output, full_page=True, animations="disabled")


if __name__ == "__main__":
    main()
