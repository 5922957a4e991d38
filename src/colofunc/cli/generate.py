"""`colofunc generate`: streams one completion."""

import argparse
import os
import re
from typing import Any

import colofunc as cf
from colofunc.cli import options, ranks, source
from colofunc.cli.text import printable
from colofunc.inference import Settings

_USUAL_TOKENS, _BLOCK = 128, 16
_FIELDS = ("max_tokens", "temperature", "top_k", "top_p", "seed", "stop", "beam_width", "length_penalty")


def add_parser(commands: Any) -> None:
    about = "Print a prompt and what a model makes of it."
    parser = commands.add_parser("generate", help=about, description=about)
    parser.set_defaults(run=_generate)
    source.add_flags(parser)
    add = parser.add_argument
    add("--prompt", metavar="TEXT", required=True, help="the text to continue")
    add("--max-tokens", metavar="N", type=int, help=f"to make (default: {_USUAL_TOKENS}, or as many as fit)")
    add("--temperature", metavar="T", type=float, help="0 takes the likeliest token (default: 1)")
    add("--top-k", metavar="K", type=int, help="draw among the K likeliest tokens")
    add("--top-p", metavar="P", type=float, help="draw among the likeliest tokens whose shares add up to P")
    add("--seed", metavar="N", type=int, help="(default: a new one each time)")
    add("--stop", metavar="TEXT", action="append", help="end before this text; it may be given several times")
    add("--beam-width", metavar="N", type=int, help="search with N beams, and print the best")
    add("--length-penalty", metavar="X", type=float, help="a beam's score is its log-probability / length^X")


def _generate(arguments: argparse.Namespace) -> None:
    asked = {name: value for name in _FIELDS if (value := getattr(arguments, name)) is not None}
    try:
        Settings(**asked)
    except cf.Error as error:
        raise _in_flags(error) from None
    model, mesh = source.from_flags(arguments)
    ranks.run(mesh, _stream, model, mesh, arguments.prompt, asked, source.new_seed(mesh))


def _in_flags(error: cf.Error) -> cf.Error:
    """The engine's message starts with the name of its setting, and may name others."""
    return cf.Error(re.sub(r"^\w+|\b(beam_width|max_length)\b", lambda name: options.flag(name[0]), str(error)))


def _stream(model: source.Source, mesh: cf.Mesh, prompt: str, asked: dict[str, Any], seed: int) -> None:
    def show(text: str) -> None:
        if cf.rank() == 0:
            print(printable(text), end="", flush=True)

    # A cache for the model's whole length may be larger than its weights. No text has more tokens than bytes.
    width, longest = asked.get("beam_width", 1), len(os.fsencode(prompt)) + asked.get("max_tokens", _USUAL_TOKENS)
    blocks = width * (min(longest, model.max_length) // _BLOCK + 2)
    engine = model.engine(mesh, max_sequences=width, blocks=blocks, block_size=_BLOCK, seed=seed)
    try:
        pieces = engine.stream(*model.checked(engine, prompt, _USUAL_TOKENS, **asked))
    except cf.Error as error:
        raise _in_flags(error) from None
    show(prompt)
    for piece in pieces:
        show(piece)
    show("\n")
