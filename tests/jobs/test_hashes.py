"""The hashes that a preparer makes of a job's row, with a real processor."""

from dataclasses import replace

from tests.test_preparers import asking, planned
from tests.tiny import picture
from vlmtap.actors.prepare.handover import make_ready
from vlmtap.actors.prepare.prompter import Prompter


def test_another_way_to_resize_changes_the_hash_of_the_pixels_only(tmp_path):
    plan, plain = planned("llava", tmp_path), asking(picture(301, 170, 1))
    row = replace(plain, digest="0")
    other_plan = replace(plan, settings=plan.settings.model_copy(update={"processor_args": {"resample": 2}}))
    prompter = Prompter(plan, for_engine=True)
    first, again, other = (
        make_ready(one, row, None).hashes
        for one in (prompter, Prompter(plan, for_engine=True), Prompter(other_plan, for_engine=True))
    )
    assert first == again and first.content == other.content and first.pixels != other.pixels
    assert (
        make_ready(prompter, replace(row, images=(picture(301, 170, 2),)), None).hashes.content
        != first.content
    )
    assert make_ready(prompter, plain, None).hashes is None
