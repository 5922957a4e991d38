"""Two models and two optimizers in one job: a GAN learns a Gaussian, with each model on a layout of its own.

    python examples/gan.py

Each model has its own step and state, and reads the other's params after its batch. There they are neither trained nor
donated, but gradients still flow through them, as the generator's must flow through the critic.
"""

import torch
import torch.nn.functional as F

import colofunc as cf
from colofunc import P

STEPS, MEAN = 301, torch.tensor([2.0, -1.0])


def init():
    def network(inputs, outputs):
        return {"up": torch.randn(inputs, 32) * 0.5, "bias": torch.randn(32), "down": torch.randn(32, outputs) * 0.1}

    return network(4, 2), network(2, 1)


def draw(rows=64):
    return {"noise": torch.randn(rows, 4), "real": MEAN + 0.5 * torch.randn(rows, 2)}


def network(params, x):
    return torch.tanh(x @ params["up"] + params["bias"]) @ params["down"]


@cf.zero(axis="dp", stage=3)
def generator_loss(generator, batch, critic):
    return F.softplus(-network(critic, network(generator, batch["noise"]))).mean()


@cf.shard(params={"up": P(None, "tp"), "bias": P("tp"), "down": P("tp")}, batch=P("dp"))
def critic_loss(critic, batch, generator):
    fake = network(generator, batch["noise"])
    return (F.softplus(network(critic, fake)) + F.softplus(-network(critic, batch["real"]))).mean()


def train():
    torch.manual_seed(0)  # so that every rank draws the same weights and batches
    (generator, critic), batches = init(), [draw() for _ in range(STEPS)]
    mesh = cf.Mesh("cpu", dp=2, tp=2)
    averaged_adam = cf.optim.chain(cf.optim.adam(3e-3, 0.5), cf.optim.track_average(0.98))
    generator_step = cf.train_step(generator_loss, averaged_adam, mesh=mesh)
    critic_step = cf.train_step(critic_loss, cf.optim.sgd(0.05, 0.5), mesh=mesh)

    generator = generator_step.init(generator, batches[0], critic)
    critic, losses = critic_step.init(critic, batches[0], generator.params), []
    for batch in batches:
        critic, judged = critic_step(critic, batch, generator.params)
        generator, fooled = generator_step(generator, batch, critic.params)
        losses.append((judged["loss"].item(), fooled["loss"].item()))

    average = cf.unshard(cf.optim.averaged_params(generator.opt_state, generator.params))
    return losses, network(average, draw(4096)["noise"]).mean(0)


if __name__ == "__main__":
    losses, mean = cf.launch(train, 4)[0]
    for number in range(0, STEPS, 30):
        print(f"step {number}: critic {losses[number][0]:.6f}, generator {losses[number][1]:.6f}")
    print(f"The averaged generator's mean is {mean}, and the data's {MEAN}.")
