"""Matmuls, convolutions, norms and attention."""

from typing import Any

import torch
from colofunc_kernels.common import wide

from colofunc.graph.ir import Node, Value, name_of, named_arguments
from colofunc.partition.rule import Call, Piece, Rule, broadcast, by_name, dims_of, rule_of, with_args
from colofunc.partition.rules.attention import heads

Tensor = torch.Tensor

rule_of("mm")(lambda node: Rule(["mk", "kn"], ["mn"]))
rule_of("bmm")(lambda node: Rule(["bmk", "bkn"], ["bmn"]))
rule_of("colofunc::scaled_mm")(lambda node: Rule(["mk", "kn", ["m", None], [None, "n"]], ["mn"]))


@rule_of("convolution convolution_backward")
def _convolution(node: Node) -> Rule:
    backward, space = name_of(node.op) != "convolution", [None] * (len(node.arg("input").shape) - 2)
    biased = node.arg("output_mask")[2] if backward else node.arg("bias") is not None
    o = "o" if node.arg("groups") == 1 else None
    i = "i" if o and not biased else None  # a bias would be added once by each rank
    x, y, weight = ["n", i, *space], ["n", o, *space], [i, o, *space] if node.arg("transposed") else [o, i, *space]
    inputs = by_name(node, input=x, weight=weight, bias=[o], grad_output=y)
    if not backward:
        return Rule(inputs, [y])
    return Rule(
        inputs, [x, weight, [o]], local=lambda node, piece: with_args(node, {3: piece.shape(node.args[0])[1:2]})
    )


@rule_of("""
    max_pool2d_with_indices avg_pool2d _adaptive_avg_pool2d adaptive_max_pool2d reflection_pad2d replication_pad2d
    max_pool2d_with_indices_backward avg_pool2d_backward _adaptive_avg_pool2d_backward adaptive_max_pool2d_backward
    max_pool3d_with_indices avg_pool3d _adaptive_avg_pool3d max_pool3d_with_indices_backward avg_pool3d_backward
    _adaptive_avg_pool3d_backward reflection_pad2d_backward replication_pad2d_backward reflection_pad1d
    reflection_pad1d_backward replication_pad1d replication_pad1d_backward upsample_nearest1d
    upsample_nearest1d_backward upsample_linear1d upsample_linear1d_backward upsample_nearest2d
    upsample_nearest2d_backward upsample_bilinear2d upsample_bilinear2d_backward upsample_bicubic2d
    upsample_bicubic2d_backward upsample_nearest3d upsample_nearest3d_backward upsample_trilinear3d
    upsample_trilinear3d_backward adaptive_max_pool3d adaptive_max_pool3d_backward _upsample_bilinear2d_aa
    _upsample_bilinear2d_aa_backward _upsample_bicubic2d_aa _upsample_bicubic2d_aa_backward _upsample_nearest_exact2d
    _upsample_nearest_exact2d_backward
""")
def _spatial(node: Node) -> Rule:
    space = next(count for count in (1, 2, 3) if f"{count}d" in name_of(node.op))
    dims = dims_of(node.inputs[0], range(-space, 0))

    def local(node: Node, piece: Piece) -> Call | None:
        return with_args(node, {2: piece.shape(node.outputs[0])}) if node.arg("input_size") else None

    return Rule([dims] * len(node.inputs), [dims] * 2, local=local)


@rule_of("grid_sampler_2d grid_sampler_2d_backward grid_sampler_3d grid_sampler_3d_backward")
def _by_sample(node: Node) -> Rule:
    dims = ["n"] + [None] * (len(node.inputs[0].shape) - 1)
    return Rule([dims] * len(node.inputs), [dims] * 2)


@rule_of("_cdist_forward _cdist_backward")
def _distances(node: Node) -> Rule | None:
    lead = node.arg("x1").shape[:-2]
    if any(value.shape[:-2] != lead for value in node.inputs):
        return None
    x1, x2, pairs = ([*range(len(lead)), *last] for last in (("i", None), ("j", None), "ij"))
    # By position: the gradient's name in the schema differs between versions of torch.
    return Rule([pairs, x1, x2, pairs], [x1]) if node.arg("cdist") else Rule([x1, x2], [pairs])


@rule_of("""
    colofunc::factorize linalg_lu_solve linalg_solve_triangular linalg_cholesky_ex linalg_inv_ex linalg_qr _linalg_svd
    _linalg_eigh
""")
def _matrices(node: Node) -> Rule:
    """Each matrix of a stack is a problem of its own."""
    first = node.inputs[0].shape
    stacks = {x.shape[: -1 if x.dtype == torch.int32 else -2] for x in node.inputs}  # pivots are vectors
    lead = len(first) - 2 if len(stacks) == 1 else 0

    def dims(value: Value | None) -> list[int | None]:
        return [dim if dim < lead else None for dim in range(len(value.shape) if value else 0)]

    return Rule([*map(dims, node.inputs)], [*map(dims, node.results)])


def _normalize(input: Tensor, normalized_shape: Any, weight: Any, eps: Any, **named: Any) -> tuple[Tensor, ...]:
    """Layer norm, or RMS norm if there is no `bias` argument, in sums over the features."""
    x, dims = wide(input), list(range(-len(normalized_shape), 0))
    means = [x.mean(dims, keepdim=True)] if "bias" in named else []
    x = x - means[0] if means else x
    rstd = torch.rsqrt(x.square().mean(dims, keepdim=True) + (torch.finfo(x.dtype).eps if eps is None else eps))
    y = x * rstd if weight is None else x * rstd * weight
    return y if named.get("bias") is None else y + named["bias"], *means, rstd


def _normalize_backward(grad_out: Tensor, input: Tensor, normalized_shape: Any, rstd: Tensor, **named: Any) -> Any:
    dims, weight = list(range(-len(normalized_shape), 0)), named["weight"]
    normal = (input - named["mean"]) * rstd if "mean" in named else input * rstd
    grad = grad_out if weight is None else grad_out * weight
    kept = grad - normal * (grad * normal).mean(dims, keepdim=True)
    kept = kept - grad.mean(dims, keepdim=True) if "mean" in named else kept
    return kept * rstd, (grad_out * normal).sum_to_size(normalized_shape), grad_out.sum_to_size(normalized_shape)


@rule_of("native_layer_norm native_layer_norm_backward _fused_rms_norm _fused_rms_norm_backward")
def _layer_norm(node: Node) -> Rule:
    features = [None] * len(node.arg("normalized_shape"))
    rows = dims_of(node.arg("input"), range(-len(features), 0))
    inputs = by_name(node, input=rows, grad_out=rows, mean=rows, rstd=rows)
    if name_of(node.op).endswith("backward"):
        return Rule(inputs, [rows, features, features], expand=_normalize_backward)
    return Rule(inputs, [rows] * 3, expand=_normalize)


@rule_of("native_group_norm native_group_norm_backward")
def _group_norm(node: Node) -> Rule:
    rows, stats = ["n"] + [None] * (len(node.arg("input").shape) - 1), ["n", None]
    backward = name_of(node.op).endswith("backward")

    def local(node: Node, piece: Piece) -> Call:
        _, args = with_args(node, {5 if backward else 3: piece.shape(node.inputs[0])[0]})
        return lambda *args: node.op(*(x.contiguous() if isinstance(x, Tensor) else x for x in args)), args

    inputs = by_name(node, input=rows, grad_out=rows, mean=stats, rstd=stats)
    return Rule(inputs, [rows, [None], [None]] if backward else [rows, stats, stats], local=local)


def _with_dense_rows(node: Node, piece: Piece) -> Call:
    def kernel(*args: Any, **kwargs: Any) -> Any:
        dense = [x.contiguous() if isinstance(x, Tensor) and x.dim() and x.stride(-1) != 1 else x for x in args]
        return node.op(*dense, **kwargs)

    return kernel, node.args


@rule_of("""
    _scaled_dot_product_flash_attention _scaled_dot_product_flash_attention_backward
    _scaled_dot_product_efficient_attention _scaled_dot_product_efficient_attention_backward
    _scaled_dot_product_cudnn_attention _scaled_dot_product_cudnn_attention_backward
    _scaled_dot_product_flash_attention_for_cpu _scaled_dot_product_flash_attention_for_cpu_backward
""")
def _attention_kernel(node: Node) -> Rule:
    """For a kernel that was called directly. Its seeds and other small results mean nothing without dropout."""
    named, q = named_arguments(node.op, node.args, node.kwargs), node.arg("query")
    queries, keys = heads(q, node.arg("key"))
    dims = dict.fromkeys(("query", "grad_out", "grad_out_", "out"), queries) | {"key": keys, "value": keys}
    for name in ("attn_bias", "attn_mask"):
        dims[name] = broadcast(named[name], q.shape, queries) if named.get(name) else []
    if "logsumexp" in named:
        dims["logsumexp"] = queries[: len(named["logsumexp"].shape)]
        return Rule(by_name(node, **dims), [queries, keys, keys, dims["attn_bias"]], local=_with_dense_rows)
    outputs = [queries[: len(value.shape)] for value in node.outputs[:2]]
    outputs += [[None] * len(value.shape) if value else [] for value in node.results[2:]]
    return Rule(by_name(node, **dims), outputs, local=_with_dense_rows)
