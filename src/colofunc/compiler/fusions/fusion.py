"""A pattern with the kernel that equals it, and what must hold for one to replace the other.

Each fusion is an identity of its own, so a forward kernel is right whether or not its backward one was found. A
backward pattern may look into forward nodes, which then need not be kept for it.
"""

import dataclasses
import functools
import inspect
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from colofunc.compiler.fusions.editor import Editor, one_stage
from colofunc.compiler.fusions.patterns import Bound, Term, Var, first_ops, matches, parts, passage, sites, value_of
from colofunc.core.layout import Shape
from colofunc.graph import ops, table
from colofunc.graph.ir import Node, Primitive, Value, name_of, viewed
from colofunc.partition.route import move_of
from colofunc.partition.rule import Call, Piece

Tensor = torch.Tensor
Forms = tuple[tuple[Shape, torch.dtype] | None, ...]


@dataclass(frozen=True)
class Match:
    """What a pattern's terms stand for, with the results and the nodes that a kernel would replace."""

    bound: Bound
    results: list[Value | None]
    makers: list[Node]
    dying: set[Node]

    def __getitem__(self, term: Term | str) -> Any:
        if isinstance(term, str):
            return next((item for var, item in self.bound.items() if isinstance(var, Var) and var.name == term), None)
        return value_of(term, self.bound)


@dataclass(frozen=True)
class Fusion:
    row: str  # of the table
    results: Sequence[Term]  # the first must be there
    nodes: Callable[[Editor, Match], list[Node]]  # the last makes the results
    like: Sequence[str] = ()  # the operands whose dtype the kernel's first result has
    when: Callable[[Match], Any] = lambda match: True

    @functools.cached_property
    def further(self) -> list[Term]:
        """The results that are no part of the first, and so must be looked for."""
        return [term for term in self.results[1:] if not any(term is part for part in parts(self.results[0]))]


FUSIONS: dict[str, list[Fusion]] = defaultdict(list)  # by the op that makes the first result, in order of preference


def register(fusion: Fusion) -> None:
    for name in first_ops(fusion.results[0]):
        FUSIONS[name].append(fusion)


def fuses(row: str, *results: Term, piece_of: Term | None = None, **options: Any) -> Callable[[Any], Any]:
    """Decorates a function that gives the results from the pattern's operands, which it takes by name.

    Its parameter `wanted` says which results were found, and `piece` has the shape of `piece_of` and this rank's
    positions in it.
    """

    def decorate(fn: Callable[..., Any]) -> Callable[..., Any]:
        names = list(inspect.signature(fn).parameters)

        @functools.wraps(fn)
        def kernel(forms: Forms, *operands: Any) -> list[Tensor | None]:
            found = fn(*operands)
            found = [found] if isinstance(found, Tensor) else found
            return [form and x.reshape(form[0]).to(form[1]) for x, form in zip(found, forms)]

        primitive = Primitive(fn.__name__, kernel)

        def nodes(editor: Editor, match: Match) -> list[Node]:
            given = {name: match[name] for name in names} | {"wanted": tuple(x is not None for x in match.results)}
            casts = _widen(editor, match, given, options.get("like", ()))
            args = (None, *(given[name] for name in names))
            local = functools.partial(_local, (1 + names.index("piece"), match[piece_of]) if piece_of else None)
            return [*casts, Node(primitive, args, {}, tuple(match.results), match.makers[0].origin, None, local)]

        register(Fusion(row, results, nodes, **options))
        return fn

    return decorate


def _local(located: tuple[int, Value] | None, node: Node, piece: Piece) -> Call:
    args = [tuple(value and (piece.shape(value), value.dtype) for value in node.results), *node.args[1:]]
    if located:
        index, value = located
        args[index] = value.shape, tuple(piece.positions(value, dim) for dim in range(len(value.shape)))
    return node.op.kernel, tuple(args)


def _dtype(match: Match, like: Sequence[str]) -> torch.dtype | None:
    dtypes = [match[name].dtype for name in like if match[name]]
    return functools.reduce(torch.promote_types, dtypes) if dtypes else None


def _widen(editor: Editor, match: Match, given: dict[str, Any], like: Sequence[str]) -> list[Node]:
    """Casts an operand if the kernel would otherwise round its result. Gives the node of the cast, if that is new."""
    result, dtype = match.results[0], _dtype(match, like)
    if result is None or dtype is None or torch.promote_types(dtype, result.dtype) == dtype:
        return []
    name, origin = next(name for name in reversed(like) if given[name]), match.makers[0].origin
    x = given[name]
    for node in filter(None, editor.readers[x]):
        if node.op is ops.CAST and node.outputs[0].dtype == result.dtype and _beside(node, match.makers[0]):
            given[name] = node.outputs[0]
            return []
    given[name] = Value(x.shape, result.dtype, x.layout)
    return [Node(ops.CAST, (x, result.dtype), {}, given[name], origin)]


def _beside(node: Node, other: Node) -> bool:
    return (node.origin.role, node.origin.scopes) == (other.origin.role, other.origin.scopes) and one_stage(
        [node, other]
    )


def fuse(editor: Editor, root: Node) -> None:
    """Applies the first fusion that fits, of those whose first result the node makes."""
    result = root.outputs[0]
    for fusion in FUSIONS.get(name_of(root.op).removeprefix("colofunc::"), ()) if not passage(result) else ():
        dtype = result.dtype if result.dtype.itemsize > 1 else root.inputs[0].dtype
        if not table.ours(fusion.row, editor.device, dtype, editor.local(result)):
            continue
        for first in matches(fusion.results[0], result, {}, result):
            for bound in _completed(editor, fusion.further, first, result):
                match = _checked(editor, fusion, bound, root)
                if match and fusion.when(match) and _replace(editor, fusion, match):
                    return


def _completed(editor: Editor, terms: Sequence[Term], bound: Bound, result: Value) -> Iterator[Bound]:
    """With as many of the further results as can be found, and then with fewer."""
    if not terms:
        yield bound
        return
    if value_of(terms[0], bound) is None:
        for site in sites(terms[0], bound, editor):
            for found in matches(terms[0], site, bound, result):
                yield from _completed(editor, terms[1:], found, result)
    yield from _completed(editor, terms[1:], bound, result)


def _checked(editor: Editor, fusion: Fusion, bound: Bound, root: Node) -> Match | None:
    match = Match(bound, [value_of(term, bound) for term in fusion.results], [], set())
    matched = {node for node in bound.values() if isinstance(node, Node)}
    if _rounds(match, matched):
        return None
    own = {node for node in matched if node.origin.role == root.origin.role}
    after = editor.casts_to(root.outputs[0], _dtype(match, fusion.like))
    if after and all(_beside(node, root) for node in after):
        match.results[0] = after[-1].outputs[0]
        own.update(after)
    makers = [value.node for value in match.results if value and value.node]
    match.makers.extend(dict.fromkeys([root, *makers]))
    for node in sorted(own, key=editor.place, reverse=True):
        if all(x in match.results or match.dying.issuperset(editor.readers[x]) for x in node.outputs):
            match.dying.add(node)
    computing = [node for node in own if not _is_free(node)]
    named = any(node.origin.names for node in match.dying.difference(makers))  # a remat policy may ask for it
    together = all(_beside(node, root) for node in (*computing, *makers)) and one_stage(match.dying)
    return match if together and not named and match.dying.issuperset([*computing, *makers]) else None


def _is_free(node: Node) -> bool:
    """Whether a node may stay for other readers, at no cost to the fusion."""
    out = node.outputs[0]
    return node.op in (ops.CAST, ops.FULL) or not out.shape or bool(move_of(node)) or viewed(out) is not out


def _rounds(match: Match, nodes: set[Node]) -> bool:
    """Whether something inside is in float64, or narrower than all operands and results: the user's own arithmetic."""

    def floats(items: Any) -> set[torch.dtype]:
        return {x.dtype for x in items if isinstance(x, Value) and x.shape and x.dtype.is_floating_point}

    ends = floats([*match.bound.values(), *match.results])
    inner = floats(x for node in nodes for x in node.outputs) - ends
    narrowest = min(dtype.itemsize for dtype in ends)
    return torch.float64 in inner or any(dtype.itemsize <= narrowest for dtype in inner)


def _replace(editor: Editor, fusion: Fusion, match: Match) -> bool:
    makers = {value: value.node for value in match.results if value}
    new = fusion.nodes(editor, match)
    if not editor.fits(match.makers, [x for node in new for x in node.inputs], match.dying):
        for value, node in makers.items():
            value.node = node
        return False
    names = tuple(name for node in match.makers for name in node.origin.names)
    stage = next((node.stage for node in match.dying if node.stage is not None), None)
    new[-1].origin = dataclasses.replace(new[-1].origin, names=names)
    for node in new:
        node.stage = stage
    editor.replace(match.makers, new)
    return True
