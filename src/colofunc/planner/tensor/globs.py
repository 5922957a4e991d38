"""Writes a layout for each leaf as the few globs that a person would."""

import fnmatch
import glob
import re
from collections.abc import Iterator, Mapping

from colofunc.core.layout import Shape, Split
from colofunc.core.spec import P, parts
from colofunc.planner.tensor.repeats import indices_in


def spec_of(split: Split | None, shape: Shape, axis: str) -> P:
    if split is None:
        return P()
    count = shape[split.dim] // (split.size * split.inner)
    return P(*[None] * split.dim, parts(count, axis) if count > 1 else axis)


def as_globs(specs: Mapping[str, P]) -> dict[str, P]:
    """Globs that give each path its P, and match none that is to stay whole."""
    names = {path.replace(".", "/"): spec for path, spec in specs.items()}
    left, found = {name for name, spec in names.items() if spec != P()}, {}
    for path, spec in specs.items():
        if path.replace(".", "/") not in left:
            continue
        fitting = {}
        for pattern in _patterns(path):
            matched = fnmatch.filter(names, pattern.replace(".", "/"))
            if all(names[name] == spec for name in matched):
                fitting[pattern] = left.intersection(matched)
        # Paths that differ only as `a.b` and `a/b` do have no glob of their own, and share the first's layout.
        best = max(fitting, key=lambda pattern: len(fitting[pattern]), default=glob.escape(path))
        found[best] = spec
        left -= fitting.get(best, {path.replace(".", "/")})
    return found


def _patterns(path: str) -> Iterator[str]:
    """The most readable first: the path itself, and then ever longer ends of it."""
    yield (path := glob.escape(path))
    if not (indices := indices_in(path)):
        return
    general = path
    for index in reversed(indices):
        general = f"{general[: index.start()]}*{general[index.end() :]}"
    cuts = [found.start() for found in re.finditer(r"[./]", path)]
    ends = [f"*{path[cut:]}" for cut in reversed(cuts) if cut >= indices[0].end()]
    named = [end for end in ends if end[2:] not in ("weight", "bias")]
    last = indices[-1]
    digits = "02468" if int(last[0]) % 2 == 0 else "13579"
    for pattern in (*named, general, f"{path[: last.start()]}*[{digits}]{path[last.end() :]}"):
        yield pattern
        if module := re.fullmatch(r"(.*[./])(weight|bias)", pattern):
            yield f"{module[1]}*"
