"""The reference for `match[...]`, which decodes every prefix of the prompt's text."""

import re
import unicodedata
from collections.abc import Container, Sequence
from itertools import groupby
from typing import Any

_UNSPACED = re.compile("CJK|HIRAGANA|KATAKANA|HANGUL|THAI|LAO|KHMER|MYANMAR|TIBETAN")


def matching_tokens(text: str, token_ids: Sequence[int], image: Container[int], tokenizer: Any) -> set[int]:
    """Return the positions of the tokens that overlap `text`, wherever it is not part of a longer word."""
    found: set[int] = set()
    for is_image, run in groupby(range(len(token_ids)), image.__contains__):
        if is_image:
            continue
        positions = list(run)
        # Some tokenizers drop the space that starts a text, so the token before the run is decoded too.
        first = max(positions[0] - 1, 0)
        prefixes = [
            tokenizer.decode(token_ids[first:end], clean_up_tokenization_spaces=False)
            for end in (*positions, positions[-1] + 1)
        ]
        prefixes = [prefix[len(prefixes[0]) :] for prefix in prefixes]
        characters, start = _matching_characters(text, prefixes[-1]), 0
        for position, prefix in zip(positions, prefixes[1:], strict=True):
            complete = prefixes[-1].startswith(prefix)  # Otherwise it ends inside a character.
            stop = max(start, len(prefix) if complete else len(prefix.rstrip("\ufffd")))
            if characters.intersection(range(start, stop + (not complete))):
                found.add(position)
            start = stop
    return found


def _matching_characters(text: str, prompt: str) -> set[int]:
    in_word = [
        unicodedata.category(character)[0] in "LMN" and not _UNSPACED.match(unicodedata.name(character, ""))
        for character in prompt
    ]
    joined = {at for at in range(1, len(prompt)) if in_word[at - 1] and in_word[at]}
    return {
        at
        for spelling in (text, *(unicodedata.normalize(form, text) for form in ("NFC", "NFD")))
        for start in range(len(prompt))
        if prompt.startswith(spelling, start) and not joined & {start, start + len(spelling)}
        for at in range(start, start + len(spelling))
    }
