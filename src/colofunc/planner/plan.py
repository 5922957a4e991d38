"""A choice of mesh and transforms, as a value that applies itself and prints as code."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from colofunc.api.function import Function
from colofunc.core.errors import Error, check_count
from colofunc.core.mesh import Mesh
from colofunc.core.spec import P, check_specs
from colofunc.core.stores import bytes_in
from colofunc.schedules.named import NAMED
from colofunc.transforms.accumulate import accumulate
from colofunc.transforms.pipeline import pipeline
from colofunc.transforms.remat import remat
from colofunc.transforms.shard import shard
from colofunc.transforms.zero import zero

_SCHEDULES = [name for name in NAMED if name not in ("search", "forward-only")]
_WIDTH = 100  # of the printed code


@dataclass(frozen=True, kw_only=True)
class Plan:
    """How a function runs on `Mesh(pp=, dp=, tp=)`. `plan(fn)` is `fn` under the transforms that the plan prints.

    >>> print(Plan(pp=2, dp=4, zero=1, microbatches=8, schedule="zb-h1", cuts=["layers/6/*"]))
    mesh = cf.Mesh(pp=2, dp=4, tp=1)
    loss = cf.zero(loss, axis='dp', stage=1)
    loss = cf.pipeline(loss, axis='pp', microbatches=8, schedule='zb-h1', cuts=['layers/6/*'])
    """

    pp: int = 1
    dp: int = 1
    tp: int = 1
    layouts: Mapping[str, P] = field(default_factory=dict, hash=False)  # of the params over "tp"
    zero: int = 0  # the stage; 0 is plain data parallelism
    keep: str = "action"
    microbatches: int = 1
    schedule: str = "1f1b"
    chunks: int | None = None
    cuts: Sequence[str] = ()  # the layers that start the second and later stages; by cost if there are none
    remat: int | None = None  # the budget for a rank's activations
    device: str | None = None  # of the mesh

    def __post_init__(self) -> None:
        for name in ("pp", "dp", "tp", "microbatches"):
            check_count("Plan()", name, getattr(self, name))
        check_count("Plan()", "chunks", 1 if self.chunks is None else self.chunks)
        for name, choices in (("zero", (0, 1, 2, 3)), ("keep", ("action", "step")), ("schedule", _SCHEDULES)):
            if (given := getattr(self, name)) not in choices or type(given) is not type(choices[0]):
                raise Error(f"Plan(): {name} must be one of {list(choices)}, not {given!r}.")
        if not isinstance(self.cuts, list | tuple) or not all(isinstance(cut, str) for cut in self.cuts):
            raise Error(f"Plan(): cuts is a list of layers' names, such as ['layers/6/*'], not {self.cuts!r}.")
        if not isinstance(self.layouts, Mapping):
            raise Error(f"Plan(): layouts is a dict from globs to P, not {self.layouts!r}.")
        check_specs("Plan()", self.layouts)
        object.__setattr__(self, "cuts", tuple(self.cuts))
        object.__setattr__(self, "remat", bytes_in("Plan()", self.remat))

    @property
    def mesh(self) -> Mesh:
        """It always has the three axes, so code that names one works under every plan."""
        return Mesh(self.device, pp=self.pp, dp=self.dp, tp=self.tp)

    def __call__(self, fn: Function) -> Any:
        """`fn` under the plan's transforms."""
        for transform, options in self._stack():
            fn = transform(fn, **options)
        return fn

    def __str__(self) -> str:
        return "\n".join([f"mesh = cf.{self.mesh}", *(_line(fn.__name__, options) for fn, options in self._stack())])

    def _stack(self) -> list[tuple[Callable[..., Any], dict[str, Any]]]:
        stack: list[tuple[Callable[..., Any], dict[str, Any]]] = []
        specs: dict[str, Any] = {"params": dict(self.layouts)} if self.layouts and self.tp > 1 else {}
        if specs := specs | ({"batch": P("dp")} if self.dp > 1 and not self.zero else {}):
            stack.append((shard, specs))
        if self.zero and self.dp > 1:
            stack.append((zero, {"axis": "dp", "stage": self.zero} | ({"keep": "step"} if self.keep == "step" else {})))
        if self.pp > 1:
            options = {"axis": "pp", "microbatches": self.microbatches, "schedule": self.schedule}
            given = {"chunks": self.chunks, "cuts": list(self.cuts)}
            stack.append((pipeline, options | {name: value for name, value in given.items() if value}))
        elif self.microbatches > 1:
            stack.append((accumulate, {"microbatches": self.microbatches}))
        if self.remat is not None:
            stack.append((remat, {"budget": self.remat}))
        return stack


def _line(name: str, options: dict[str, Any]) -> str:
    arguments = ["loss", *(f"{key}={_code(value)}" for key, value in options.items())]
    if len(line := f"loss = cf.{name}({', '.join(arguments)})") <= _WIDTH and "\n" not in line:
        return line
    return f"loss = cf.{name}(\n" + "".join(f"    {argument},\n" for argument in arguments) + ")"


def _code(value: Any) -> str:
    """Users' names pass through `repr`, and so stay text."""
    if isinstance(value, P):
        entries = (repr(x) if isinstance(x, str | tuple | None) else f"cf.{x!r}" for x in value._dims)
        return f"cf.P({', '.join(entries)})"
    if not isinstance(value, dict | list):
        return repr(value)
    items = [f"{key!r}: {_code(value[key])}" for key in value] if isinstance(value, dict) else [*map(repr, value)]
    start, end = "{}" if isinstance(value, dict) else "[]"
    lines = [""]
    for item in items:
        lines += [""] if lines[-1] and len(lines[-1]) + len(item) > _WIDTH - 20 else []
        lines[-1] += f" {item},"
    if len(lines) == 1:
        return f"{start}{', '.join(items)}{end}"
    return start + "".join(f"\n       {line}" for line in lines) + f"\n    {end}"
