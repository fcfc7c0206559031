"""The conversation formats that the original models were trained on, as chat templates."""

import json
from dataclasses import dataclass

VERSION = 2
"""The templates' version, which stores record.

Raise it, and `_FORMAT` in cache.py, when a template's output changes.
"""

# Turns each message's parts into one string, with a token and a line break for an image.
_FLATTEN = """\
{%- set flat = namespace(messages=[]) -%}
{%- for message in messages -%}
  {%- set text -%}
    {%- if message.content is string -%}{{ message.content }}
    {%- elif LONE_FIRST and message.content | rejectattr('type', 'eq', 'text') | list | length == 1 -%}
      {%- set words = message.content | selectattr('type', 'eq', 'text') | join(attribute='text') -%}
      {{ (IMAGE ~ '\\n' ~ words | trim) | trim }}
    {%- else -%}{%- for part in message.content -%}
      {%- if part.type == 'text' -%}{{ part.text }}
      {%- else -%}
        {{ VIDEO if part.type == 'video' else IMAGE }}
        {{- '\\n' if not ADJACENT or loop.last or loop.nextitem.type == 'text' }}
      {%- endif -%}
    {%- endfor -%}{%- endif -%}
  {%- endset -%}
  {%- set flat.messages = flat.messages + [{'role': message.role, 'content': text}] -%}
{%- endfor -%}
{%- set messages = flat.messages -%}
"""

_SYSTEM = """\
{%- set system = messages[0].content if messages[0].role == 'system' else SYSTEM -%}
{%- set turns = messages[1:] if messages[0].role == 'system' else messages -%}
"""

_VICUNA = """\
{{- system ~ ' ' if system -}}
{%- for turn in turns -%}
  {{ turn.role | upper }}: {{ turn.content }}{{ (END or eos_token) if turn.role == 'assistant' else ' ' }}
{%- endfor -%}
{{- OPENING if add_generation_prompt -}}
"""

_INSTRUCT = """\
{%- for turn in turns -%}
  {%- if turn.role == 'assistant' -%}{{ ' ' ~ turn.content ~ ' ' ~ eos_token }}
  {%- else -%}
    {{ SEPARATOR if not loop.first }}[INST]{{ ' ' }}
    {{- '<<SYS>>\\n' ~ system ~ '\\n<</SYS>>\\n\\n' if system and loop.first }}
    {{- turn.content }} [/INST]
  {%- endif -%}
{%- endfor -%}
"""

_CHATML = """\
{%- for turn in [{'role': 'system', 'content': system}] + turns -%}
  {{ '<|im_start|>' ~ turn.role ~ '\\n' ~ turn.content ~ '<|im_end|>' ~ SEPARATOR }}
{%- endfor -%}
{{- '<|im_start|>assistant\\n' if add_generation_prompt -}}
"""


@dataclass(frozen=True)
class ImageTokenFormat:
    """How images are written into a turn."""

    image_token: str = "<image>"
    video_token: str | None = None
    lone_first: bool = False
    """Whether a turn's only image moves to its front, and the text is stripped of white space."""
    adjacent: bool = False
    """Whether consecutive images have no line break between them."""


LLAVA = ImageTokenFormat(lone_first=True)


def with_images(template: str, placement: ImageTokenFormat) -> str:
    """Wrap a text model's chat template, so that it accepts messages with images."""
    constants = _constants(
        IMAGE=placement.image_token,
        VIDEO=placement.video_token or placement.image_token,
        LONE_FIRST=placement.lone_first,
        ADJACENT=placement.adjacent,
    )
    return constants + _FLATTEN + template


def vicuna(system: str, placement: ImageTokenFormat, opening: str = "ASSISTANT:", end: str = "") -> str:
    """Return Vicuna's template. `end` follows an answer, and defaults to the tokenizer's end token."""
    return with_images(_constants(SYSTEM=system, OPENING=opening, END=end) + _SYSTEM + _VICUNA, placement)


def instruct(system: str, separator: str, placement: ImageTokenFormat) -> str:
    return with_images(_constants(SYSTEM=system, SEPARATOR=separator) + _SYSTEM + _INSTRUCT, placement)


def chatml(system: str, separator: str, placement: ImageTokenFormat) -> str:
    return with_images(_constants(SYSTEM=system, SEPARATOR=separator) + _SYSTEM + _CHATML, placement)


def _constants(**values: str | bool) -> str:
    return "".join(f"{{%- set {k} = {json.dumps(v, ensure_ascii=False)} -%}}\n" for k, v in values.items())
