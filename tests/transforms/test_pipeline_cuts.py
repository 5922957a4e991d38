import pytest
from harness import assert_close, gpt_batch, gpt_block, gpt_loss, gpt_params, torch_value_and_grad
from simulator import simulate

import colofunc as cf


def _marked(params, batch):
    return gpt_loss(params, batch, lambda layer, x: gpt_block(layer, cf.stage_boundary(x)))


def _run(mesh, fn, options):
    value, grads = cf.value_and_grad(cf.pipeline(fn, microbatches=2, **options), mesh=mesh)(gpt_params(), gpt_batch())
    held = [
        f"{at}/{name}"
        for at, own in enumerate(cf.local(grads)["layers"])
        for name in ("out", "up")
        if own[name].numel()
    ]
    return (value, cf.unshard(grads)), held


@pytest.mark.parametrize(
    ("fn", "options", "second"),
    [
        (gpt_loss, {"cuts": ["layers/2/up*"]}, ["2/up"]),
        (_marked, {"cuts": ["layers.2.up"]}, ["2/out", "2/up"]),
        (
            gpt_loss,
            {"cuts": ["layers/0/up", "layers/1/*", "*/2/*"], "schedule": "interleaved"},
            ["0/up", "2/out", "2/up"],
        ),
    ],
)
def test_stages_start_at_the_cuts(fn, options, second):
    (found, first), (_, held) = simulate({"pp": 2}, _run, fn, options, alike=True)
    assert held == second and len(first) == 6 - len(second)
    assert_close(found, torch_value_and_grad(gpt_loss, gpt_params(), gpt_batch()))


def test_cuts_run_with_no_mesh():
    loss = cf.pipeline(gpt_loss, microbatches=2, cuts=["layers/1/*"])
    assert_close(cf.jit(loss)(gpt_params(), gpt_batch()), gpt_loss(gpt_params(), gpt_batch()))


@pytest.mark.parametrize(
    ("cuts", "message"),
    [
        ("layers/1/*", "a list of patterns"),
        (["layers/1/*"], "3 stages need 2 cuts"),
        (["layers/1/*", "layers/9/*"], "match nothing"),
        (["layers/2/*", "layers/1/*"], "stage before them empty"),
        (["embed", "layers/1/*"], "stage before them empty"),
    ],
)
def test_bad_cuts_are_refused(cuts, message):
    with pytest.raises(cf.Error, match=message):
        simulate({"pp": 3}, _run, gpt_loss, {"cuts": cuts}, alike=True)
