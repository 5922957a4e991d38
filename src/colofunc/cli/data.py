"""`colofunc data prepare`."""

import argparse
from typing import Any

from tqdm import tqdm

import colofunc as cf
from colofunc.cli.text import printable
from colofunc.data.text import DOCUMENTS


def add_parser(commands: Any) -> None:
    actions = commands.add_parser("data", help="Make token files.").add_subparsers(dest="action", required=True)
    about = "Tokenize text or JSON Lines into PREFIX.idx and PREFIX.bin, which colofunc and Megatron read."
    parser = actions.add_parser("prepare", help=about, description=about)
    parser.set_defaults(run=_prepare)
    add = parser.add_argument
    add("files", metavar="FILE", nargs="+", help="text or JSON Lines, plain or in gzip, bzip2 or xz")
    add("--out", "-o", metavar="PREFIX", required=True, help="where the files go; earlier ones are replaced")
    add("--tokenizer", default="bytes", help="bytes (default), characters, a tokenizer.json, a model's folder or name")
    add("--documents", choices=DOCUMENTS, help="what one is (default: a record of JSON Lines, else the file)")
    add("--key", default="text", help="of the text in each record (default: text)")
    add("--end", metavar="TEXT", help="what follows each document (default: the end-of-text token, else a newline)")
    add("--encoding", default="utf-8", help="of files with no byte-order mark (default: utf-8)")


def _prepare(options: argparse.Namespace) -> None:
    how = {name: getattr(options, name) for name in ("tokenizer", "documents", "key", "end", "encoding")}
    with tqdm(unit=" characters", unit_scale=True, delay=2, leave=False, disable=None) as bar:
        dataset = cf.data.prepare(options.files, options.out, progress=bar.update, **how)
    counts = f"{len(dataset.tokens):,} tokens in {len(dataset.documents) - 1:,} documents"
    print(printable(f"Wrote {counts} to {dataset.prefix}.bin and .idx."))
