"""The conversation formats that the original models were trained on, as chat templates."""

import json

# Turns each message's parts into one string, with the image token and a newline for an image.
_FLATTEN = """\
{%- set flat = namespace(messages=[]) -%}
{%- for message in messages -%}
  {%- set text -%}
    {%- if message.content is string -%}{{ message.content }}
    {%- else -%}{%- for part in message.content -%}
      {{ part.text if part.type == 'text' else IMAGE }}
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
  {{ turn.role | upper }}: {{ turn.content }}{{ eos_token if turn.role == 'assistant' else ' ' }}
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


def with_images(template: str, image_token: str = "<image>") -> str:
    """Let a text model's template take messages with images."""
    return _constants(IMAGE=f"{image_token}\n") + _FLATTEN + template


def vicuna(system: str, opening: str = "ASSISTANT:", image_token: str = "<image>") -> str:
    return with_images(_constants(SYSTEM=system, OPENING=opening) + _SYSTEM + _VICUNA, image_token)


def instruct(system: str, separator: str) -> str:
    return with_images(_constants(SYSTEM=system, SEPARATOR=separator) + _SYSTEM + _INSTRUCT)


def chatml(system: str, separator: str, image_token: str = "<image>") -> str:
    return with_images(_constants(SYSTEM=system, SEPARATOR=separator) + _SYSTEM + _CHATML, image_token)


def _constants(**values: str) -> str:
    return "".join(f"{{%- set {k} = {json.dumps(v, ensure_ascii=False)} -%}}\n" for k, v in values.items())
