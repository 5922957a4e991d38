import torch
from harness import mlp_batch, mlp_loss, mlp_params, torch_train, train

import colofunc as cf
from benchmarks import optimizers


def test_the_handwritten_adamw_is_adamw():
    ours, theirs = optimizers.UPDATES["AdamW by tree_map / AdamW"]
    batches = [mlp_batch(seed) for seed in range(2)]
    found = train(cf.train_step(mlp_loss, ours), mlp_params(), batches)[1]
    torch.testing.assert_close(found, torch_train(mlp_loss, mlp_params(), batches, theirs)[1])


def test_an_update_is_timed():
    assert optimizers.update_ratio("sgd with momentum / SGD", 4, 1) > 0
