"""What comes back, with and without `like`, in one process."""

import dataclasses
import math
import pickle
from collections import OrderedDict, UserDict, deque, namedtuple

import numpy
import optree
import pytest
import torch
from harness import mlp_batch, mlp_loss, mlp_params
from simulator import simulate

import colofunc as cf
from colofunc.checkpoint import load, save

Point = namedtuple("Point", "x y")


@optree.dataclasses.dataclass(namespace="colofunc")
class Pair:
    first: torch.Tensor
    second: int


def bits(x):
    return x.resolve_conj().clone(memory_format=torch.contiguous_format).reshape(-1).view(torch.uint8)


def test_plain_values_keep_their_types(tmp_path):
    tree = {
        "numbers": [1, 1.0, True, -0.0, 0.1 + 0.2, -math.inf, 2**100, 1 - 2j],
        "text": ["größe\n", "\ud800", "", b"\x00\xff"],
        "nodes": [(), [], {}, (1,), deque([1]), OrderedDict(b=1, a=2), {3, 4}, frozenset("a"), Point(None, 2)],
        "looks like ours": {"tensor": "x"},
        "keys": {7: 0, "7": 1, (1, "a"): 2, None: 3, 0.5: 4},
    }
    save(tmp_path, tree)
    assert repr(load(tmp_path)) == repr(tree) and type(load(tmp_path)["nodes"][-1]) is Point


@pytest.mark.parametrize("tree", [None, 3, {}, torch.arange(3), torch.tensor(2.0)], ids=repr)
def test_a_leaf_alone_is_a_tree(tmp_path, tree):
    save(tmp_path, tree)
    assert repr(load(tmp_path)) == repr(load(tmp_path, like=tree)) == repr(tree)


def odd_tensors():
    names = "bool uint8 uint16 uint64 int8 int64 float8_e5m2 float8_e4m3fnuz bfloat16 float64 complex64 complex128"
    grid = torch.arange(12.0).view(3, 4)
    tree = {name: grid.to(getattr(torch, name)) for name in names.split()}
    tree |= {"turned": grid.T, "strided": grid[1:, ::2], "one": grid[:1, 1], "expanded": torch.ones(1).expand(3, 2)}
    tree |= {"conjugate": (grid * 1j).conj(), "nan": torch.tensor(math.nan), "empty": torch.ones(2, 0, 3)}
    return tree | {"parameter": torch.nn.Parameter(grid), "__metadata__": grid + 1, "__checksums__": grid + 2}


def test_every_dtype_and_memory_order_keeps_its_bits(tmp_path):
    simulate({"dp": 2}, lambda _: save(tmp_path, odd_tensors()))
    tree = odd_tensors()
    for name, x in load(tmp_path).items():
        assert (x.dtype, x.shape) == (tree[name].dtype, tree[name].shape)
        assert torch.equal(bits(x), bits(tree[name].detach())), name


def test_a_numpy_generator_resumes(tmp_path):
    generator = numpy.random.RandomState(1)
    save(tmp_path, {"state": generator.get_state(), "best": numpy.float32(0.1), "big": numpy.arange(3, dtype=">i4")})
    found, other = load(tmp_path), numpy.random.RandomState(2)
    other.set_state(found["state"])
    assert other.rand() == generator.rand() and found["big"].tolist() == [0, 1, 2]
    assert repr(found["best"]) == repr(numpy.float32(0.1))


def test_a_state_comes_back_without_like_and_trains_on(tmp_path):
    step = cf.train_step(mlp_loss, cf.optim.adamw(0.1))
    state, _ = step(step.init(mlp_params(), mlp_batch()), mlp_batch())
    save(tmp_path, state)
    found, expected = (cf.unshard(step(each, mlp_batch(1))[0]) for each in (load(tmp_path), state))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_a_named_tuple_whose_class_is_not_defined_imports_nothing(tmp_path):
    kind = namedtuple("Gone", "a b", module="a_module_that_is_not_there")
    save(tmp_path, kind(1, 2))
    kind.__name__ = "Renamed"
    assert repr(load(tmp_path)) == "Gone(a=1, b=2)"


def test_like_gives_the_classes_and_the_file_gives_the_values(tmp_path):
    save(tmp_path, {"pair": Pair(torch.ones(2), 3), "user": UserDict(b=1, a=2), "best": 0.5, "log": [1, 2], "no": None})
    like = {"pair": Pair(torch.zeros(2), 0), "user": UserDict(a=0, b=0), "best": None, "log": None, "no": 1}
    found = load(tmp_path, like=like)
    assert found.pop("pair").first.tolist() == [1, 1] and like["pair"].first.tolist() == [0, 0]
    assert found == {"user": {"a": 2, "b": 1}, "best": 0.5, "log": [1, 2], "no": None}
    assert type(found["user"]) is UserDict and load(tmp_path)["pair"]["second"] == 3


def test_an_empty_list_in_like_takes_what_it_has_grown_to(tmp_path):
    save(tmp_path, tree := {"losses": [2.0, 1.5], "empty": (), "step": 2})
    assert load(tmp_path, like={"losses": [], "empty": (), "step": 0}) == tree


def test_a_number_against_a_tensor_is_an_error_even_in_a_partial_load(tmp_path):
    save(tmp_path, {"step": torch.tensor(3), "epoch": 1})
    with pytest.raises(cf.Error, match=r"step  is int64\[\], and like has a plain int"):
        load(tmp_path, like={"step": 0, "epoch": 0}, partial=True)


def test_every_misfit_is_listed(tmp_path):
    x = torch.ones(2)
    save(tmp_path, {"same": x, "old": [x], "shape": x, "narrow": x, "whole": x, "frozen": x, "epoch": 1})
    like = {"same": x, "new": {"a": x}, "shape": x[:1], "narrow": x.half(), "whole": x.long(), "frozen": None}
    with pytest.raises(cf.Error) as raised:
        load(tmp_path, like=like)
    for line in (
        "old/0",
        "new/a",
        "shape  is float32[2], and like has float32[1]",
        "narrow",
        "whole",
        "frozen",
        "epoch",
    ):
        assert f"\n  {line}" in str(raised.value)
    assert "same" not in str(raised.value)


def test_partial_loads_what_both_have(tmp_path):
    save(tmp_path, {"body": torch.ones(2), "head": torch.ones(3)})
    like = {"body": torch.zeros(2, dtype=torch.float64), "new head": torch.zeros(4)}
    torch.testing.assert_close(load(tmp_path, like=like, partial=True), like | {"body": like["body"] + 1})
    with pytest.raises(cf.Error, match="head  is float32"):
        load(tmp_path, like={"head": torch.zeros(4)}, partial=True)
    with pytest.raises(cf.Error, match="other"):  # nothing at all would be loaded
        load(tmp_path, like={"other": torch.zeros(4)}, partial=True)


@pytest.mark.parametrize(
    "leaf",
    [
        dataclasses.make_dataclass("Config", [])(),
        len,
        numpy.array([None]),
        torch.eye(2).to_sparse(),
        {Point: 1},
        torch.ones(2, device="meta"),
    ],
    ids=lambda leaf: type(leaf).__name__,
)
def test_what_cannot_be_stored_is_refused_by_path(tmp_path, leaf):
    with pytest.raises(cf.Error, match="a/0"):
        save(tmp_path / "run", {"a": [leaf]})
    assert not list(tmp_path.iterdir())


def test_a_lazy_leaf_is_a_tensor_that_cannot_be_written(tmp_path):
    x = torch.linspace(0, 1, 6).view(2, 3)
    save(tmp_path, {"x": x})
    lazy = load(tmp_path, lazy=True)["x"]
    assert repr(lazy.half().double()) == "Lazy(float64[2, 3])" and lazy.tolist() == x.tolist()
    for use in (lambda x: x.half().double(), lambda x: x @ x.T, lambda x: x[1], lambda x: torch.empty(2, 3).copy_(x)):
        assert torch.equal(use(lazy), use(x))
    assert torch.equal(pickle.loads(pickle.dumps(lazy)), x) and type(cf.unshard(lazy)) is torch.Tensor
    assert torch.equal(cf.jit(torch.square)(lazy), x * x)
    bump = cf.jit(lambda x: x.add_(1), donate_argnums=0)
    for write in (lambda x: x.add_(1), lambda x: x.__setitem__(0, 1), lambda x: torch.neg(x, out=x), bump):
        with pytest.raises(cf.Error, match="cannot be written"):
            write(lazy)


def test_lazy_leaves_can_be_saved_over_their_own_checkpoint(tmp_path):
    save(tmp_path, {"x": torch.arange(3)})
    lazy = load(tmp_path, lazy=True)
    save(tmp_path, lazy | {"y": 1})
    assert load(tmp_path)["x"].tolist() == [0, 1, 2]
    with pytest.raises(cf.Error, match="saved over"):
        lazy["x"].sum()


def test_a_builder_may_load(tmp_path):
    save(tmp_path, mlp_params())
    state = cf.train_step(mlp_loss, cf.optim.sgd(0.1)).init(lambda: load(tmp_path, lazy=True), mlp_batch())
    torch.testing.assert_close(cf.unshard(state.params), mlp_params())
