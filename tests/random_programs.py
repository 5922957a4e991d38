"""Small random losses, each with a mesh and a stack of transforms, and what plain torch makes of them."""

import functools
import math
import random
import re

import optree
import torch
import torch.nn.functional as F
from harness import IGNORED, assert_close, stack

import colofunc as cf
from colofunc import P


def _norm_over_batch(x, mean, variance):
    x = x.double() if mean.dtype == torch.float64 else x  # torch takes narrower inputs only with float32 statistics
    return F.batch_norm(x.flatten(0, 1), mean, variance, training=True, eps=0.1).view_as(x)


def _attend(x, w):
    return F.scaled_dot_product_attention(*(x[:, None] @ w).chunk(3, -1), is_causal=True)[:, 0]


def _attend_by_heads(x, w):
    return F.scaled_dot_product_attention(*torch.einsum("bsa,achw->cbhsw", x, w), is_causal=True).mean(1)


def _write_in_place(x, w):
    y = x @ w
    y[..., 0] *= 2
    return y.relu_() + x[..., :1]


def _keeps_some(op):
    return len(op.name) % 2


# name: (the shapes of its weights for an input width and an output width, the layer)
LAYERS = {
    "linear": (lambda a, b: [(b, a), (b,)], lambda x, w, bias: F.linear(x, w, bias).tanh()),
    "mlp": (lambda a, b: [(a, 6), (6, b)], lambda x, up, down: F.gelu(x @ up) @ down),
    "gated": (lambda a, b: [(a, 2 * b)], lambda x, w: F.glu(x @ w)),
    "heads": (lambda a, b: [(a, 4, b)], lambda x, w: torch.einsum("bsa,ahw->bshw", x, w).sin().mean(2)),
    "attention": (lambda a, b: [(a, 3 * b)], _attend),
    "attention by heads": (lambda a, b: [(a, 3, 4, b)], _attend_by_heads),
    "layer norm": (
        lambda a, b: [(a, b), (b,), (b,)],
        lambda x, w, *affine: F.layer_norm(x @ w, w.shape[1:], *affine, 0.1),
    ),
    "softmax": (lambda a, b: [(a, b)], lambda x, w: (x @ w).softmax(-1)),
    "weight norm": (lambda a, b: [(a, b), ()], lambda x, w, scale: x @ (w * scale / (1 + w.norm()))),
    "running sum": (lambda a, b: [(a, b)], lambda x, w: (x @ w).cumsum(1).cos()),
    "largest": (lambda a, b: [(a, b)], lambda x, w: x @ w - (x @ w).amax(-1, keepdim=True) / 2),
    "stopped": (lambda a, b: [(a, b), (a, b)], lambda x, w, frozen: x @ w + x.detach() @ frozen.detach()),
    "in place": (lambda a, b: [(a, b)], _write_in_place),
}
KINKED = ["largest", "in place"]  # a small rounding of their input may change their gradient wholly
STATISTICS = ("mean", "variance")  # the names of batch norm's leaves begin so
SCHEDULES = {"gpipe": 1, "1f1b": 1, "zb-h1": 1, "zb-h2": 1, "interleaved": 2, "zb-v": 2}  # with the stages on a rank
# By the narrowest dtype of a case: the error that a result may have, as a part of its norm. A rare program whose
# gradient nearly cancels errs by more on one device too, so try a failing seed there first.
ROUNDING = {
    torch.float32: 1e-4,
    torch.float16: 0.02,
    torch.bfloat16: 0.15,
    torch.float8_e4m3fn: 0.6,
    torch.float8_e5m2: 0.9,
}
LOSS_SCALES = {None: None, 3: [3, 3], cf.DynamicScale(initial=4, interval=1): [4, 8]}  # with the scale of each step


def _flat(tree):
    return torch.cat([x.flatten().double() for x in optree.tree_leaves(tree)])


class Case:
    """All of it follows from the seed."""

    def __init__(self, seed, most_ranks=8):
        self.seed, self._random, self._generator = seed, random.Random(seed), torch.Generator().manual_seed(seed)
        self.notes, self.params, self.drops = [], {}, False
        self._pick_mesh(most_ranks)
        self._pick_microbatches()
        self._pick_roundings()
        self._pick_batches()
        self._pick_layers()
        self._pick_frozen()
        self._pick_layouts()
        self._pick_savings(random.Random(-seed))
        self._random.shuffle(self.transforms)
        self.clip, self.adam = self._random.choice([None, 0.5]), self._chance(0.7)
        self.eps = 1 if self.coarse else 1e-3  # Adam magnifies a gradient's error by its inverse
        self.notes.append(f"{self.clip=} {self.adam=}")
        del self._generator

    def __str__(self):
        return "\n".join([f"seed {self.seed}, mesh {self.sizes}", *self.notes])

    def _chance(self, probability):
        return self._random.random() < probability

    def _normal(self, *shape):
        return torch.randn(shape, generator=self._generator, dtype=torch.float64) / 2

    def _leaf(self, shape):
        """A new leaf's name, or sometimes that of an old one, which is then tied."""
        alike = [name for name, x in self.params.items() if x.shape == shape and name.startswith("w")]
        if alike and self._chance(0.4):
            return self._random.choice(alike)
        self.params[name := f"w{len(self.params)}"] = self._normal(*shape)
        return name

    def _add(self, transform, **options):
        self.notes.append(f"{transform.__name__}({options})")
        self.transforms.append(transform(**options))
        return self.transforms[-1]

    def _pick_mesh(self, most_ranks):
        self.sizes, self.transforms = {}, []
        while not 1 < math.prod(self.sizes.values()) <= most_ranks:
            axes = self._random.sample(["dp", "dq", "tp", "pp"], self._random.randint(1, 3))
            self.sizes = {axis: self._random.choice([1, 2, 2, 2, 2, 3, 3, 4]) for axis in axes}
        self.ranks = math.prod(self.sizes.values())

    def _pick_microbatches(self):
        self.chunks, self.chunking, self.exact = 1, [], False
        wanted = [(cf.accumulate, {})] * self._chance(0.35)
        schedule = self._random.choice(list(SCHEDULES))
        self.stages = self.sizes.get("pp", 1) * SCHEDULES[schedule]
        wanted += [(cf.pipeline, {"schedule": schedule, "chunks": SCHEDULES[schedule]})] * ("pp" in self.sizes)
        for transform, options in wanted:
            count, chunked = self._random.randint(1, 3), self._chance(0.3)
            added = self._add(transform, microbatches=count, per_microbatch=chunked, **options)
            self.chunks, self.exact = self.chunks * count**chunked, self.exact or (count > 1 and not chunked)
            self.chunking += [added] * chunked

    def _pick_roundings(self):
        """float64 rounds nothing, and float32 so little that a wrong cast or sum stands out."""
        pick, self.compute, self.scales = self._random.choice, None, None
        if self._chance(0.35):
            self.compute = pick([torch.float64, torch.float32, *list(ROUNDING)[:4]])
            self.scales = LOSS_SCALES[scale := pick(list(LOSS_SCALES))]
            self._add(cf.precision, compute=self.compute, loss_scale=scale)
        dtypes = [self.compute]
        if self._chance(0.2):
            dtypes.append(pick([torch.float16, *list(ROUNDING)[1:]]))
            axes = self._random.sample(list(self.sizes), self._random.randint(1, len(self.sizes)))
            only = pick([None, None, "gradients", "weights", "activations"])
            self._add(cf.compress, axis=axes, dtype=dtypes[-1], only=only)
        self.rounding = max(ROUNDING.get(dtype, 0) for dtype in dtypes)
        self.coarse = self.rounding > ROUNDING[torch.float32]
        self.dtype = torch.float32 if self.coarse and self.compute != torch.float64 else torch.float64

    def _pick_batches(self):
        rows = self.chunks * self._random.choice([1, 2, 3, 4, 5, 7, 8, 12][: 8 if self.chunks == 1 else 4])
        self.length, self.vocab = self._random.randint(2, 4), self._random.choice([*range(2, 10), 16, 23])
        self.notes.append(f"{rows} rows of {self.length}")
        self.batches = []
        for _ in range(2):
            tokens, targets = torch.randint(self.vocab, (2, rows, self.length), generator=self._generator)
            ignored = self._normal(rows, self.length) + self._normal(rows, 1) > 0.2
            ignored[:: rows // self.chunks, 0] = False
            targets = targets.masked_fill(ignored, IGNORED)
            self.batches.append({"tokens": tokens, "targets": targets, "scale": 1 + self._normal().abs()})

    def _pick_layers(self):
        pick = self._random.choice
        widths = [pick([2, 3, 4, 6]) for _ in range(self._random.randint(3, 5))]
        self.params["embed"] = self._normal(self.vocab, widths[0])
        self.tied, self.indexed, self.layers = self._chance(0.6), self._chance(0.5), []
        if not self.tied:
            self.params["head"] = self._normal(self.vocab, widths[0])
        kinds = [kind for kind in LAYERS if not (self.coarse and kind in KINKED)]
        for index, (before, after) in enumerate(zip(widths, [*widths[1:], widths[0]])):
            kind, extras = pick(kinds), []
            names = [self._leaf(shape) for shape in LAYERS[kind][0](before, after)]
            if self._chance(0.4) and (alike := [at for at in range(index + 1) if widths[at] == after]):
                extras.append(("skip", pick(alike)))
            if self._chance(0.08):
                self.drops = True
                extras.append(("dropout", 0.3))
            if self._chance(0.1) and not self.exact:
                self.params |= {f"mean{index}": self._normal(after), f"variance{index}": self._normal(after).exp()}
                extras.append(("batch norm", index))
            self.layers.append((kind, names, extras))
        self.params["unused"] = self._normal(3, 2)
        self.remats = {span for span in self._spans(0, len(widths)) if self._chance(0.2)}
        self.exempt = {span for span in self._spans(0, len(widths)) if self.compute and self._chance(0.1)}
        self.marked = len(widths) >= self.stages and self._chance(0.3)
        self.ending, self.decayed = pick(["cross entropy", "masked mean", "sum"]), self._chance(0.2)
        self.notes += [*map(str, self.layers), f"{self.remats=} {self.marked=} {self.ending=} {self.decayed=}"]
        self.notes.append(f"{self.tied=} {self.indexed=} {self.exempt=}")
        self.notes.append(str({name: list(x.shape) for name, x in self.params.items()}))

    def _pick_frozen(self):
        """Some layer's first weight is always trained."""
        self.frozen = []
        if self._chance(0.3):
            trained, share = self._random.choice(self.layers)[1][0], self._random.random()
            self.frozen = [
                name for name in self.params if name == "unused" or (name != trained and self._chance(share))
            ]
            kept = [name for name in self.params if name not in self.frozen]
            self._add(cf.freeze, **self._random.choice([{"params": self.frozen}, {"keep": kept}]))

    def _spans(self, start, stop):
        middle = (start + stop) // 2
        return [(start, stop), *(self._spans(start, middle) + self._spans(middle, stop) if middle > start else ())]

    def _spec(self, dims, axes):
        entries = [[] for _ in range(dims)]
        for axis in self._random.sample(axes, len(axes)):
            if dims and self._chance(0.7):
                self._random.choice(entries).append(axis)
        return P(*map(tuple, entries))

    def _pick_layouts(self):
        data = [axis for axis in self.sizes if axis in ("dp", "dq")]
        zeroed = [axis for axis in data if self._chance(0.65)]
        for axis in zeroed:
            self._add(
                cf.zero, axis=axis, stage=self._random.randint(1, 3), keep="step" if self._chance(0.3) else "action"
            )
        if data != zeroed or self._chance(0.2):
            rows, others = data[: self._random.choice([1, 2, 2])], ["tp"] * ("tp" in self.sizes and self._chance(0.3))
            spec = P(tuple(rows), tuple(data[len(rows) :] + others))
            attention = self._random.choice(["ring", "ulysses"])
            one_head = any(kind == "attention" for kind, *_ in self.layers)  # which Ulysses refuses
            self._add(cf.shard, batch=spec, attention="ring" if one_head else attention)
        if axes := [axis for axis in self.sizes if axis == "tp" or (axis in data and self._chance(0.2))]:
            self._add(cf.shard, params={name: self._spec(x.dim(), axes) for name, x in self.params.items()})

    def _pick_savings(self, chosen):
        """Budgets start too small, and `found` raises them as the refusals say."""
        places, self.remat_options = [None, None, "cpu", "disk"], {}
        for span in sorted(self.remats):
            policy = chosen.choice([None, "keep_matmuls", "attention", "nothing", ["layer"], _keeps_some, "budget"])
            options = {"budget": 0} if policy == "budget" else {"policy": policy}
            self.remat_options[span] = options | {"offload": chosen.choice(places)}
        if chosen.random() < 0.25:
            self.remat_options["loss"] = {"budget": 0, "offload": chosen.choice(places)}
        self.offload, self.slack = {"offload": chosen.choice(places)}, chosen.choice([1, 1.1, 1.4])
        if self.offload["offload"] and chosen.random() < 0.5:
            self.offload["budget"] = 0
        self.sizes["alone"] = 1  # for a zero that only offloads
        self.notes.append(f"{self.remat_options=} {self.offload=} {self.slack=}")
        if (data := [axis for axis in self.sizes if axis in ("dp", "dq")]) and chosen.random() < 0.3:
            self._add(cf.compress, axis=data[: chosen.choice([1, 2, 2])], embeddings=True)
        self.compiles = chosen.random() < 0.2
        self.notes.append(f"{self.compiles=}")

    def _wrapped(self, fn, span):
        """With the transforms that nest inside the loss."""
        inner = [cf.remat(**self.remat_options[span])] if span in self.remat_options else []
        inner += [cf.precision(compute=self.dtype)] * (span in self.exempt)
        return stack(fn, *inner[:: 1 if self.seed % 2 else -1])

    def _run(self, wrap, span, params, seen):
        start, stop = span
        if stop - start > 1:
            halves = (start, (start + stop) // 2), ((start + stop) // 2, stop)
            for half in halves:
                seen = wrap(self._run, half)(wrap, half, params, seen)
            return seen
        kind, names, extras = self.layers[start]
        x = cf.named(LAYERS[kind][1](seen[-1], *(params[name] for name in names)), "layer")
        for extra, option in extras:
            if extra == "batch norm":
                x = _norm_over_batch(x, params[f"mean{option}"].detach(), params[f"variance{option}"].detach())
            else:
                x = x + seen[option] if extra == "skip" else F.dropout(x, option)
        return [*seen, cf.stage_boundary(x) if self.marked else x]

    def _loss(self, wrap, params, batch):
        whole, tokens, targets = (0, len(self.layers)), batch["tokens"], batch["targets"]
        x = params["embed"][tokens] if self.indexed else F.embedding(tokens, params["embed"])
        seen = wrap(self._run, whole)(wrap, whole, params, [x * batch["scale"]])
        logits, kept = seen[-1] @ params["embed" if self.tied else "head"].T, targets != IGNORED
        if self.ending == "cross entropy":
            loss = F.cross_entropy(logits.flatten(0, 1), targets.flatten())
        else:
            loss = (logits.logsumexp(-1).square() * kept).sum() / (kept.sum() if self.ending == "masked mean" else 8)
        if self.decayed:
            loss = loss + sum(x.square().sum() for name, x in params.items() if name.startswith("w")) / 10
        return loss, {"early": seen[1], "rows": logits.mean((1, 2)), "largest": seen[2].max()}

    def _bare(self, params, batch):
        params = {name: x.detach() if name in self.frozen else x for name, x in params.items()}
        return self._loss(lambda fn, _: fn, params, batch)

    def plain(self, params, batch):
        """With no part of colofunc that does anything."""
        results = []
        for index in range(self.chunks):
            chunk = {name: x.chunk(self.chunks)[index] if x.dim() else x for name, x in batch.items()}
            results.append(self._bare(params, chunk))
        return optree.tree_map(
            lambda *parts: torch.cat(parts) if parts[0].dim() else torch.stack(parts).mean(), *results
        )

    def expected(self):
        """`found`, by plain torch; or with dropout, by colofunc on one device."""
        if self.drops:
            return self._trained(None, stack(self._bare, *self.chunking), self.params, self.batches)
        params = {name: x.clone().requires_grad_() for name, x in self.params.items()}
        leaves, results = list(params.values()), []
        optimizer = torch.optim.AdamW(leaves, 0.05, eps=self.eps) if self.adam else torch.optim.SGD(leaves, 0.05)
        for batch in self.batches:
            optimizer.zero_grad()
            loss, aux = self.plain(params, batch)
            loss.backward()
            if not results:
                grads = {name: torch.zeros_like(x) if x.grad is None else x.grad.clone() for name, x in params.items()}
                results.append(((loss, aux), grads))
            if self.clip:
                torch.nn.utils.clip_grad_norm_(leaves, self.clip)
            optimizer.step()
            results.append({"loss": loss, "aux": aux})
        return optree.tree_map(torch.Tensor.detach, [*results, params])

    def found(self, mesh):
        """The first value and gradient, each step's metrics, and the trained params."""
        given = optree.tree_map(lambda x: x.to(self.dtype) if x.is_floating_point() else x, (self.params, self.batches))
        while True:
            loss = stack(self._wrapped(functools.partial(self._loss, self._wrapped), "loss"), *self.transforms)
            try:
                return self._trained(mesh, cf.zero(loss, axis="alone", **self.offload), *given)
            except cf.Error as error:
                if not (refused := re.search(r"(zero|remat)\(\): .*?(?:needs|met is) (\d+) bytes", str(error))):
                    raise
                for options in [self.offload] if refused[1] == "zero" else self.remat_options.values():
                    if "budget" in options:
                        options["budget"] = max(options["budget"] * 1.2, int(refused[2]) * self.slack)

    def _trained(self, mesh, loss, params, batches):
        optimizer = cf.optim.adamw(0.05, eps=self.eps) if self.adam else cf.optim.sgd(0.05)
        if self.clip:
            optimizer = cf.optim.chain(cf.optim.clip_by_global_norm(self.clip), optimizer)
        step = cf.train_step(loss, optimizer, mesh=mesh, has_aux=True, compile=bool(mesh) and self.compiles)
        state = step.init(params, batches[0], seed=self.seed)
        given = state.params if self.seed % 2 else params
        results = [cf.value_and_grad(loss, mesh=mesh, has_aux=True)(given, batches[0], seed=self.seed)]
        for batch in batches:
            state, metrics = step(state, batch)
            results.append(metrics)
        return cf.unshard([*results, state.params])

    def check(self, ranks):
        """Asserts that each rank's `found` has the same bits, and is what was expected."""
        found, expected = ranks[0], self.expected()
        torch.testing.assert_close(ranks, [found] * self.ranks, rtol=0, atol=0)
        for name in self.frozen:
            assert not found[0][1][name].any()
            assert name.startswith(STATISTICS) or torch.equal(found[-1][name], self.params[name].to(self.dtype))
        if self.scales:
            steps = [(metrics.pop("loss_scale").item(), metrics.pop("skipped").item()) for metrics in found[1:-1]]
            assert steps == [(scale, False) for scale in self.scales]
        if not self.rounding:
            return assert_close(found, expected)
        assert optree.tree_map(torch.Tensor.size, found) == optree.tree_map(torch.Tensor.size, expected)
        for (name, x), y in zip(self._parts(found).items(), self._parts(expected).values()):
            assert (error := (x - y).norm() / y.norm()) <= self.rounding, f"the {name} errs by {error:.2g}"

    def _parts(self, results):
        """Rounding errs in proportion to a whole gradient or update, and not to each element."""
        ((value, aux), grads), *steps, params = results
        changes = {name: x - self.params[name] for name, x in params.items()}
        statistics = {name: changes.pop(name) for name in params if name.startswith(STATISTICS)}
        values = {"losses": [value, *(x["loss"] for x in steps)], "aux": [aux, *(x["aux"] for x in steps)]}
        parts = values | {"gradient": grads, "update": changes, "statistics": statistics}
        return {name: _flat(part) for name, part in parts.items() if part}
