"""Workloads as a user writes them, named on the command line by the tests."""

import dataclasses

import torch
import torch.nn.functional as F

import colofunc as cf
from benchmarks import Workload, gpt


def tiny_gpt():
    return gpt.workload(gpt.Config(layers=3, width=16, heads=2, length=8, vocabulary=32))


def mlp_loss(params, batch):
    x, y = batch
    for layer in params["layers"]:
        x = x + F.gelu(x @ layer["up"]) @ layer["down"]
    return F.mse_loss(x, y)


def mlp():
    layers = [{"up": torch.randn(8, 32) / 3, "down": torch.randn(32, 8) / 6} for _ in range(2)]
    return Workload({"layers": layers}, mlp_loss, [(torch.randn(8, 8), torch.randn(8, 8)) for _ in range(2)])


def stacked_mlp():
    return dataclasses.replace(mlp(), transform=lambda loss: cf.zero(loss, axis="data", stage=2))


def without_batches():
    return dataclasses.replace(mlp(), batches=[])


def with_a_module_for_params():
    return dataclasses.replace(mlp(), params=torch.nn.Linear(8, 8))


def with_a_loss_for_each_example():
    return dataclasses.replace(mlp(), loss=lambda params, batch: batch[0] @ params["layers"][0]["up"])


def not_a_workload():
    return {}
