"""The params as placed tensors, and what their layouts make of each axis of the mesh."""

import bisect
import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from colofunc.api.placed import Cell, Placed, form_of, place_on
from colofunc.core import tree
from colofunc.core.errors import Error, listing
from colofunc.core.layout import REPLICATED, Layout, Owned, Split, owned
from colofunc.core.lazy import Lazy
from colofunc.core.mesh import Mesh
from colofunc.core.spec import assign, layout_of
from colofunc.inference.attention import HEADS_DIM
from colofunc.inference.decoders import Decoder, Params
from colofunc.runtime.agreement import agree, together


def wrap(
    piece: Tensor | None, shape: Any, dtype: torch.dtype, layout: Layout, mesh: Mesh, device: torch.device
) -> Placed:
    return Placed(form_of(tuple(shape), dtype, layout, mesh), Cell(piece), device)


def _by_path(params: Any) -> dict[str, Any]:
    leaves, structure = tree.flatten(params)
    return dict(zip(tree.paths(structure), leaves))


def shapes_of(decoder: Decoder) -> dict[str, torch.Size]:
    with torch.device("meta"):
        return {path: x.shape for path, x in _by_path(decoder.init()).items()}


def check_params(params: Any, shapes: dict[str, torch.Size]) -> None:
    if not isinstance(params, dict):
        raise Error(f"Engine(): params must be the model's dict, such as state.params, not a {type(params).__name__}.")
    found = _by_path(params)
    wrong = [f"{path}  is missing" for path in shapes if not isinstance(found.get(path), Tensor)]
    wrong += [
        f"{path}  is {list(x.shape)}, and not {list(shapes[path])}"
        for path, x in found.items()
        if isinstance(x, Tensor) and x.shape != shapes.get(path, x.shape)
    ]
    wrong += [f"{path}  is not the model's" for path in found if path not in shapes]
    wrong += [f"{path}  is on the meta device" for path, x in found.items() if isinstance(x, Tensor) and x.is_meta]
    if wrong:
        raise Error(f"Engine(): the params do not fit the config:{listing(wrong)}Pass those that its init() makes.")
    if len(dtypes := {x.dtype for x in found.values()}) > 1:
        raise Error(f"Engine(): the params mix {' and '.join(sorted(map(str, dtypes)))}. Cast them to one dtype.")


def _plain(node: Any) -> Any:
    """In dicts and lists. Programs take the leaves by position, and other nodes may flatten in another order."""
    if isinstance(node, Mapping):
        return {key: _plain(child) for key, child in node.items()}
    return [*map(_plain, node)] if isinstance(node, list | tuple) else node


def placed(params: Params, decoder: Decoder, mesh: Mesh) -> Params:
    """Placed leaves stay as they are. Of any other, this rank keeps its piece over "tp", "ep" and "pp"."""
    (leaves, structure), sizes, at, device = tree.flatten(_plain(params)), mesh.shape, place_on(mesh), mesh.device
    paths = tree.paths(structure)
    if not (plain := {path: x for path, x in zip(paths, leaves) if not isinstance(x, Placed)}):
        return structure.unflatten(leaves)
    splits = assign("Engine()", decoder.layouts(sizes), paths, leaves, sizes)
    owners = _owners(params, decoder, sizes.get("pp", 1))
    if mesh.size > 1:
        agree("Engine()", str(sizes), wholes=plain)

    def lay(path: str, x: Tensor, axes: Any) -> Tensor:
        if isinstance(x, Placed):
            return x
        part = next(part for part in owners if f"{path}/".startswith(f"{part}/"))
        layout, piece = layout_of(axes, tuple(x.shape), sizes).set("pp", owners[part]), None
        if layout.holds(at) and isinstance(x, Lazy):
            piece = x.piece(layout, sizes, at).to(device)
        elif layout.holds(at):  # a view of a piece would keep the whole alive
            piece = layout.piece(x.detach(), sizes, at).to(device, copy=bool(layout.splits()))
        return wrap(piece, x.shape, x.dtype, layout, mesh, device)

    with together(mesh.size > 1):
        return structure.unflatten([*map(lay, paths, leaves, splits)])


def _owners(params: Params, decoder: Decoder, ranks: int) -> dict[str, Owned | None]:
    """For each layer and each other entry of the params. A token reads all of a stage's weights, so they are even."""
    layers = params["layers"]
    if len(layers) < ranks - 1:
        raise Error(f"Engine(): {len(layers)} layers and a head are too few for pp={ranks}. Use a shorter axis.")
    parts = [*layers, [params[name] for name in decoder.head_reads]]
    weights = [sum(x.numel() for x in tree.leaves(part)) for part in parts]
    middles = [end - weight / 2 for end, weight in zip(itertools.accumulate(weights), weights)]
    cuts = [0]
    for rank in range(1, ranks):
        even = bisect.bisect(middles, sum(weights) * rank / ranks)
        cuts.append(min(max(even, cuts[-1] + 1), len(parts) - ranks + rank))
    found = {f"layers/{index}": [bisect.bisect(cuts, index) - 1] for index in range(len(layers))}
    for names, rank in ((decoder.embed_reads, 0), (decoder.head_reads, ranks - 1)):
        for name in names:
            found.setdefault(name, []).append(rank)
    return {part: owned(holders, ranks) for part, holders in found.items()}


@dataclass(frozen=True)
class Axes:
    """Each axis of the mesh with several ranks has one of these roles."""

    stages: str | None  # its ranks own different leaves
    heads: Layout  # the cache's splits, on the axes that divide the keys' weights by whole heads
    # The others share out the requests, and their pools of blocks: each index of them is a lane.
    data: tuple[str, ...]  # Those that split no weight compute their own tokens alone.
    mixed: tuple[str, ...]  # The rest compute on all lanes' tokens, since tokens are cheaper to move than weights.

    @property
    def lanes(self) -> tuple[str, ...]:
        return *self.data, *self.mixed


def axes_of(params: Params, head_width: int, sizes: dict[str, int]) -> Axes:
    layouts = {x.form.layout for x in tree.leaves(params)}
    stages = next((axis for axis in sizes if any(isinstance(layout[axis], Owned) for layout in layouts)), None)
    keys: list[Layout] = [layer["attention"]["key"]["weight"].form.layout for layer in params["layers"]]
    heads = REPLICATED
    for axis, split in keys[0].splits(0).items():
        if split.size == sizes[axis] and split.inner % head_width == 0 and all(key[axis] == split for key in keys):
            heads = heads.set(axis, Split(HEADS_DIM, split.size, split.inner // head_width))
    left = [axis for axis, size in sizes.items() if size > 1 and axis != stages and not heads[axis]]
    mixed = tuple(axis for axis in left if any(layout[axis] for layout in layouts))
    return Axes(stages, heads, tuple(axis for axis in left if axis not in mixed), mixed)
