"""Guesses which columns hold the id, the image and the text, from their names and first values."""

import re
from collections.abc import Sequence
from dataclasses import replace

from vlmtap.corpus.columns import unused, value_kinds
from vlmtap.corpus.columns.conversations import (
    CLOSING_ANSWER_ADVICE,
    ends_in_answer,
    history_turns,
    hold_only_videos,
    is_conversation,
)
from vlmtap.corpus.columns.ids import hold_credentials
from vlmtap.corpus.columns.roles import KEY, Columns, FirstRows, plain_name, quoted
from vlmtap.corpus.file_types import is_image, is_reference, is_video, without_caption_number
from vlmtap.corpus.schema import BlobValue
from vlmtap.corpus.settings import NO_COLUMN, CorpusSettings
from vlmtap.corpus.templates import Template
from vlmtap.errors import UsageError
from vlmtap.types.settings import PromptSettings

# An earlier group wins over a later one.
_ID = ({"id"}, {"questionid"}, {"uid", "uuid", "key", "sampleid"})
_IMAGE = {"image", "images"}
_IMAGE_FILE = {
    *("img", "imagepath", "imgpath", "imagefile", "imageurl"),
    *("filename", "filepath", "file", "path", "url"),
}
_PROMPT = ({"prompt"}, {"question", "instruction"})
_MESSAGES = {"messages", "conversations", "conversation"}
_EMBEDDINGS = {"imageembeds", "imageembedsall", "imageembeddings", "embeddings"}

_KNOWN = _IMAGE_FILE.union(_EMBEDDINGS, *_ID, _IMAGE, *_PROMPT, _MESSAGES, {"answer"})

# These names are also used for labels, such as the search that found a picture, so such a column is a prompt
# only if its values look like questions.
_MAYBE_PROMPT = {"problem", "query", "input", "questiontext", "userprompt", "prompts", "instructions"}
_SYSTEM = {"system", "systemprompt", "systemmessage"}
_NUMBERED_IMAGE = re.compile(r"(image|img)\d*")
_DOCUMENT_NAME = re.compile(r"(pdf|doc|document)s?(path|file|url|bytes|name)?s?")
_VIDEO_NAME = re.compile(r"videos?(path|file|url)?s?")
_CLIP_NAME = re.compile(r"(video|audio)s?(path|file|url)?s?")
_CLIP_SUFFIXES = (".mp4", ".avi", ".mov", ".mkv", ".webm", ".wav", ".mp3", ".flac", ".ogg", ".m4a")


def known_names(settings: CorpusSettings) -> set[str]:
    """Return the normalised names by which a header cell or a JSON key is recognised as a column.

    Names such as `#2`, which give a column's position, are left out.
    """
    named = (*settings.named_columns, *settings.template_columns)
    return _KNOWN | {plain_name(name) for name in named if name[:1] not in "#"}


def choose_columns(sample: FirstRows, settings: CorpusSettings, prompt_settings: PromptSettings) -> Columns:
    guess = _Guess(sample, settings, prompt_settings)
    columns = guess.answers(guess.texts(guess.media()))
    asks = bool(columns.prompt or columns.messages or columns.prompt_template)
    ids = [
        [KEY] if KEY in guess.free else [],
        *map(guess.named, _ID),
        [] if asks else guess.named({"imageid"}),
    ]
    id_column = None if settings.number_rows else guess.choose("id", *ids)
    if not columns.media and columns.messages and not settings.image_column and not settings.video_column:
        columns = replace(columns, are_videos=hold_only_videos(sample[columns.messages]))
    columns = guess.bounds(columns)
    if not (columns.media or columns.are_videos):
        guess.check_prompt_leaves_something(asks)
        _check_text_only(sample, asks, settings)
    elif asks and columns.images and not (settings.image_column or columns.are_videos):
        guess.check_no_more_images(columns.images[0])
    unused.check_unused_columns(sample, replace(columns, id=id_column), settings)

    cells = [] if columns.image_template else columns.media
    by_path = bool(columns.media) and all(
        value_kinds.is_path(value) for name in cells for value in sample[name]
    )
    # Decide which columns to keep in the store. An answer is also a label, and a path says which image a row
    # had, unless it is already the id.
    keep_path = by_path and bool(id_column or columns.texts or settings.number_rows or len(cells) > 1)
    used = {id_column, columns.prompt, columns.messages, columns.system, columns.history}
    used |= set([] if keep_path else cells)
    used |= {name for name in sample if any(isinstance(value, BlobValue) for value in sample[name][:1])}
    own = tuple(name for name in sample if name not in used)
    clips = () if settings.image_column == (NO_COLUMN,) else guess.clips()
    signed = any(hold_credentials(sample[name]) for name in (*columns.texts, *cells))
    return replace(columns, id=id_column, clips=clips, own=own, by_path=by_path, has_credentials=signed)


def unseen_names(
    sample: FirstRows, settings: CorpusSettings, columns: Columns, prompt_settings: PromptSettings
) -> frozenset[str]:
    """Return the column names that would have changed the requests if the sample had contained them."""
    text_is_settled = settings.prompt_template or "prompt" in prompt_settings.model_fields_set
    guessed = [
        (_IMAGE, settings.image_column or settings.image_template or settings.video_column),
        (set.union(*_PROMPT), settings.prompt_column or text_is_settled),
        (_MESSAGES, settings.messages_column or text_is_settled),
        ({"history"}, settings.history_column or not (columns.prompt or columns.prompt_template)),
        ({"answer"}, settings.answer_column or not settings.answer_use.selected),
        ({"system"}, settings.system_column or prompt_settings.system is not None or not columns.messages),
    ]
    absent = frozenset().union(*(names for names, settled in guessed if not settled)).difference(sample)
    return absent | unused.names_to_watch(sample, columns, settings)


class _Guess:
    """Assigns roles to columns one at a time, and tracks the columns that are still free."""

    def __init__(self, sample: FirstRows, settings: CorpusSettings, prompt_settings: PromptSettings) -> None:
        self._sample, self._settings, self._prompt_settings = sample, settings, prompt_settings
        self._has_prompt = "prompt" in prompt_settings.model_fields_set
        self.free = {name: values for name, values in sample.items() if name not in settings.named_columns}
        """The columns that have no role yet."""

    def named(self, names: set[str]) -> list[str]:
        return [name for name in self.free if plain_name(name) in names]

    def choose(self, role: str, *guesses: list[str]) -> str | None:
        if (given := getattr(self._settings, f"{role}_column")) is not None:
            return self._take(role, given)
        candidates = next(filter(None, guesses), [])
        if len(candidates) > 1:
            raise UsageError(
                f"the {role} column could be any of {quoted(candidates)}; name it with --{role}-column"
            )
        return self._take(role, candidates[0]) if candidates else None

    def media(self) -> Columns:
        if template := self._template("image"):
            return Columns(image_template=template, are_videos=is_video(self._settings.image_template or ""))
        if video := self.choose("video"):
            return Columns(images=(video,), are_videos=True)
        if embeddings := self.choose("embeddings"):
            return Columns(embeddings=embeddings)
        names = self._settings.image_column or self._image_candidates()
        if len(names) > 1 and not self._settings.image_column:
            raise _several_images(names, self._sample)
        if not (images := tuple(filter(None, (self._take("image", name) for name in names)))):
            if embeddings := self.choose("embeddings", self.named(_EMBEDDINGS)):
                return Columns(embeddings=embeddings)
            video = None if self._settings.image_column else self.choose("video", *self._video_candidates())
            return Columns(images=(video,), are_videos=True) if video else Columns()
        if len(images) == 1 and _are_videos(value_kinds.first_items({"": self._sample[images[0]]})[""]):
            # Such as video paths in a column called `path` or `url`.
            return Columns(images=images, are_videos=True)
        for name in images:
            if self._sample[name] and all(type(value) is int for value in self._sample[name]):
                raise UsageError(f"the image column {name!r} holds numbers; {_template_advice(name)}")
        return Columns(images=images)

    def texts(self, columns: Columns) -> Columns:
        messages = prompt = None
        if template := self._template("prompt"):
            if self._has_prompt:
                raise UsageError("give either --prompt or --prompt-template")
            for name in set(template.columns) & set(self.named({"answer", "history", *_SYSTEM})):
                del self.free[name]  # It is in the prompt already.
        else:
            messages = self.choose("messages", [] if self._has_prompt else self.named(_MESSAGES))
            prompt = self.choose("prompt") if messages else self._prompt(columns)
        if prompt and messages:
            if self._settings.messages_column:
                raise UsageError("give either --prompt-column or --messages-column")
            messages = None
        if prompt and not self._settings.messages_column and self._holds_conversations(prompt):
            prompt, messages = None, prompt
        system = self.choose("system", self._system_candidates(bool(messages)))
        history = self.choose("history", self._history_candidates() if prompt or template else [])
        for role, column in (("system", system), ("history", history)):
            if column and self._prompt_settings.raw_prompt and not messages:
                raise UsageError(
                    f"a raw prompt is sent as written; put the column {column!r} into --prompt-template, "
                    f"or pass it over with --{role}-column none"
                )
        return replace(
            columns,
            prompt=prompt,
            messages=messages,
            system=system,
            history=history,
            prompt_template=template,
            needs_text=bool(prompt or messages) and not self._has_prompt,
        )

    def answers(self, columns: Columns) -> Columns:
        """The model sees an answer only if a flag, a tap or an edit asks for it. Otherwise it is a label."""
        use, given = self._settings.answer_use, self._settings.answer_column
        has_answers = any(map(ends_in_answer, self._sample.get(columns.messages or "", ())))
        answer = self.choose("answer", self.named({"answer"}) if use.selected and not has_answers else [])
        if answer and not given and use.affected:
            raise UsageError(
                f"the column {answer!r} must be appended for the selection `answer`, and {use.affected} "
                f"would then see it; accept that with --answer-column {answer!r}, or run that one in a job "
                "of its own"
            )
        if answer or not columns.messages:
            return replace(columns, answer=answer)
        if given:
            return replace(columns, label="last_turn" if "answer" in self._sample else "answer")
        if has_answers and use.default_tap:
            raise UsageError(
                f"conversations in {columns.messages!r} end in an assistant turn, {CLOSING_ANSWER_ADVICE}"
            )
        return replace(columns, refuses_closing_answer=use.default_tap)

    def bounds(self, columns: Columns) -> Columns:
        start, end = self.choose("start"), self.choose("end")
        if (start or end) and not columns.are_videos:
            raise UsageError(
                "--start-column and --end-column apply to videos; drop them, or add --video-column"
            )
        return replace(columns, start=start, end=end)

    def check_prompt_leaves_something(self, has_text: bool) -> None:
        """Refuse --prompt for a corpus without images, where it would make every row the same request."""
        if self._has_prompt and not has_text:
            for role, names in (("messages", _MESSAGES), ("prompt", set.union(*_PROMPT))):
                for name in self.named(names)[:1]:
                    raise UsageError(
                        f"--prompt takes the place of the column {name!r}, and there is no image column; "
                        f"drop --prompt, or add --{role}-column {name!r} to use it only for empty cells"
                    )

    def clips(self) -> tuple[str, ...]:
        return tuple(
            name
            for name, values in value_kinds.first_items(self.free).items()
            if _CLIP_NAME.fullmatch(plain_name(name))
            or any(isinstance(value, str) and value.lower().endswith(_CLIP_SUFFIXES) for value in values)
        )

    def check_no_more_images(self, chosen: str) -> None:
        """Refuse an unused image column such as `image_2`, which probably belongs to the question.

        That holds even if the first rows leave it empty. A column such as `mask` is not refused.
        """
        more = [
            name
            for name, values in value_kinds.first_items(self.free).items()
            if _NUMBERED_IMAGE.fullmatch(plain := plain_name(name))
            and plain[-1].isdigit()
            and all(value_kinds.holds_image(value) or is_reference(value) for value in values)
        ]
        if more:
            raise _several_images([chosen, *more], self._sample)

    def _take(self, role: str, given: str) -> str | None:
        if given == NO_COLUMN and given not in self._sample:
            return None
        name = self._find(f"--{role}-column", given)
        self.free.pop(name, None)
        return name

    def _find(self, flag: str, given: str) -> str:
        if given in self._sample:
            return given
        alike = [name for name in self._sample if plain_name(name) == plain_name(given)]
        if not alike:
            names = quoted([name for name in self._sample if name != KEY])
            raise UsageError(f"{flag}: there is no column {given!r}; the columns are {names}")
        if len(alike) > 1:
            raise UsageError(f"{flag}: {given!r} could be any of {quoted(alike)}; spell it as one of them")
        return alike[0]

    def _template(self, role: str) -> Template | None:
        flag, text = f"--{role}-template", getattr(self._settings, f"{role}_template")
        if text is None:
            return None
        template = Template.parse(text).renamed(lambda name: self._find(flag, name))
        if held := value_kinds.holding_images({name: self._sample[name] for name in template.columns}):
            raise UsageError(f"{flag}: the column {held[0]!r} holds images, not text")
        return template

    def _image_candidates(self) -> list[str]:
        """A column of PDFs comes last, since it often only cites the source of an image or a question."""
        firsts = value_kinds.first_items(self.free)
        pdfs = [name for name, values in firsts.items() if _are_pdfs(values)]
        firsts = {name: values for name, values in firsts.items() if name not in pdfs}
        named = self.named(_IMAGE | _IMAGE_FILE)
        files = [
            name for name, values in firsts.items() if any(isinstance(v, str) and is_image(v) for v in values)
        ]
        guesses = [
            self.named(_IMAGE),
            [name for name in value_kinds.holding_images(self.free) if name not in pdfs],
            [name for name in firsts if name in files or name in named],
            [
                name
                for name, values in firsts.items()
                if any(map(is_reference, values)) and not _VIDEO_NAME.fullmatch(plain_name(name))
            ],
        ]
        if not any(self._video_candidates()):
            guesses.insert(
                3, [name for name in pdfs if name in named or _DOCUMENT_NAME.fullmatch(plain_name(name))]
            )
            has_text = self.named(set.union(*_PROMPT, _MESSAGES)) or self._settings.prompt_column
            guesses.append([] if has_text else pdfs)
        return next(filter(None, guesses), [])

    def _video_candidates(self) -> list[list[str]]:
        named = [name for name in self.free if _VIDEO_NAME.fullmatch(plain_name(name))]
        firsts = value_kinds.first_items(self.free)
        held = [name for name, values in firsts.items() if any(map(value_kinds.holds_video, values))]
        files = [name for name, values in firsts.items() if _are_videos(values)]
        filled = [
            name
            for name in named
            if any(isinstance(one, str | bytes | dict | BlobValue) and one != "" for one in firsts[name])
        ]
        return [
            held,
            [name for name in named if name in files],
            files,
            filled or [name for name in named if KEY in self._sample],
        ]

    def _prompt(self, media: Columns) -> str | None:
        # Beside a question's id, `text` is the question. Elsewhere it is a caption.
        text = self.named({"text"}) if "questionid" in map(plain_name, self._sample) else []
        if self._has_prompt or self._settings.prompt_column:
            return self.choose("prompt")
        if prompt := self.choose("prompt", *map(self.named, _PROMPT), text):
            return prompt
        texts = {
            name: found for name in self.free if name not in media.media and (found := self._strings(name))
        }
        maybe = [name for name in texts if plain_name(name) in _MAYBE_PROMPT]
        if prompt := self.choose(
            "prompt", [name for name in maybe if any(map(value_kinds.is_question, texts[name]))]
        ):
            return prompt
        answered = self.named({"answer"}) or self._settings.answer_column not in (None, NO_COLUMN)
        doubtful = [name for name in maybe if answered or not all(map(value_kinds.is_keyword, texts[name]))]
        doubtful += [name for name, found in texts.items() if any("<image>" in text for text in found)]
        doubtful += [
            name
            for name, found in texts.items()
            if answered and all(map(value_kinds.ends_in_question, found))
        ]
        if doubtful:
            raise UsageError(
                f"the column {doubtful[0]!r} may hold each row's prompt; use it with "
                f"--prompt-column {doubtful[0]!r}, or pass it over with --prompt-column none"
            )
        return None

    def _holds_conversations(self, name: str) -> bool:
        return any(map(is_conversation, self._sample[name][: value_kinds.VALUES_JUDGED]))

    def _history_candidates(self) -> list[str]:
        named = self.named({"history"})
        return [name for name in named if all(history_turns(x) is not None for x in self._sample[name])]

    def _system_candidates(self, beside_messages: bool) -> list[str]:
        if self._prompt_settings.system is not None or self._prompt_settings.raw_prompt:
            return []
        return [
            name
            for name in self.named(_SYSTEM)
            if all(isinstance(value, str) for value in self.free[name])
            and (beside_messages or any(map(value_kinds.is_sentence, self.free[name])))
        ]

    def _strings(self, name: str) -> list[str]:
        return [
            value
            for value in self.free[name][: value_kinds.VALUES_JUDGED]
            if isinstance(value, str) and value
        ]


def _are_pdfs(values: Sequence[object]) -> bool:
    given = [value for value in values if not (isinstance(value, str) and not value.strip())]
    return bool(given) and all(map(value_kinds.holds_pdf, given))


def _are_videos(values: Sequence[object]) -> bool:
    names = [value.strip() for value in values if isinstance(value, str) and value.strip()]
    return bool(names) and all(is_video(name.partition("?")[0]) for name in names)


def _several_images(names: Sequence[str], sample: FirstRows) -> UsageError:
    advice = "name it with --image-column, once for each column that a row's images are in"
    files = [name for name in names if any(map(is_reference, sample[name]))]
    folders = [
        name for name in names if name not in files and sample[name] and value_kinds.is_path(sample[name][0])
    ]
    if files and folders:
        advice += f", or join them with --image-template '{{{folders[0]}}}/{{{files[0]}}}'"
    return UsageError(f"the image column could be any of {quoted(names)}; {advice}")


def _template_advice(name: str) -> str:
    examples = f"'images/{{{name}}}.jpg' or 'COCO_val2014_{{{name}:012}}.jpg'"
    return f"build each path with --image-template, such as {examples}"


def _check_text_only(sample: FirstRows, has_text: bool, settings: CorpusSettings) -> None:
    hints = [name for name in sample if re.search("image|img|photo|picture", name.casefold())]
    if has_text and (not hints or settings.image_column == (NO_COLUMN,)):
        return
    advice = _template_advice(next(iter(hints), "id"))
    for name, values in value_kinds.first_items(sample).items():
        if any(isinstance(value, str) and is_image(without_caption_number(value)) for value in values):
            advice = f"read the paths in {name!r} with --image-template '{{{name}}}'"
    raise UsageError(
        f"no image column among {quoted(list(sample))}; name it with --image-column, or {advice}"
        + (", or pass --image-column none for text alone" if has_text else "")
    )
