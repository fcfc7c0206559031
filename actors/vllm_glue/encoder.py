"""Stands between vLLM's runner and a model's tower."""

from typing import Any

from vlmtap.actors.families import VisionFamily
from vlmtap.actors.families.base import EMBEDDINGS_INPUT, FEATURES_INPUT
from vlmtap.actors.rank.recorder import Recorder
from vlmtap.actors.vllm_glue.tickets import TICKET_INPUT, read_tickets


def wrap_encoder(model: Any, family: VisionFamily, recorder: Recorder) -> None:
    """Attribute the tower's rows by each image's ticket, and let embeddings stand in for pixels."""
    encode = model.embed_multimodal

    def embed_multimodal(**inputs: Any) -> Any:
        if TICKET_INPUT not in inputs:  # vLLM is measuring memory.
            return encode(**inputs)
        for space, segments in read_tickets(inputs.pop(TICKET_INPUT)).items():
            recorder.expect(space, segments)
        if EMBEDDINGS_INPUT in inputs:
            images = list(inputs[EMBEDDINGS_INPUT])
        elif FEATURES_INPUT in inputs:
            images = [family.project(model, features) for features in inputs[FEATURES_INPUT]]
        else:
            images = encode(**inputs)
        if recorder.wants("image_embeds"):
            for rows in images:
                recorder.record("image_embeds", rows)
        recorder.settle_images()
        return images

    model.embed_multimodal = embed_multimodal
