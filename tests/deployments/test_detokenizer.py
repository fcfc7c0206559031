import pytest
from transformers import (
    CLIPImageProcessor,
    Idefics3ImageProcessor,
    LlavaImageProcessor,
    LlavaNextImageProcessor,
)

from vlmtap.deployments.detokenizer import view_of
from vlmtap.types.engine_info import ImageView


@pytest.mark.parametrize(
    ("kind", "args", "view"),
    [
        (CLIPImageProcessor, {}, ImageView("last", "crop")),
        (CLIPImageProcessor, {"size": {"height": 224, "width": 224}}, ImageView("last", "stretch")),
        (LlavaImageProcessor, {"do_pad": True}, ImageView("last", "pad")),
        (LlavaNextImageProcessor, {}, ImageView("first", "stretch")),
        (Idefics3ImageProcessor, {}, ImageView("last", "stretch")),
    ],
)
def test_the_view_follows_the_processor_and_its_arguments(kind, args, view):
    assert view_of(kind(), args) == view
