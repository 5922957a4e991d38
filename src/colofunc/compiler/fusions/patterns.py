"""Patterns, written as arithmetic on terms, and the search for them.

A term that occurs twice stands for one value. Sums and products match in either order, and casts between floats may
stand anywhere.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from colofunc.compiler.fusions.editor import Editor
from colofunc.graph import ops
from colofunc.graph.ir import Node, Primitive, Value, name_of, named_arguments
from colofunc.partition.route import move_of

Bound = dict[Any, Any]  # for each term its node, value or constant; and each passage on the way
ANY = object()


class Term:
    def __add__(self, other: Any) -> "Op":
        return op("add", self, other)

    def __sub__(self, other: Any) -> "Op":
        return op("sub", self, other)

    def __mul__(self, other: Any) -> "Op":
        return op("mul", self, other)

    def __truediv__(self, other: Any) -> "Op":
        return op("div", self, other)

    def __pow__(self, other: Any) -> "Op":
        return op("pow", self, other)

    def __neg__(self) -> "Op":
        return op("neg", self)

    def __or__(self, other: "Term") -> "Either":
        return Either((self, other))


@dataclass(frozen=True, eq=False)
class Var(Term):
    """An operand, if `fits(operand, result)`. It is the value before any cast that only widens it."""

    name: str
    fits: Callable[[Any, Value], bool]


@dataclass(frozen=True, eq=False)
class Op(Term):
    """A node's result. The arguments of an ATen op that are left out have their defaults."""

    name: str
    args: tuple[Any, ...]
    when: Callable[[Node], bool] | None = None


@dataclass(frozen=True, eq=False)
class Output(Term):
    of: Op
    index: int


@dataclass(frozen=True, eq=False)
class Either(Term):
    """The first that matches, unless the rest of the pattern then fails."""

    options: tuple[Term, ...]


def op(name: str, *args: Any, when: Callable[[Node], bool] | None = None) -> Op:
    return Op(name, args, when)


def passage(item: Any) -> Node | None:
    """The node that made a value, if it only casts between floats of 16 bits or more, or hands it to one stage."""
    if not isinstance(item, Value) or (node := item.node) is None:
        return None
    cast = node.op is ops.CAST and all(x.dtype.is_floating_point and x.dtype.itemsize > 1 for x in (*node.inputs, item))
    return node if cast or move_of(node) == "keep" else None


def value_of(term: Term, bound: Bound) -> Any:
    if isinstance(term, Output):
        return bound[term.of].results[term.index] if term.of in bound else None
    found = bound.get(term)
    if isinstance(term, Either):
        return found and value_of(found, bound)
    return found.outputs[0] if isinstance(found, Node) else found


def matches(term: Any, item: Any, bound: Bound, result: Value) -> Iterator[Bound]:
    """Every way to extend `bound` so that the term is the item. `result` is the whole pattern's."""
    if isinstance(term, Either):
        for option in [bound[term]] if term in bound else term.options:
            yield from matches(option, item, bound | {term: option}, result)
    elif isinstance(term, Var):
        while (node := passage(item)) and (node.op is not ops.CAST or node.inputs[0].bytes < item.bytes):
            item = node.inputs[0]
        if bound[term] == item if term in bound else term.fits(item, result):
            yield bound | {term: item}
    elif isinstance(term, Term):
        while node := passage(item):
            item, bound = node.inputs[0], bound | {node: node}
        if isinstance(item, Value) and (node := item.node):
            if isinstance(term, Op):
                yield from _node_matches(term, node, bound, result)
            elif isinstance(term, Output) and node.results[term.index :][:1] == (item,):
                yield from _node_matches(term.of, node, bound, result)
    elif isinstance(term, tuple):
        if isinstance(item, tuple) and len(item) == len(term):
            yield from _all_match(term, item, bound, result)
    elif term is ANY or term == item or (type(term) is type(item) is float and math.isclose(term, item)):
        yield bound


def _node_matches(term: Op, node: Node, bound: Bound, result: Value) -> Iterator[Bound]:
    if term in bound or name_of(node.op).removeprefix("colofunc::") != term.name:
        yield from [bound] * (bound.get(term) is node)
        return
    args, defaults = node.args, [ANY] * len(node.args)
    if not isinstance(node.op, Primitive):
        args = tuple(named_arguments(node.op, node.args, node.kwargs).values())
        defaults = list(named_arguments(node.op, (), {}).values())
    wanted = (*term.args, *defaults[len(term.args) :])
    if len(wanted) == len(args) and (term.when is None or term.when(node)):
        for order in (
            [args, (args[1], args[0], *args[2:])] if term.name in ("add", "mul") and len(term.args) == 2 else [args]
        ):
            yield from _all_match(wanted, order, bound | {term: node}, result)


def _all_match(terms: tuple[Any, ...], items: tuple[Any, ...], bound: Bound, result: Value) -> Iterator[Bound]:
    if not terms:
        yield bound
        return
    for found in matches(terms[0], items[0], bound, result):
        yield from _all_match(terms[1:], items[1:], found, result)


def sites(term: Any, bound: Bound, editor: Editor) -> list[Value]:
    """Where a term may be, to judge by those of its parts that are bound."""
    if isinstance(term, Term) and isinstance(value := value_of(term, bound), Value):
        return [value]
    if isinstance(term, Either):
        return [value for option in term.options for value in sites(option, bound, editor)]
    found = (sites(part, bound, editor) for part in (term.args if isinstance(term, Op) else ()))
    below = next((values for values in found if any(value.shape for value in values)), [])
    readers = [node for value in below for node in editor.readers[value] if node]
    for node in readers:
        readers += filter(None, editor.readers[node.outputs[0]] if passage(node.outputs[0]) else ())
    return [node.outputs[0] for node in readers if not passage(node.outputs[0])]


def first_ops(term: Term) -> set[str]:
    """The names of the ops that can make a term."""
    if isinstance(term, Either):
        return set().union(*map(first_ops, term.options))
    return first_ops(term.of) if isinstance(term, Output) else {term.name} if isinstance(term, Op) else set()


def parts(term: Any) -> Iterator[Any]:
    """The term, and all that it is made of."""
    yield term
    inner = term.options if isinstance(term, Either) else term.args if isinstance(term, Op) else ()
    for each in (term.of,) if isinstance(term, Output) else term if isinstance(term, tuple) else inner:
        yield from parts(each)
