"""Every private or version-bound name of torch that colofunc uses."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch._ops import HigherOrderOperator, OpOverload
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensor,
    FakeTensorMode,
    unset_fake_temporarily,
)
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

__all__ = ["FakeTensor", "FakeTensorMode", "HigherOrderOperator", "OpOverload", "TorchDispatchMode"]

LAZY_IMPORTS = ["torch._dynamo"]  # what torch imports during the first trace, which takes seconds
DATA_DEPENDENT = (DataDependentOutputException, DynamicOutputShapeException)

no_torch_function: Any = torch._C._disabled_torch_function_impl
make_wrapper: Any = torch.Tensor._make_wrapper_subclass
copy_each: Any = torch._foreach_copy_
fused_adamw: Any = torch._fused_adamw_
fused_adamw_devices = ("cpu", "cuda")

# Renamed in 2.13.
all_gather_single: Any = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
reduce_scatter_single: Any = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
# Lets a TorchFunctionMode see inside one of torch's Python functions. Older versions lack it.
redispatch_function: Any = getattr(torch.overrides, "redispatch_function", None)


def schema(op: OpOverload) -> Any:
    return op._schema


def overload_of(op: Any) -> OpOverload | None:
    """An overload of an op, in any of the forms that users hold one."""
    if isinstance(op, torch._ops.OpOverloadPacket):
        return getattr(op, op.overloads()[0])
    op = getattr(op, "_opoverload", op)
    return op if isinstance(op, OpOverload) else None


def direct(op: OpOverload) -> Callable[..., Any]:
    """The op without its Python wrapper."""
    return op._op


_CPU_ATTENTION: Any = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default


def cpu_attention(*args: Any, **kwargs: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """The result and its log-sum-exp, which the meta kernel of torch 2.11 gives as float32 even for float64."""
    out, lse = _CPU_ATTENTION(*args, **kwargs)
    return out, lse.double() if out.dtype == torch.float64 else lse


def for_fakes(op: OpOverload) -> Callable[..., Any]:
    """The op, corrected where its meta kernel disagrees with its real one."""
    return cpu_attention if op is _CPU_ATTENTION else op


storage_id: Callable[[torch.Tensor], int] = vars(torch._C)["_storage_id"]


def was_written(tensor: torch.Tensor) -> bool:
    return tensor._version > 0


def newest_autograd_step() -> int:
    """The sequence number of the autograd node that was made last."""
    return torch._C._autograd._get_sequence_nr() - 1


def running_autograd_step() -> int | None:
    """The sequence number of the autograd node whose backward is running."""
    node: Any = torch._C._current_autograd_node()
    return None if node is None else node._sequence_nr()


def autograd_step(node: Any) -> int:
    return node._sequence_nr()


def under_torch_func() -> bool:
    return torch._C._are_functorch_transforms_active()


def unwrapped(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor inside torch.func's wrappers."""
    while torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return tensor


def levels(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """The tensor as each of torch.func's transforms sees it, and then as autograd does."""
    yield tensor
    while torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        yield (tensor := torch._C._functorch.get_unwrapped(tensor))


def vmap_levels(tensor: torch.Tensor) -> set[int]:
    """The `vmap` calls over which a tensor is batched."""
    functorch = torch._C._functorch
    return {functorch.maybe_get_level(x) for x in levels(tensor) if functorch.is_batchedtensor(x)}


def no_torch_func() -> Any:
    return torch._C._DisableFuncTorch()


@functools.cache
def decompositions() -> dict[Any, Callable[..., Any]]:
    """torch's definitions of ops by simpler ones."""
    from torch._decomp import core_aten_decompositions

    return dict(core_aten_decompositions().items())


@contextlib.contextmanager
def traceable_autograd() -> Iterator[None]:
    """Backward runs on this thread, and replays a view's own ops where it would use `as_strided`."""
    with (
        torch.inference_mode(False),
        torch.autograd.set_multithreading_enabled(False),
        torch.autograd._force_original_view_tracking(True),
    ):
        yield


@contextlib.contextmanager
def unchecked_distributions() -> Iterator[None]:
    """`torch.distributions` reads its arguments' contents to check them, unless it is told not to."""
    kind = torch.distributions.Distribution
    before, kind._validate_args = kind._validate_args, False
    try:
        yield
    finally:
        kind._validate_args = before


@contextlib.contextmanager
def outside_trace() -> Iterator[None]:
    with _disable_current_modes(), unset_fake_temporarily():
        yield


def below_autograd() -> Any:
    """Skips autograd's bookkeeping as inference mode does, but makes ordinary tensors."""
    return torch._C._AutoDispatchBelowADInplaceOrView()


@functools.cache
def is_composite(op: OpOverload) -> bool:
    """Whether torch defines the op by other ops alone. A few, such as `silu_backward`, also have a fused kernel."""
    has = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, op.name())
    return has("CompositeImplicitAutograd") and not has("CPU") and not has("CUDA")


scale_each: Any = torch._foreach_mul_


def version(tensor: torch.Tensor) -> int:
    """How many times the tensor's memory has been written."""
    tensor = unwrapped(tensor)
    return 0 if tensor.is_inference() else tensor._version


def func_transforms() -> list[str]:
    """The running `torch.func` transforms, outermost first: Grad, Vmap, Jvp or Functionalize."""
    return [each.key().name for each in torch._C._functorch.get_interpreter_stack() or ()]


def in_forward_mode() -> bool:
    return torch.autograd.forward_ad._current_level >= 0


def in_custom_forward() -> bool:
    """Whether the forward of an `autograd.Function` is running."""
    return not torch._C._is_fwd_grad_enabled()


# `vmap` that also takes arguments with no batch dim, and returns the results' batch dims.
restore_vmap: Any = torch._functorch.vmap.restore_vmap
function_modes: Any = torch.overrides._get_current_function_mode_stack  # innermost last
attention_backends: Any = torch.nn.attention._cur_sdpa_kernel_backends


@contextlib.contextmanager
def only_function_modes(modes: list[Any]) -> Iterator[None]:
    """Replaces the stack of torch function modes. A default device at its bottom must stay there."""

    def install(modes: list[Any]) -> None:
        for _ in function_modes()[len(fixed) :]:
            torch.overrides._pop_mode()
        for mode in modes:
            if mode not in fixed:
                torch.overrides._push_mode(mode)

    before = function_modes()
    fixed = [mode for mode in before[:1] if isinstance(mode, DeviceContext)]
    install(modes)
    try:
        yield
    finally:
        install(before)


class Patch:
    """Sets an attribute of torch's for as long as any thread is in `with patch`."""

    def __init__(self, owner: Any, name: str, value: Any) -> None:
        self._owner, self._name, self._value, self._before = owner, name, value, vars(owner).get(name)
        self._lock, self._users = threading.Lock(), 0

    def __enter__(self) -> None:
        with self._lock:
            self._users += 1
            setattr(self._owner, self._name, self._value)

    def __exit__(self, *_: Any) -> None:
        with self._lock:
            self._users -= 1
            if not self._users and self._before is None:
                delattr(self._owner, self._name)
            elif not self._users:
                setattr(self._owner, self._name, self._before)


custom_function_call: Any = torch._functorch.autograd_function.custom_function_call


def around_custom_functions(around: Callable[..., Any]) -> Patch:
    """Sends `Function.apply(*args)` through `around(apply, Function, *args)`. A mode alone would not see it."""
    native = vars(torch._C._FunctionBase)["apply"]

    def apply(kind: Any, *args: Any, **kwargs: Any) -> Any:
        return native.__get__(None, kind)(*args, **kwargs)

    # From torch 2.14 on, `Function.apply` is the native one, and no longer passes through its base class.
    owner: Any = torch.autograd.Function
    owner = owner if vars(owner)["apply"] is native else torch.autograd.function._SingleLevelFunction
    return Patch(owner, "apply", classmethod(functools.partial(around, apply)))


# `(tensor, mean, std, a, b, generator)`. It draws again until all values fit, which no trace can follow.
truncated_normal: Any = torch.nn.init._no_grad_trunc_normal_


@functools.cache
def truncated_normal_writes() -> int:
    """How often it writes to a meta tensor: five times in torch 2.11, and never in 2.13."""
    with outside_trace(), torch._C.DisableTorchFunction():
        return truncated_normal(torch.empty(1, device="meta"), 0, 1, -2, 2)._version


def in_place_of_truncated_normal(fill: Callable[..., Any]) -> Patch:
    return Patch(torch.nn.init, "_no_grad_trunc_normal_", fill)


def revived(tensor: torch.Tensor) -> torch.Tensor:
    """Without the wrappers of `torch.func` transforms that have ended."""
    functorch: Any = torch._C._functorch
    while functorch.is_dead_tensor_wrapper(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return tensor


scaled_mm: Any = torch._scaled_mm


def through_inductor(fn: Callable[..., Any], tensors: Any, options: dict[str, Any]) -> Callable[..., Any]:
    """`fn` compiled for tensors of these shapes and strides, with no autograd. It may be called below autograd."""
    from torch import _inductor
    from torch._dynamo.convert_frame import compile_lock
    from torch.fx.experimental.proxy_tensor import make_fx

    keys = torch._C.DispatchKeySet
    skipped = keys(torch._C.DispatchKey.ADInplaceOrView)
    for name in ("AutogradFunctionality", "AutogradOther", "AutogradNestedTensor"):
        skipped |= keys(getattr(torch._C.DispatchKey, name))
    included, excluded = torch._C._dispatch_tls_local_include_set(), torch._C._dispatch_tls_local_exclude_set()
    with (
        compile_lock,
        _disable_current_modes(),
        torch._C._ForceDispatchKeyGuard(included, excluded - skipped),
        torch.no_grad(),
        _inductor.config.patch(options),
    ):
        stand_ins = [x.detach() for x in tensors]
        graph = make_fx(fn, tracing_mode="fake")(*stand_ins)
        return _inductor.standalone_compile(graph, stand_ins, dynamic_shapes="from_example_inputs")
