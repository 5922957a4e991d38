"""A function as a chain of layers, whose times may be measured or read from a graph."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, fields
from numbers import Real
from typing import Any

import numpy

from colofunc.core.errors import Error
from colofunc.planner.hardware import Cluster, Device

MOST_LAYERS = 2048  # the search for cuts is quadratic in them


@dataclass(frozen=True)
class Layer:
    """One rank's share of a layer, at one degree of tensor parallelism. Times are seconds, and sizes are bytes.

    A microbatch of `n` rows passes forward in `fixed + n * forward`, and the time of its all-reduces.

    >>> Layer("layers/0/*", forward=2e-3, fixed=1e-4, params=50_000_000, output=2_000_000).backward
    0.004
    """

    name: str  # by which a plan's cuts know it
    _: KW_ONLY
    forward: float  # for each row
    backward: float | None = None  # for each row; twice `forward` unless given
    fixed: float = 0  # of a forward pass, whatever its rows: launching kernels, reading weights
    fixed_backward: float | None = None  # twice `fixed` unless given
    weight_grad: float = 0.5  # the share of the backward pass that a W action takes
    all_reduces: Sequence[float] = ()  # over "tp" in the forward pass: the size of each, for each row
    all_reduces_backward: Sequence[float] | None = None  # the same unless given

    params: float = 0  # that are trained
    tied: Mapping[str, float] = field(default_factory=dict, hash=False)  # more of those, that other layers share
    frozen: float = 0
    narrowed: float = 0  # the copies of its params that it reads in a narrower dtype
    gathered: float | None = None  # what ZeRO-3 gathers of its params; all of them unless given
    largest: float = 0  # of its trained leaves. One that is larger than a bucket still travels whole.

    output: float = 0  # for each row: what passes to the next layer,
    saved: float = 0  # what is kept for the backward pass,
    saved_for_weight_grad: float | None = None  # what of that, or in its place, waits for a W action,
    working: float = 0  # and the most that is alive beyond what is saved
    scratch: float = 0  # what its kernels hold beside that, whatever the rows

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not isinstance(self.tied, Mapping):
            raise Error(f"Layer(): name is a string and tied a dict of sizes, not {self.name!r} and {self.tied!r}.")
        for name in [each.name for each in fields(self)][1:]:
            given = getattr(self, name)
            several = name.startswith("all_reduces") and isinstance(given, list | tuple)
            values = given.values() if name == "tied" else given if several else [given]
            if given is None and name in _DEFAULTS:
                object.__setattr__(self, name, _DEFAULTS[name](self))
            elif not all(map(_is_amount, values)) or several != name.startswith("all_reduces"):
                wanted = "a list of sizes" if name.startswith("all_reduces") else "finite, and 0 or more"
                raise Error(f"Layer({self.name!r}): {name} must be {wanted}, not {given!r}.")
        if self.weight_grad > 1:
            raise Error(f"Layer({self.name!r}): weight_grad is a share from 0 to 1, not {self.weight_grad!r}.")


_DEFAULTS: dict[str, Any] = {
    "backward": lambda layer: 2 * layer.forward,
    "fixed_backward": lambda layer: 2 * layer.fixed,
    "all_reduces_backward": lambda layer: layer.all_reduces,
    "gathered": lambda layer: layer.params + layer.frozen + sum(layer.tied.values()),
    "saved_for_weight_grad": lambda layer: layer.saved,
}

Layers = Sequence[Layer] | Mapping[Any, Sequence[Layer]]  # or a chain for each Device, or for each name of one


def _is_amount(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and 0 <= float(value) < math.inf


class Table:
    """A chain by columns: `table["saved"]` is an array with each layer's."""

    def __init__(self, layers: Layers, cluster: Cluster) -> None:
        devices = list(dict.fromkeys(host.device for host in cluster.hosts))
        given: Mapping[Any, Any] = layers if isinstance(layers, Mapping) else {devices[0]: layers}
        # The device on which each one's chain was timed. Calibrated devices differ, even under one name.
        namesakes = {device.name: device for device in reversed(devices)}
        timed = {x: x if x in given else namesakes[x.name] if given is layers else devices[0] for x in devices}
        if missing := [x.name for x in timed.values() if x not in given and x.name not in given]:
            raise Error(f"There are layers for {list(given)}, but the cluster also has {missing[0]!r}. Add its own.")
        chains = {device: given[x if x in given else x.name] for device, x in timed.items()}
        for chain in chains.values():
            if not isinstance(chain, list | tuple) or not all(isinstance(layer, Layer) for layer in chain):
                raise Error(f"layers must be a list of cf.planner.Layer, or a dict of such lists, not {chain!r:.80}.")
        self.layers = first = chains[devices[0]]
        self.names = [layer.name for layer in first]
        if not 0 < len(set(self.names)) == len(first) <= MOST_LAYERS:
            raise Error(f"A chain has 1 to {MOST_LAYERS} layers, each with a name of its own. Got {self.names!r:.80}.")
        if any([layer.name for layer in chain] != self.names for chain in chains.values()):
            raise Error("Every device's chain must have the same layers, in the same order.")

        self._columns: dict[str, Any] = {}
        self._times = {
            device: numpy.array([[x.fixed, x.forward, x.fixed_backward, x.backward] for x in chain], float).T
            * (_speed(timed[device]) / _speed(device))
            for device, chain in chains.items()
        }
        self.all_reduces = numpy.array(  # for each pass: their number, and their bytes for each row
            [[f(each or ()) for each in (x.all_reduces, x.all_reduces_backward) for f in (len, sum)] for x in first]
        ).T
        self.tied: dict[str, tuple[float, list[int]]] = {}  # each shared weight's size, and the layers that read it
        for index, layer in enumerate(first):
            for name, size in layer.tied.items():
                self.tied.setdefault(name, (size, []))[1].append(index)

    def __len__(self) -> int:
        return len(self.layers)

    def __getitem__(self, name: str) -> Any:
        if name not in self._columns:
            self._columns[name] = numpy.array([getattr(layer, name) for layer in self.layers], float)
        return self._columns[name]

    def passes(self, devices: Sequence[Device], rows: float) -> Any:
        """Each layer's computation, forward and backward, on the slowest of these devices."""
        return numpy.max([self._times[device][::2] + rows * self._times[device][1::2] for device in devices], 0)


def _speed(device: Device) -> float:
    return device.peak("bfloat16" if "bfloat16" in device.flops else "float16") * device.efficiency
