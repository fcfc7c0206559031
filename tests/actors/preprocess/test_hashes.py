"""The hashes that a preparer makes of a job's row, with a real processor."""

from dataclasses import replace

from tests.actors.preprocess.test_preparers import asking, planned
from tests.tiny import picture
from vlmtap.actors.preprocess.packed_prompt import prepare_and_pack
from vlmtap.actors.preprocess.prompt_processor import PromptProcessor


def test_another_way_to_resize_changes_the_hash_of_the_pixels_only(tmp_path):
    plan, plain = planned("llava", tmp_path), asking(picture(301, 170, 1))
    row = replace(plain, digest="0")
    other_plan = replace(plan, settings=plan.settings.model_copy(update={"processor_args": {"resample": 2}}))
    prompt_processor = PromptProcessor(plan, for_engine=True)
    first, again, other = (
        prepare_and_pack(one, row, None).hashes
        for one in (
            prompt_processor,
            PromptProcessor(plan, for_engine=True),
            PromptProcessor(other_plan, for_engine=True),
        )
    )
    assert first == again and first.content == other.content and first.pixels != other.pixels
    assert (
        prepare_and_pack(prompt_processor, replace(row, images=(picture(301, 170, 2),)), None).hashes.content
        != first.content
    )
    assert prepare_and_pack(prompt_processor, plain, None).hashes is None
