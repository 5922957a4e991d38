"""`jit`, `grad` and `value_and_grad`."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch

from colofunc.api.call import Call, filled, values_of
from colofunc.api.function import Function, opened
from colofunc.api.job import Job
from colofunc.api.runner import Runner
from colofunc.compiler.planning import make_plan
from colofunc.compiler.tracing import Traced, new_tracer, recording, trace, wrapped
from colofunc.core import tree
from colofunc.core.errors import Error
from colofunc.core.layout import REPLICATED
from colofunc.core.mesh import Mesh
from colofunc.graph.ir import Value
from colofunc.graph.trace import active
from colofunc.graph.transform import Scaling, Transform, scaling_of

Seed = int | torch.Tensor | None


def loss_of(has_aux: bool) -> Callable[[Any], Any]:
    def first(result: Any) -> Any:
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise Error(f"has_aux=True needs the function to return (loss, aux), not a {type(result).__name__}.")
        return result[0]

    return first if has_aux else lambda result: result


def check_seed(caller: str, seed: Any) -> None:
    whole = isinstance(seed, int) and -(2**63) <= seed < 2**63
    if not whole and not (isinstance(seed, torch.Tensor) and seed.shape == () and seed.dtype == torch.int64):
        raise Error(f"{caller}: seed must be a 64-bit integer, or a 0-d int64 tensor, not {seed!r}.")


def with_seed(fn: Function, kwargs: dict[str, Any], seed: Seed) -> dict[str, Any]:
    """`seed=` keys a call's random ops. A function with a parameter of that name gets it as well."""
    return {**kwargs, "seed": seed} if seed is not None and _takes_seed(fn) else kwargs


def _takes_seed(fn: Function) -> bool:
    try:
        return "seed" in inspect.signature(fn).parameters
    except ValueError:  # a builtin
        return False


def run(
    runner: Runner,
    make: Callable[..., Job],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    seed: Seed,
    scaling: Scaling | None = None,
) -> Any:
    """`scaling` is that of the transforms, if the job is a `gradient_job`."""
    if seed is not None:
        check_seed(runner.name, seed)
    call = Call(args, kwargs)
    compiled = runner.compiled(call, functools.partial(make, call, seed is not None), seed is None)
    if scaling is None:
        return compiled([*call.tensors, seed, 0])
    for scale in scaling.attempts():
        result, fits = compiled([*call.tensors, seed, 0, torch.tensor(scale, dtype=torch.float32, device="cpu")])
        if fits:  # the same on all ranks
            break
    return result


def start_job(traced: Traced, call: Call, transforms: Sequence[Transform], mesh: Mesh) -> Job:
    # With no mesh anywhere, plain tensors go in and plain tensors come out.
    plain = not mesh.shape and not any(form.mesh for form in call.forms)
    return Job(make_plan(traced, call.layouts, transforms, mesh.shape), traced.result, plain=plain)


def forward_job(
    fn: Function,
    transforms: Sequence[Transform],
    donated: Sequence[int],
    call: Call,
    seeded: bool,
    mesh: Mesh,
    **how: Any,
) -> Job:
    traced = trace(wrapped(fn, transforms), *call.abstract(), mesh, seeded=seeded, **how)
    job = start_job(traced, call, transforms, mesh)
    replaced = {}
    for argument, form in zip(traced.arguments, call.forms):
        # A plain tensor cannot be marked as gone, so it is taken only if it is then given its new value.
        if argument.position in donated and (form.mesh or argument.changed):
            job.donated[argument.stored] = None
            if argument.changed:
                replaced[argument.changed] = job.lay(argument.changed, form.layout or REPLICATED)
                job.written[argument.stored] = replaced[argument.changed]
    job.result = tree.tree_map(lambda leaf: replaced.get(leaf, leaf) if isinstance(leaf, Value) else leaf, job.result)
    return job


def gradient_job(
    fn: Function, transforms: Sequence[Transform], has_aux: bool, with_value: bool, call: Call, seeded: bool, mesh: Mesh
) -> Job:
    """`fn` is already wrapped."""
    args, kwargs = call.abstract()
    if not args:
        raise Error("A gradient is taken by the first positional argument, and this call has none.")
    scaling = scaling_of(transforms)
    traced = trace(fn, args, kwargs, mesh, seeded=seeded, objective=loss_of(has_aux), scaled=bool(scaling))
    job = start_job(traced, call, transforms, mesh)
    found = iter(zip(traced.arguments, job.planned.leaves))

    def gradient(value: Any) -> Any:
        if not isinstance(value, Value):
            return value
        argument, leaf = next(found)
        if argument.gradient:
            return job.lay(argument.gradient, leaf.gradient)
        job.zeros[value] = leaf.gradient
        return value

    grads, fits = tree.tree_map(gradient, args[0]), True
    if scaling and traced.scale:
        grads, fits = _unscaled(job, grads, traced.scale, scaling, mesh)
    value = tuple(traced.result) if has_aux else traced.result
    job.result = (value, grads) if with_value else (grads, value[1]) if has_aux else grads
    if scaling:
        job.result = job.result, fits
    return job


def _unscaled(job: Job, grads: tree.Tree, scale: Value, scaling: Scaling, mesh: Mesh) -> tuple[tree.Tree, Any]:
    """The gradients, and whether they will do. With no other scale to try they must, and nobody waits to hear it."""
    problem = job.planned.problem
    with recording(tracer := new_tracer(problem.graph, mesh.device), "update"):
        found = {x: tracer.tensor(x) / tracer.tensor(scale) for x in values_of(grads) if x not in job.zeros}
        fits = len(scaling.attempts()) == 1 or tracer.value(scaling.fits(list(found.values())))
        laid = {x: job.lay(tracer.value(grad), problem.fixed[x]) for x, grad in found.items()}
    return filled(grads, [laid.get(x, x) for x in values_of(grads)]), fits


def jit(
    fn: Function, *, mesh: Mesh | None = None, compile: bool = False, donate_argnums: int | Sequence[int] = ()
) -> Function:
    """`jit(fn, mesh=mesh)(*args)` is `fn(*args)`, computed on the mesh under `fn`'s transforms.

    >>> jit(lambda w, x: (x @ w).sum())(torch.ones(2, 2), torch.ones(2, 2))
    tensor(8.)

    Arguments are left as they were, but for those in `donate_argnums`: a write to one reaches the caller's tensor,
    and the memory of placed ones is reused. A function that draws random numbers needs `seed=` in the call.

    With `compile`, Inductor fuses the ops between collectives and matmuls at the first call, and caches them on disk.
    """
    donated = (donate_argnums,) if isinstance(donate_argnums, int) else tuple(donate_argnums)
    plain, transforms = opened("jit()", fn)
    runner, make = Runner("jit()", mesh, compile=compile), functools.partial(forward_job, plain, transforms, donated)

    @functools.wraps(plain, updated=())
    def compiled(*args: Any, seed: Seed = None, **kwargs: Any) -> Any:
        if active():
            return fn(*args, **with_seed(plain, kwargs, seed))
        if missing := [number for number in donated if number not in range(len(args))]:
            raise Error(f"jit(): donate_argnums has {missing[0]!r}, but the call has {len(args)} positional arguments.")
        return run(runner, make, args, with_seed(plain, kwargs, seed), seed)

    vars(compiled)["jobs"] = runner, make, plain  # for `explain`
    return compiled


def pinned(fn: Function, args: tuple[Any, ...], mesh: Mesh, donated: Sequence[int]) -> Callable[..., Any]:
    """`jit` for arguments of just these forms, as a function of their tensors, which it neither flattens nor checks."""
    plain, transforms = opened("jit()", fn)
    make = functools.partial(forward_job, plain, transforms, donated, call := Call(args), False)
    compiled = Runner("jit()", mesh).compiled(call, make)
    return lambda *tensors: compiled([*tensors, None, 0])


def _differentiated(
    name: str, fn: Function, mesh: Mesh | None, has_aux: bool, compile: bool, with_value: bool
) -> Function:
    plain, transforms = opened(name, fn)
    runner = Runner(name, mesh, compile=compile)
    make = functools.partial(gradient_job, wrapped(plain, transforms), transforms, has_aux, with_value)

    @functools.wraps(plain, updated=())
    def compiled(*args: Any, seed: Seed = None, **kwargs: Any) -> Any:
        return run(runner, make, args, with_seed(plain, kwargs, seed), seed, scaling_of(transforms))

    vars(compiled)["jobs"] = runner, make, plain
    return compiled


def value_and_grad(fn: Function, *, mesh: Mesh | None = None, has_aux: bool = False, compile: bool = False) -> Function:
    """Gives `(value, grads)`, or `((value, aux), grads)`: `fn`'s result, and its gradient by the first argument.

    >>> value_and_grad(lambda w, x: (w * x).sum())(torch.ones(2), torch.tensor([1.0, 2.0]))
    (tensor(3.), tensor([1., 2.]))
    """
    return _differentiated("value_and_grad()", fn, mesh, has_aux, compile, with_value=True)


def grad(fn: Function, *, mesh: Mesh | None = None, has_aux: bool = False, compile: bool = False) -> Function:
    """`torch.func.grad(fn)`, computed on the mesh under `fn`'s transforms. Gives `grads`, or `(grads, aux)`.

    >>> grad(lambda w, x: (w * x).sum())(torch.ones(2), torch.tensor([1.0, 2.0]))
    tensor([1., 2.])
    """
    return _differentiated("grad()", fn, mesh, has_aux, compile, with_value=False)
