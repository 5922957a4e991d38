"""Writes a layout for each leaf as the few globs that a person would."""

import fnmatch
import glob
import re
from collections.abc import Iterator, Mapping

from colofunc.core.layout import Shape, Split
from colofunc.core.spec import P, parts
from colofunc.planner.tensor.repeats import indices_in, pattern_of

_FEWEST_ALTERNATE = 5  # leaves, for which a glob of odd or even layers is easier to read than a list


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
            clumsy = "*[" in pattern and len(matched) < _FEWEST_ALTERNATE
            if not clumsy and all(names[name] == spec for name in matched):
                fitting[pattern] = left.intersection(matched)
        # Paths that differ only as `a.b` and `a/b` do have no glob of their own, and share the first's layout.
        best = max(fitting, key=lambda pattern: len(fitting[pattern]), default=glob.escape(path))
        found[best] = spec
        left -= fitting.get(best, {path.replace(".", "/")})
    return found


def _patterns(path: str) -> Iterator[str]:
    """The most readable first: ever longer ends of a layer's path, and the path itself."""
    indices, patterns = indices_in(path := glob.escape(path)), []
    if indices:
        cuts = [found.start() for found in re.finditer(r"[./]", path) if found.start() >= indices[0].end()]
        patterns = [f"*{path[cut:]}" for cut in reversed(cuts) if path[cut + 1 :] not in ("weight", "bias")]
        patterns += [] if patterns else [path]
        patterns += [pattern_of(path, indices), path]
        start, end = indices[-1].span()
        patterns.append(f"{path[:start]}*[{'13579' if int(path[end - 1]) % 2 else '02468'}]{path[end:]}")
    for pattern in patterns or [path]:
        yield pattern
        if module := re.fullmatch(r"(.*[./])(weight|bias)", pattern):
            yield f"{module[1]}*"
