"""`colofunc checkpoint inspect|verify|export`."""

import argparse
import math
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any

import torch

import colofunc as cf
from colofunc.checkpoint import encoding, manifest
from colofunc.checkpoint.loading import open_source
from colofunc.core.errors import describe, listing
from colofunc.planner.output import escaped

_DTYPES = ("float32", "bfloat16", "float16")


def add_parser(commands: Any) -> None:
    about = "Look into a checkpoint, check it, or turn it into a Hugging Face folder."
    parser = commands.add_parser("checkpoint", help=about, description=about)
    actions = parser.add_subparsers(dest="action", required=True)
    for run in (inspect, verify, export):
        add = actions.add_parser(run.__name__, help=run.__doc__, description=run.__doc__)
        add.add_argument("checkpoint", metavar="CHECKPOINT", help="its folder")
        add.set_defaults(run=run)
    add.add_argument("out", metavar="OUT", help="the folder to write")
    add.add_argument("--config", metavar="NAME", help="a Hugging Face name or folder (default: the trainer's model)")
    add.add_argument("--params", metavar="PATH", help="where in the tree they are (default: found, as state/params)")
    add.add_argument("--dtype", choices=_DTYPES, help="of the weights (default: as they were saved)")


def _print(line: str) -> None:
    print(escaped(line))


def _size(count: int) -> str:
    power = min(int(math.log10(max(count, 1))) // 3, 4)
    return f"{count / 1000**power:.1f} {' kMGT'[power]}B" if power else f"{count} bytes"


def inspect(options: argparse.Namespace) -> None:
    """List a checkpoint's leaves, without reading its tensors."""
    source = open_source(options.checkpoint)
    if isinstance(source, manifest.Manifest):
        saved = datetime.fromtimestamp(source.saved_ns // 10**9, UTC)
        kind, tree = f"format version {source.version}, saved {saved:%Y-%m-%d %H:%M:%S} UTC", source.tree()
    else:
        kind, tree = "Hugging Face weights", source.tensors
    leaves = [(encoding.shown(keys), leaf) for keys, leaf in encoding.walk(tree)]
    tensors = [leaf for _, leaf in leaves if isinstance(leaf, torch.Tensor)]
    size = sum(x.numel() * x.element_size() for x in tensors)
    _print(
        f"{source.folder}: {kind}; {len(tensors)} tensors, {sum(map(torch.numel, tensors)):,} elements, {_size(size)}"
    )
    width = min(max((len(path) for path, _ in leaves), default=0), 72)
    for path, leaf in leaves:
        shown = describe(leaf.dtype, leaf.shape) if encoding.has_data(leaf) else f"{leaf!r:.200}"
        value = f" = {leaf.item()}" if encoding.has_data(leaf) and not leaf.shape else ""
        _print(f"  {path:{width}}  {shown}{value}")


def verify(options: argparse.Namespace) -> None:
    """Read every block of a checkpoint, and compare it with its checksum."""
    source = open_source(options.checkpoint)
    if not isinstance(source, manifest.Manifest):
        _print(f"{source.folder}: every file has its full length. Hugging Face's weights have no checksums to compare.")
        return
    if faults := source.verify():
        raise cf.Error(f"{source.folder} is not whole:{listing(map(str, faults))}".rstrip())
    size = sum(entry.bytes for file in source.files() for entry in file.entries.values())
    _print(f"{source.folder} is whole: all {_size(size)} match their checksums.")


def _at(node: Any, path: str) -> Any:
    for key in filter(None, path.split("/")):
        node = {str(own): child for own, child in encoding.children(node) or ()}.get(key)
    return node


def _params(tree: Any, given: str | None) -> Any:
    for path in [given] if given else ["state/params", "params", ""]:
        if isinstance(node := _at(tree, path), Mapping):
            return node
    raise cf.Error(f"--params: there is no dict at {given or 'state/params'}. `checkpoint inspect` lists the paths.")


def export(options: argparse.Namespace) -> None:
    """Write a checkpoint's params as a folder that Hugging Face's from_pretrained opens."""
    tree = cf.checkpoint.load(options.checkpoint, lazy=True)
    params, model, config = _params(tree, options.params), _at(tree, "run/model"), _at(tree, "run/config")
    tokenizer = _at(tree, "run/tokenizer/name")
    if model in ("bert", "gpt", "llama", "vit"):
        if options.config:
            raise cf.Error(f"--config: {options.checkpoint} is of colofunc's {model}, and has its own. Leave it out.")
        try:
            config = getattr(cf.models, model).Config(**config)
        except TypeError as error:
            raise cf.Error(f"{options.checkpoint}: run/config is not a config of {model}: {error}.") from error
        config, params = cf.models.to_huggingface(config, params)
    elif options.config:
        config = options.config
    elif model:
        config, tokenizer = config or model, tokenizer or model
    else:
        raise cf.Error(f"{options.checkpoint} does not say its model. Give --config with that one's name or folder.")
    plain, dtype = tokenizer in ("bytes", "characters"), options.dtype and getattr(torch, options.dtype)
    cf.checkpoint.export(options.out, params, config, tokenizer=None if plain else tokenizer, dtype=dtype)
    _print(f"Wrote {options.out}, which from_pretrained opens.{f' Its tokens are {tokenizer}.' if plain else ''}")
