"""Finds the tokens that `match["cat"]` selects."""

import re
import unicodedata
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
from tokenizers.decoders import DecodeStream

from vlmtap.errors import BadRequestError

_UNSPACED_SCRIPTS = ("CJK", "HIRAGANA", "KATAKANA", "HANGUL", "THAI", "LAO", "KHMER", "MYANMAR", "TIBETAN")
"""In these, a word may directly follow another, or carry its particles."""


def find_matches(
    texts: Collection[str], token_ids: Sequence[int], image_positions: np.ndarray, tokenizer: Any
) -> dict[str, np.ndarray]:
    """For each text, return the positions of the tokens that overlap one of its occurrences in the prompt."""
    prompt, spans = _spell(token_ids, set(image_positions.tolist()), tokenizer)
    matches = {}
    for text in texts:
        covered = np.zeros(len(prompt), bool)
        # Some tokenizers compose accents, and some keyboards do not.
        for spelling in {text, unicodedata.normalize("NFC", text), unicodedata.normalize("NFD", text)}:
            for found in re.finditer(f"(?={re.escape(spelling)})", prompt):
                start, stop = found.start(), found.start() + len(spelling)
                if not (_inside_a_word(prompt, start) or _inside_a_word(prompt, stop)):
                    covered[start:stop] = True
        before = np.concatenate([[0], covered.cumsum()])
        matches[text] = np.flatnonzero(before[spans[:, 1]] > before[spans[:, 0]])
    return matches


def _spell(token_ids: Sequence[int], images: set[int], tokenizer: Any) -> tuple[str, np.ndarray]:
    """Return the prompt's text, and `[tokens, 2]`: each token's span in it. An image's tokens span nothing.

    The tokens that together spell one character share their span.
    """
    if not tokenizer.is_fast:
        raise BadRequestError("match needs a tokenizer with a tokenizer.json; select the tokens by index")
    pieces, spans = [], np.zeros((len(token_ids), 2), np.int64)
    stream, length, first_waiting = DecodeStream(skip_special_tokens=False), 0, 0
    for position, token in enumerate(token_ids):
        piece = "\0" if position in images else stream.step(tokenizer.backend_tokenizer, token)
        if not piece:  # It is a part of a character, or else a first space that the tokenizer drops.
            first_waiting += first_waiting == position and not tokenizer.decode([token])
            continue
        if position not in images:
            spans[first_waiting : position + 1] = length, length + len(piece)
        pieces.append(piece)
        length, first_waiting = length + len(piece), position + 1
    return "".join(pieces), spans


def _inside_a_word(text: str, index: int) -> bool:
    """Whether the characters on both sides of `index` belong to one word."""
    return 0 < index < len(text) and all(
        unicodedata.category(character)[0] in "LMN"
        and not unicodedata.name(character, "").startswith(_UNSPACED_SCRIPTS)
        for character in text[index - 1 : index + 1]
    )
