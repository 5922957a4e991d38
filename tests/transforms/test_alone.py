"""Each transform trains with all the others deleted, and so does the plain function with none.

Run as a script, this file makes a `colofunc` that lacks the floors from the transforms up. Each forked child then gets
one transform back. `make lint` shows that none imports another, and this that none leans on what another registers.
"""

import importlib
import importlib.util
import os
import pkgutil
import subprocess
import sys
import traceback

import torch

OPTIONS = {
    "accumulate": {"microbatches": 2},
    "compress": {"embeddings": True},
    "freeze": {"params": "bias"},
    "pipeline": {"axis": "dp", "microbatches": 2},
    "precision": {"compute": torch.float64},
    "remat": {},
    "shard": {"batch": lambda path, leaf: sys.modules["colofunc"].P("dp")},
    "zero": {},
}
BELOW = {"core.spec": ["P"], "core.mesh": ["Mesh"], "api.train": ["train_step"], "api.placement": ["unshard"]}


def test_each_transform_trains_with_no_other():
    paths = os.pathsep.join(sys.path)
    found = subprocess.run(
        [sys.executable, __file__], env=os.environ | {"PYTHONPATH": paths}, capture_output=True, text=True
    )
    assert found.stdout.split() == ["none", *OPTIONS], found.stderr


def train_under(name, absent):
    import harness
    from simulator import simulate

    cf = sys.modules["colofunc"]
    sys.modules.update(dict.fromkeys(absent))  # importing one now fails
    loss, params, batches = harness.mlp_loss, harness.mlp_params(), [harness.mlp_batch(rows=4)] * 2
    if name in OPTIONS:
        loss = getattr(importlib.import_module(f"colofunc.transforms.{name}"), name)(loss, **OPTIONS[name])

    def work(mesh):
        return harness.train(cf.train_step(loss, cf.optim.adamw(1e-2), mesh=mesh), params, batches)

    expected = harness.torch_train(loss if name == "freeze" else harness.mlp_loss, params, batches)
    harness.assert_close(simulate({"dp": 2}, work, alike=True)[0], expected)


def main():
    cf = sys.modules["colofunc"] = importlib.util.module_from_spec(importlib.util.find_spec("colofunc"))
    for module, names in (BELOW | {"api.eager": [], "optim": [], "transforms": []}).items():
        found = importlib.import_module(f"colofunc.{module}")
        vars(cf).update({name: getattr(found, name) for name in names})
    transforms = {
        each.name: f"colofunc.transforms.{each.name}" for each in pkgutil.iter_modules(cf.transforms.__path__)
    }
    assert not sys.modules.keys() & transforms.values()
    train_under("none", transforms.values())
    print("none", flush=True)
    for name, module in transforms.items():
        if os.fork() == 0:
            try:
                del sys.modules[module]
                assert name in OPTIONS, f"Add {name} to OPTIONS."
                train_under(name, ())
                print(name, flush=True)
            except BaseException:
                traceback.print_exc()
                print("failed", flush=True)
            os._exit(0)
        os.wait()


if __name__ == "__main__":
    main()
