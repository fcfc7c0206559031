"""Describes what was detected and guessed about a corpus, for the report at the start of a job."""

from vlmtap.corpus.columns.roles import KEY, Columns, quoted
from vlmtap.corpus.columns.unused import prompt_parts
from vlmtap.corpus.corpus import Corpus, FileCorpus
from vlmtap.corpus.rows.meta import EXTRA


def column_parts(corpus: Corpus) -> dict[str, str]:
    """Describe where each part of a request comes from, and which columns are unused."""
    columns, settings = corpus.layout.columns, corpus.layout.settings
    in_files = columns.id == KEY and columns.images in (("image",), ("video",))
    parts = {
        "id": _id_source(corpus),
        "video" if columns.are_videos else "image": (
            "each file" if in_files else _named(*columns.images) or _template(settings.image_template)
        ),
        "pages": corpus.layout.paged and _pages(corpus),
        "clip start": _named(columns.start),
        "clip end": _named(columns.end),
        "embeddings": _named(columns.embeddings),
        "system": _named(columns.system),
        "history": _named(columns.history),
        "prompt": _named(columns.prompt) or _template(settings.prompt_template),
        "messages": _named(columns.messages),
        "answer": _named(columns.answer),
        "label": columns.label
        and f"each conversation's closing assistant turn (kept in meta as {columns.label!r})",
        "passed over": (passed := _passed_over(columns)) and f"{quoted(passed)} (kept in meta)",
    }
    return {part: source for part, source in parts.items() if isinstance(source, str) and source}


def guesses(corpus: Corpus) -> list[str]:
    """Return the guesses that the user should check, each with the flag that changes it."""
    columns, settings = corpus.layout.columns, corpus.layout.settings
    notes = []
    if columns.prompt and (choices := prompt_parts(_passed_over(columns))):
        example = " ".join(f"{{{name}}}" for name in (columns.prompt, *choices))
        notes.append(f"The prompt leaves out {quoted(choices)}; --prompt-template {example!r} joins columns")
    if columns.clips and columns.images and not (columns.are_videos or settings.image_column):
        notes.append(f"The images are read, and not {quoted(columns.clips)}; for videos, add --video-column")
    if "\\n" in (settings.prompt_template or ""):
        notes.append(r"The template's \n is two characters, not a line break; in a shell, write $'a\nb'")
    if isinstance(corpus, FileCorpus) and corpus.ignored:
        notes.append(
            f"Only the loose images are read, not {quoted(corpus.ignored[:3])}; to read that, name it"
        )
    return notes


def has_numbered_rows(corpus: Corpus) -> bool:
    """Whether rows without an id column get ids from their numbers, rather than from their content."""
    return corpus.layout.settings.number_rows or (
        corpus.layout.numbers_rows and isinstance(corpus, FileCorpus)
    )


def _id_source(corpus: Corpus) -> str:
    columns = corpus.layout.columns
    if columns.id:
        return "each file's name" if columns.id == KEY else _named(columns.id)
    if has_numbered_rows(corpus):
        return "the row's number"
    image = ["the image's path" if columns.by_path else "a digest of the image"] if columns.media else []
    return " and ".join([*image, *(["a digest of the text"] if columns.texts else [])])


def _pages(corpus: Corpus) -> str:
    settings = corpus.layout.settings
    size = f"{settings.dpi} dpi" if settings.dpi else "the size that the model takes"
    return f"a row for each{f' of {settings.pages}' if settings.pages else ''}, with PDFs rendered at {size}"


def _passed_over(columns: Columns) -> list[str]:
    return [name for name in columns.own if name not in (*columns.read, EXTRA)]


def _named(*names: str | None) -> str:
    given = [name for name in names if name]
    return f"column{'s' * (len(given) > 1)} {quoted(given)}" if given else ""


def _template(text: str | None) -> str:
    return f"template {text!r}" if text else ""
