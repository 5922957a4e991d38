"""The precision of each op, by the name that `torch`, `Tensor` and `torch.nn.functional` share for it.

An op that is not here runs on what it is given, under torch's type promotion.
"""

from typing import Literal

Kind = Literal[
    "compute",  # in the compute dtype
    "lookup",  # its result is rounded to the compute dtype, and its gradient is summed in the table's
    "wide",  # in float32 at least
    "widest",  # in its operands' widest dtype, where torch would refuse a mixture
    "target",  # in the dtype of the tensor that it writes to
]

_WRITERS = """
    addbmm addmm addmv baddbmm index_add index_copy index_put index_reduce lerp masked_scatter put scatter scatter_add
    scatter_reduce
"""
_NAMES: dict[Kind, str] = {
    "target": " ".join(f"{name}_" for name in _WRITERS.split()) + " __setitem__",
    "widest": f"""{_WRITERS}
        allclose cross diagonal_scatter dot embedding_bag grid_sample gru gru_cell heaviside isclose lstm lstm_cell
        meshgrid prelu rnn_relu rnn_relu_cell rnn_tanh rnn_tanh_cell select_scatter slice_scatter vdot
    """,
    "compute": """
        __matmul__ __rmatmul__ addbmm addmm addmv baddbmm bilinear bmm conv1d conv2d conv3d conv_transpose1d
        conv_transpose2d conv_transpose3d convolution einsum inner linalg_matmul linalg_multi_dot linear matmul mm
        multi_head_attention_forward mv scaled_dot_product_attention tensordot
    """,
    "lookup": "embedding",
    "wide": """
        __pow__ __rpow__ acos asin binary_cross_entropy binary_cross_entropy_with_logits cdist cholesky complex cosh
        cosine_similarity cross_entropy cumprod cumsum det dist erfinv exp expm1 group_norm gumbel_softmax
        instance_norm inverse kl_div layer_norm local_response_norm log log10 log1p log2 log_softmax logcumsumexp
        logdet logsumexp mean nanmean nansum norm normalize pairwise_distance pdist polar pow prod quantile reciprocal
        renorm rms_norm rsqrt sinh slogdet softmax softmin softplus square std std_mean stft sum svd tan trace var
        var_mean view_as_complex
    """,
}
_KINDS: dict[str, Kind] = {name: kind for kind, names in _NAMES.items() for name in names.split()}


def kind_of(name: str) -> Kind | None:
    family = name.startswith(("fft_", "linalg_", "special_")) or name.endswith("_loss")
    return _KINDS.get(name, "wide" if family else None)
