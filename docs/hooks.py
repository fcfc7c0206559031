"""A MkDocs hook that fills in the reference pages of the command line and of the Python API."""

import argparse
from functools import partial

import vlmtap
from vlmtap import cli

_HELP_WIDTH = 100


def on_page_markdown(markdown: str, **_: object) -> str:
    if "<!-- commands -->" in markdown:
        return markdown.replace("<!-- commands -->", "\n".join(map(_command_section, cli._COMMANDS)))
    # Functions come first, since they are where a reader starts.
    names = sorted(vlmtap.__all__, key=lambda name: (name[0].isupper(), name.endswith("Error")))
    return markdown.replace("<!-- api -->", "\n\n".join(f"::: vlmtap.{name}" for name in names))


def _command_section(name: str) -> str:
    (commands,) = (action for action in cli._parser(name)._actions if action.choices)
    command = commands.choices[name]
    command.formatter_class = partial(argparse.HelpFormatter, width=_HELP_WIDTH, max_help_position=32)
    return f"## vlmtap {name}\n\n```text\n{command.format_help()}```\n"
