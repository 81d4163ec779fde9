"""CUDA ops that the CPU lacks, or has for fewer dtypes, in terms of those that it has.

Each takes the op's arguments as CPU tensors. Its results are cast to the dtypes that the CUDA op gave.
"""

import torch
from torch.nn import functional

aten = torch.ops.aten
#: In place of a result that is not a value of the op, and that no equivalent reads.
UNUSED = object()


def _wide(value):
    is_half = isinstance(value, torch.Tensor) and value.dtype in (torch.float16, torch.bfloat16)
    return value.float() if is_half else value


def _in_float32(function):
    """As CUDA's kernels compute, and keep their statistics."""
    return lambda *args, **kwargs: function(*map(_wide, args), **kwargs)


# --- Attention ---


class _Attention:
    """Over [batch, head, token, feature]. Its dropout follows from ``seed``, which the backward is given."""

    def __init__(self, query, key, value, bias, dropout, is_causal, scale, seed):
        self.group = query.shape[1] // key.shape[1]
        self.query = query
        self.key, self.value = (each.repeat_interleave(self.group, 1) for each in (key, value))
        self.scale = query.shape[-1] ** -0.5 if scale is None else scale
        scores = query @ self.key.mT * self.scale + (0 if bias is None else bias)
        if is_causal:
            scores.masked_fill_(torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1), -torch.inf)
        self.log_sum, self.weights, self.kept = scores.logsumexp(-1), aten._safe_softmax(scores, -1), 1
        if dropout:
            chances = torch.rand(scores.shape, generator=torch.Generator().manual_seed(int(seed)))
            self.kept = (chances >= dropout) / (1 - dropout)

    def output(self):
        return self.weights * self.kept @ self.value

    def gradients(self, grad):
        """Of the query, the key, the value and the bias."""
        of_weights = grad @ self.value.mT * self.kept
        of_scores = self.weights * (of_weights - (of_weights * self.weights).sum(-1, keepdim=True))
        of_key, of_value = of_scores.mT @ self.query * self.scale, (self.weights * self.kept).mT @ grad
        shared = (each.unflatten(1, (-1, self.group)).sum(2) for each in (of_key, of_value))
        return of_scores @ self.key * self.scale, *shared, of_scores


def _efficient(query, key, value, bias, wants_log_sum, dropout=0.0, is_causal=False, *, scale=None):
    seed = torch.randint(2**31, ())
    attention = _Attention(query, key, value, bias, dropout, is_causal, scale, seed)
    log_sum = functional.pad(attention.log_sum, (0, -query.shape[2] % 32), value=torch.inf)
    return attention.output(), log_sum, seed, UNUSED


def _efficient_backward(
    grad, query, key, value, bias, out, log_sum, seed, offset, dropout, wanted, is_causal=False, *, scale=None
):
    return _Attention(query, key, value, bias, dropout, is_causal, scale, seed).gradients(grad)


def _flash(query, key, value, dropout=0.0, is_causal=False, debug=False, *, scale=None):
    seeds = torch.randint(2**31, (2,))
    attention = _Attention(query, key, value, None, dropout, is_causal, scale, seeds[0])
    return attention.output(), attention.log_sum, None, None, None, None, seeds, UNUSED, None


def _flash_backward(grad, query, key, value, *rest, scale=None):
    *_, dropout, is_causal, seeds, _ = rest
    return _Attention(query, key, value, None, dropout, is_causal, scale, seeds[0]).gradients(grad)[:3]


# --- Norms ---


def _rms_norm(x, shape, weight, eps):
    mean_square = x.square().mean(list(range(-len(shape), 0)), keepdim=True)
    scale = torch.rsqrt(mean_square + (torch.finfo(x.dtype).eps if eps is None else eps))
    return x * scale * (1 if weight is None else weight), scale


def _rms_norm_backward(grad, x, shape, scale, weight, wanted):
    normalized, weighted = x * scale, grad * (1 if weight is None else weight)
    along = (weighted * normalized).mean(list(range(-len(shape), 0)), keepdim=True)
    return (weighted - normalized * along) * scale, (grad * normalized).sum_to_size(shape)


def _batch_norm(x, weight, bias, mean, variance, training, momentum, eps):
    """In evaluation too, CUDA's gives the statistics that it used."""
    wide = [_wide(each) for each in (x, weight, bias, mean, variance)]
    out, *statistics = aten.native_batch_norm(*wide, training, momentum, eps)
    if not training:
        return out, mean, torch.rsqrt(wide[-1] + eps)
    if mean is not None:
        torch._foreach_copy_([mean, variance], wide[-2:])
    return out, *statistics


# --- The rest ---


def _lstm_cell(input_gates, hidden_gates, cell, input_bias=None, hidden_bias=None):
    gates = input_gates + hidden_gates + (0 if input_bias is None else input_bias + hidden_bias)
    enter, forget, new, leave = gates.chunk(4, 1)
    enter, forget, new, leave = enter.sigmoid(), forget.sigmoid(), new.tanh(), leave.sigmoid()
    cell = forget * cell + enter * new
    return leave * cell.tanh(), cell, torch.cat([enter, forget, new, leave], 1)


def _lstm_cell_backward(of_hidden, of_cell, old_cell, cell, gates, has_bias):
    enter, forget, new, leave = gates.chunk(4, 1)
    of_hidden, of_cell = (torch.zeros_like(cell) if each is None else each for each in (of_hidden, of_cell))
    of_cell = of_cell + aten.tanh_backward(of_hidden * leave, cell.tanh())
    parts = [
        aten.sigmoid_backward(of_cell * new, enter),
        aten.sigmoid_backward(of_cell * old_cell, forget),
        aten.tanh_backward(of_cell * enter, new),
        aten.sigmoid_backward(of_hidden * cell.tanh(), leave),
    ]
    return (of_gates := torch.cat(parts, 1)), of_cell * forget, of_gates.sum(0)


def _softmax_by(op):
    return lambda x, dim, half_to_float: op(x, dim, False)


def _softmax_backward_by(op):
    return lambda grad, out, dim, input_dtype: op(grad, out, dim, grad.dtype)


_OF_FLOAT32 = {
    "_scaled_dot_product_efficient_attention": _efficient,
    "_scaled_dot_product_efficient_attention_backward": _efficient_backward,
    "_scaled_dot_product_flash_attention": _flash,
    "_scaled_dot_product_flash_attention_backward": _flash_backward,
    "_fused_rms_norm": _rms_norm,
    "_fused_rms_norm_backward": _rms_norm_backward,
    "native_layer_norm": aten.native_layer_norm,
    "native_layer_norm_backward": aten.native_layer_norm_backward,
    "native_batch_norm_backward": aten.native_batch_norm_backward,
    "_thnn_fused_lstm_cell": _lstm_cell,
    "_thnn_fused_lstm_cell_backward_impl": _lstm_cell_backward,
    "_softmax": _softmax_by(aten._softmax),
    "_log_softmax": _softmax_by(aten._log_softmax),
    "_softmax_backward_data": _softmax_backward_by(aten._softmax_backward_data),
    "_log_softmax_backward_data": _softmax_backward_by(aten._log_softmax_backward_data),
}
EQUIVALENTS = {name: _in_float32(function) for name, function in _OF_FLOAT32.items()} | {
    "native_batch_norm": _batch_norm,
    "histc": lambda values, *options: aten.histc(values.double(), *options),  # CUDA's takes integers.
}
