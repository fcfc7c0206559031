"""Messages for a store that cannot be resumed because a default that affects its numbers changed."""

from typing import Any

_NEW_OUTPUT = "use another output"


def explain_old_default(name: str, old: Any, new: Any) -> str | None:
    """Return the reason and the remedy if a changed default explains this difference, or else None."""
    match name, old, new:
        case "conversation_version", _, int():
            return (
                "the store was made with a conversation format that this model's authors did not train it "
                f"with; {_NEW_OUTPUT}"
            )
        case "embedding", str(), str():
            return (
                "the store's embeddings or scores were made with another prompt, image size or token "
                f"positions; {_NEW_OUTPUT}"
            )
        case "embedding", None, str():
            return (
                "the store lacks the tap embedding or score, which is the default for a checkpoint that "
                "defines it; name the store's own taps, as in --tap final:last"
            )
        case "generation_config", None, _:
            return (
                "the store's tokens were generated without the checkpoint's generation_config.json, whose "
                f"repetition penalty, top-k and top-p apply to new rows; {_NEW_OUTPUT}"
            )
        case "longrope_factors", None, _:
            return (
                "max_model_len changes the numbers of a model with LongRoPE, and the store does not record "
                f"the value that it was made with; {_NEW_OUTPUT}"
            )
        case "longrope_factors", _, _:
            return "max_model_len changes the numbers of a model with LongRoPE; give the store's value"
        case "unverified", True, _:
            return (
                "the store's model was never checked against transformers; add --unverified, or "
                + _NEW_OUTPUT
            )
        case "unverified", _, True:
            return f"the store holds no rows of an unchecked model; drop --unverified, or {_NEW_OUTPUT}"
        case "video", dict(), {"frames_chosen": _} if "frames_chosen" not in old:
            return (
                "the store's video frames were chosen by their numbers, and new rows' frames are chosen by "
                f"their timestamps; {_NEW_OUTPUT}"
            )
    return None
