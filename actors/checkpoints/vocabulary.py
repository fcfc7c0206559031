"""Loads and checks a checkpoint's tokenizer, and extends it with the tokens that a conversion adds."""

import json
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, normalizers
from transformers import AutoTokenizer, LlamaTokenizer, PreTrainedConfig, TokenizersBackend

from vlmtap.actors.checkpoints.source import ModelSource
from vlmtap.errors import UsageError

IMAGE = "<image>"

_VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "merges.txt")
_FEWEST_TOKENS = 16
"""If its files are missing, transformers silently builds a tokenizer of a few placeholders."""


def check_vocabulary(name: str, revision: str | None, trust_remote_code: bool) -> None:
    """Refuse a checkpoint whose tokenizer would turn text into nothing."""
    source = ModelSource(name, revision)
    try:
        tokenizer = AutoTokenizer.from_pretrained(
            name, revision=revision, trust_remote_code=trust_remote_code
        )
    except Exception as error:  # The tokenizers library raises no narrower class.
        has_pair = source.file("vocab.json") and source.file("merges.txt")
        if not (source.file("tokenizer.json") or source.file("tokenizer.model") or has_pair):
            raise _no_vocabulary(source, _VOCABULARY_FILES) from error
        cause = str(error).strip().partition("\n")[0]
        raise UsageError(
            f"cannot load the tokenizer of {name!r} ({cause}); copy its files there again"
        ) from error
    _check_size(source, tokenizer)


def _check_size(source: ModelSource, tokenizer: TokenizersBackend) -> None:
    if len(tokenizer) - len(tokenizer.added_tokens_decoder) < _FEWEST_TOKENS:
        raise _no_vocabulary(source, ("tokenizer.json", *tokenizer.vocab_files_names.values()))


def _no_vocabulary(source: ModelSource, names: tuple[str, ...]) -> UsageError:
    missing = [name for name in dict.fromkeys(names) if not source.file(name)]
    cause = f"it lacks {', '.join(missing)}" if "tokenizer.json" in missing else "its tokenizer.json is empty"
    return UsageError(
        f"{source.name!r} has no tokenizer vocabulary: {cause}; copy its base model's tokenizer files there"
    )


def load_tokenizer(source: ModelSource, decoder: PreTrainedConfig) -> TokenizersBackend:
    if not any(source.file(name) for name in ("tokenizer.json", "tokenizer.model", "vocab.json")):
        raise _no_vocabulary(source, _VOCABULARY_FILES)
    stated = source.json("tokenizer_config.json").get("tokenizer_class") or ""
    if stated.startswith("LlamaTokenizer") and source.file("tokenizer.model"):
        # For a Mistral, AutoTokenizer picks a generic class that loses SentencePiece's leading word boundary.
        tokenizer = LlamaTokenizer.from_pretrained(source.name, revision=source.commit)
    else:
        tokenizer = AutoTokenizer.from_pretrained(
            source.name, revision=source.commit, config=decoder, trust_remote_code=False
        )
    _check_size(source, tokenizer)
    return tokenizer


def with_tokens(tokenizer: TokenizersBackend, **named: str) -> TokenizersBackend:
    """Add special tokens, in a generic tokenizer class that loads its saved pipeline unchanged."""
    return _wrap(tokenizer.backend_tokenizer, tokenizer, named)


def with_image_token(tokenizer: TokenizersBackend) -> TokenizersBackend:
    """Add `<image>` so that the text on either side tokenises as if it stood alone, as in LLaVA."""
    for normalized in (False, True):
        backend = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
        if normalized:
            # SentencePiece starts each text with a word boundary, so one has to follow the image.
            boundary = normalizers.Replace(Regex(rf"{IMAGE}(?!{IMAGE}|\z)"), f"{IMAGE} ")
            earlier = [] if backend.normalizer is None else [backend.normalizer]
            backend.normalizer = normalizers.Sequence([boundary, *earlier])
        backend.add_special_tokens([AddedToken(IMAGE, normalized=normalized, special=True)])
        extended = _wrap(backend, tokenizer, {"image_token": IMAGE})
        before, after = (tokenizer.encode(text, add_special_tokens=False) for text in ("A: ", "\nWhat"))
        expected = [*before, extended.image_token_id, *after]
        if extended.encode(f"A: {IMAGE}\nWhat", add_special_tokens=False) == expected:
            return extended
    raise UsageError(f"{IMAGE} cannot be added to the tokenizer of {tokenizer.name_or_path!r} exactly")


def fit_vocabulary(
    folder: Path,
    source: ModelSource,
    decoder: PreTrainedConfig,
    tokenizer: TokenizersBackend,
    end_of_turn: str,
) -> None:
    """Grow `decoder` to hold the tokenizer's ids, and save a generation config that bans the new ones."""
    added = range(decoder.vocab_size, max(tokenizer.get_vocab().values()) + 1)
    decoder.vocab_size += len(added)
    stated: Any = source.json("generation_config.json").get("eos_token_id", decoder.eos_token_id)
    ends = {*(stated if isinstance(stated, list) else [stated]), tokenizer.get_vocab().get(end_of_turn)}
    config = {"eos_token_id": sorted(ends - {None}), "suppress_tokens": list(added) or None}
    (folder / "generation_config.json").write_text(json.dumps(config))


def _wrap(backend: Tokenizer, like: TokenizersBackend, named: dict[str, str]) -> TokenizersBackend:
    return TokenizersBackend(
        tokenizer_object=backend,
        **{name: getattr(like, name) for name in ("bos_token", "eos_token", "unk_token", "pad_token")},
        extra_special_tokens=named,
        model_input_names=["input_ids", "attention_mask"],
    )
