"""Meshes, specs and trees."""

import dataclasses
import pickle

import pytest
import torch

import colofunc as cf
from colofunc import P
from colofunc.core import tree
from colofunc.core.mesh import coordinates


def test_a_mesh_is_a_value_whose_last_axis_is_fastest(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "12")
    mesh = cf.Mesh(pp=2, dp=-1, tp=2)
    assert (mesh.shape, mesh.size, repr(mesh)) == ({"pp": 2, "dp": 3, "tp": 2}, 12, "Mesh(pp=2, dp=-1, tp=2)")
    assert {mesh, pickle.loads(pickle.dumps(mesh))} == {mesh} != {cf.Mesh(tp=2, dp=-1, pp=2)}
    assert coordinates(mesh.shape, 9) == {"pp": 1, "dp": 1, "tp": 1}


def test_the_default_device_is_this_ranks_gpu_or_the_cpu(monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "3")
    for available, device in ((False, "cpu"), (True, "cuda:3")):
        monkeypatch.setattr("torch.cuda.is_available", lambda available=available: available)
        assert (str(cf.Mesh(dp=4).device), str(cf.Mesh("cpu", dp=4).device)) == (device, "cpu")


@pytest.mark.parametrize(
    ("glob", "path", "matches"),
    [
        ("*/up", "layers/0/up", True),
        ("layers.*", "layers/0/up", True),
        ("layers/[01]/u?", "layers.1.up", True),
        ("*/up", "layers/0/up_bias", False),
        ("up", "layers/0/up", False),
        ("*UP", "up", False),
    ],
)
def test_globs(glob, path, matches):
    assert tree.matches(glob, path) is matches


def test_paths_join_keys_whatever_their_order():
    structure = tree.flatten({"b": [1, {"c": 2}], "a": 3})[1]
    assert tree.paths(structure) == ["a", "b/0", "b/1/c"] and structure == tree.flatten({"a": 0, "b": [0, {"c": 0}]})[1]


MISTAKES = {
    "positive integer": lambda: cf.Mesh(dp=0),
    "only one size": lambda: cf.Mesh(dp=-1, tp=-1),
    "must divide": lambda: cf.Mesh(dp=-1, tp=2).shape,
    "Axes are keywords": lambda: cf.Mesh({"dp": 2}),
    "twice": lambda: P("dp", "dp"),
    "each entry": lambda: P(0),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_named(message):
    with pytest.raises(cf.Error, match=message):
        MISTAKES[message]()


def test_a_tensor_in_an_inherited_slot_is_found():
    base = dataclasses.make_dataclass("Base", ["held"], slots=True)
    derived = dataclasses.make_dataclass("Derived", ["name"], bases=(base,), slots=True)
    assert [tree.hides_tensors(derived(held, "x")) for held in (torch.ones(1), 1)] == [True, False]
