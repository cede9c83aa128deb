"""Each ATen operator against eager PyTorch. A group is one module, since an export costs more than its operators."""

import math

import pytest
import torch
from torch.nn import functional as F  # noqa: N812

from torch_modules import Function, assert_close, batches, compile_for, eager, normal

# x and y are float32 [batch, 4, 6, 8], i is int64 of that shape from -5 to 5, and w is float32 [4, 4, 3, 3].
GROUPS = {
    "arithmetic": """
        x + y; torch.add(x, i, alpha=3); 2 - x; torch.sub(x, 1.5, alpha=2); x * i; i * 2.5; i / 3; x / y; 1 / y; x // y
        i // -2; i // 2; torch.div(i, 3, rounding_mode="trunc"); torch.div(x, 0.5, rounding_mode="trunc"); x // 0
        i % -3; x % 0.75; torch.fmod(i, 3); x ** 2; x.abs() ** -0.5; 2 ** x; i ** 2; x.abs() ** y; torch.atan2(x, y)
        torch.atan2(i, i.flip(1)); torch.maximum(x, i); torch.minimum(i, -i); x.clamp(-1, 1); i.clamp(max=0.5)
        x.clamp(min=y); F.relu6(x * 5); x > y; i >= 1.5; i != 0; x <= 0; i == x.round(); (i > 0) + (x > 0); ~i; ~(x > 0)
        (i > 0) * (x > 0); i & 6; i | 1; i ^ 3; torch.logical_xor(i, x > 0); torch.where(x > 0, i, y); x.to(torch.int32)
        x.masked_fill(i > 0, -math.inf); i.int() + torch.tensor(1); i.to(torch.uint8) + i.to(torch.int8)
        x.double() * 0.1; x + torch.arange(8, device=x.device); x * torch.arange(0.5, 2.5, 0.25, device=x.device)
        x * x.shape[0]; x + torch.ones_like(i); x.half() * 0.1; x.bfloat16() + y.half(); x.half() > 0.1
        torch.lerp(x, y, 0.3)
    """,
    "functions": """
        x.abs(); -i; x.sign(); (x / i).sign(); x.ceil(); i.floor(); (i / 2).round(); x.trunc(); i.abs().sqrt()
        x.rsqrt(); x.exp(); x.exp2(); x.expm1(); x.log(); x.log1p(); x.log2(); x.log10(); x.erf(); i.sin(); x.cos()
        (x / 4).tan(); x.asin(); x.acos(); x.atan(); x.sinh(); x.cosh(); x.tanh(); x.asinh(); x.acosh(); x.atanh()
        x.log().isnan(); (x / i).isinf(); i.isnan(); i.logical_not(); x.relu(); F.leaky_relu(x, 0.2)
        F.prelu(x, w[:, 0, 0, 0]); F.elu(x); F.selu(x); F.celu(x, 2); F.gelu(x); F.gelu(x, approximate="tanh")
        x.sigmoid(); F.silu(x); F.hardsigmoid(x * 3); F.hardswish(x * 3); F.mish(x); F.softplus(x, 2, 1); F.glu(x)
        F.logsigmoid(x); torch.nan_to_num(x / i)
    """,
    "layout": """
        x.flatten(1) + 1; x.permute(3, 0, 2, 1).reshape(8, -1) + 1; x[:, 1, None].expand(-1, 3, -1, -1) + 1; x[-1] + 1
        x[:, -3:, 1::2, :100] + 1; x[:, :1].squeeze((1, 2)) + 1; x[0, 0].t() + 1; x.chunk(3, -1)[2] + 1
        x.unbind(1)[2] + 1; x.diagonal(1, 3, 1) + 1; x.diagonal(-2, 2, 3) + 1; x.unfold(2, 3, 2) + 1
        torch.cat([x, i], 1); torch.stack([x, y], -1); x.slice_scatter(y[:, :, :2], 2, 1, 6, 3)
        x.slice_scatter(y[:, :2], 1, -2); x.select_scatter(y[:, 0], 1, -1); x.flip(0, 3); x.roll((2, -9), (2, 3))
        x.roll(5); x.roll(1, 0); x.repeat(2, 1, 2, 1, 1); x.tril(-1); x.triu(2); F.pad(x, (1, -2, 0, 3), value=7)
        F.pad(x, (2, 1, 0, 3), "reflect"); F.pad(x, (2, 1, 1, 0), "replicate"); F.pad(x, (2, 1, 1, 0), "circular")
        F.pixel_shuffle(x, 2); x.repeat_interleave(2, 1); F.unfold(x, 3, padding=1)
    """,
    "indexing": """
        F.embedding(i.abs(), w.view(-1, 4)); x.index_select(3, i[0, 0, 0].abs()); x.gather(3, i.abs()[:, :2])
        x[:, :, i[0, 0], i[0, 1]]; x[:, i[0, 0] % 4, :, i[0, 1]]; x[:, :, i[0, 0, 0]]
        x.scatter(3, y.argsort(3)[..., :3], y); x.scatter(3, i.abs(), 2.0); x.scatter_add(3, i.abs(), y)
        x.scatter_reduce(3, i.abs(), y, "amax"); x.index_put((i > 0,), y[0, 0, 0, 0])
        x[0].index_put((i[0, 0, 0] % 4, i[0, 1, 0]), y[0, 0, 0], accumulate=True); x.index_add(3, i[0, 0, 0].abs(), y)
        x.index_copy(2, y[0, 0, :, 0].argsort(), y); F.one_hot(i.abs(), 6)
    """,
    "reductions": """
        x.sum(); x.sum((1, -1), keepdim=True); (i > 0).sum(1); x.prod(1); x.max(); i.amin((0, 2)); (i > 4).any(3)
        i.all(); (i > -5).all((1, 2)); x.mean(); x.mean(0); x.var(1); x.std((2, 3), unbiased=False)
        torch.var_mean(x, 2); x.norm(); x.norm(1, 2); x.norm(3, 1); x.norm(math.inf, 3); i.float().norm(0, 3)
        x.logsumexp(2); x.argmax(); x.argmin(1, True); tuple(x.max(2)); tuple(x.min(3, True)); x.cumsum(2)
        (i > 0).cumsum(3); x.cumprod(1); tuple(x.topk(3, 2)); tuple(i.sort(stable=True, dim=3, descending=True))
        x.softmax(1); x.log_softmax(-1); F.normalize(x)
    """,
    "layers": """
        x @ y.mT; x @ y[0, 0, 0]; torch.addmm(y[0, 0, 0, :6], x[0, 0], y[0, 0].T, beta=0.5, alpha=2)
        F.linear(x, y[0, 0]); torch.baddbmm(x[0, :, :, :6], x[0], y[0].mT); torch.einsum("bchw,bdhw->bcd", x, y)
        F.conv2d(x, w, w[0, :, 0, 0], 2, 1); F.conv2d(x, w[:, :2], groups=2, padding="same", dilation=2)
        F.conv1d(x[:, :, 0], w[:, :, 0]); F.conv2d(x[0], w); F.conv_transpose2d(x, w, None, 2, 1, 1)
        F.conv3d(x[:, None], w[:, None]); F.layer_norm(x, (6, 8), y[0, 0], y[0, 1])
        F.batch_norm(x, w[0, :, 0, 0], w[1, :, 0, 0].abs() + 1); F.instance_norm(x, weight=w[0, :, 0, 0])
        F.rms_norm(x, (8,)); F.group_norm(x, 2, w[0, :, 0, 0], w[1, :, 0, 0])
        F.scaled_dot_product_attention(x, y, y, is_causal=True)
        F.scaled_dot_product_attention(x, y, x, i[:, :1, :, :6] > 2)
        F.scaled_dot_product_attention(x[0], y[0], x[0], scale=0.2)
        F.scaled_dot_product_attention(x, y[:, :2], x[:, :2], y[0, 0, :, :6], enable_gqa=True)
        F.local_response_norm(x, 3); F.scaled_dot_product_attention(x[:, None], y[:, None], x[:, None])
    """,
    "sampling": """
        F.max_pool2d(x, 3, 2, 1, ceil_mode=True); F.max_pool2d(x, 2, return_indices=True)
        F.max_pool1d(x[0], 3, 1, 1, 2); F.max_pool3d(x, 2); F.avg_pool2d(x, 3, 2, 1, True, False)
        F.avg_pool2d(x, 3, 2, 1, True); F.avg_pool1d(x[0], 2); F.adaptive_avg_pool2d(x, 1)
        F.adaptive_avg_pool2d(x, (3, 2)); F.adaptive_avg_pool2d(x, (4, 11)); F.adaptive_avg_pool1d(x[0], 3)
        F.adaptive_max_pool2d(x, (4, 3)); F.interpolate(x, scale_factor=2); F.interpolate(x, (13, 5))
        F.interpolate(x, scale_factor=1.7); F.interpolate(x, (7, 19), mode="nearest-exact")
        F.interpolate(x, (9, 5), mode="bilinear")
        F.interpolate(x, scale_factor=1.5, mode="bilinear", align_corners=True)
        F.interpolate(x, scale_factor=1.3, mode="bicubic"); F.interpolate(x, (4, 3), mode="bilinear", antialias=True)
        F.interpolate(x, (4, 3), mode="bicubic", antialias=True); F.interpolate(x[0], 5, mode="linear")
        F.grid_sample(x, y[..., :2], align_corners=False); F.grid_sample(x, y[..., :2], "bicubic", "reflection", True)
    """,
}


def operands(batch, device):
    integers = (normal(batch, 4, 6, 8, seed=2) * 3).clamp(-5, 5).long()
    return [
        t.to(device) for t in (normal(batch, 4, 6, 8), normal(batch, 4, 6, 8, seed=1), integers, normal(4, 4, 3, 3))
    ]


@pytest.mark.parametrize("group", GROUPS)
@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.full)], ids=["static", "dynamic"])
def test_operators_compile_and_match_eager(target, group, dynamic):
    cases = [case.strip() for line in GROUPS[group].splitlines() for case in line.split(";") if case.strip()]
    function = eval(f"lambda x, y, i, w: [{', '.join(cases)}]", {"torch": torch, "F": F, "math": math})
    inputs = operands(3, target)
    if dynamic:
        inputs[:3] = [batches(2, 3, 9, 4, 6, 8, dtype=x.dtype) for x in inputs[:3]]
    compiled = compile_for(function, *inputs, require_full_compilation=True)
    wrong = []
    for batch in (2, 5) if dynamic else (3,):
        found = compiled(*operands(batch, target))
        for case, result, expected in zip(
            cases, found, eager(Function(function), *operands(batch, "cpu")), strict=True
        ):
            try:
                assert_close(torch.utils._pytree.tree_map(torch.Tensor.cpu, result), expected)
            except AssertionError as error:
                wrong.append(f"{case}: {error}")
    assert not wrong, "\n".join(wrong)


def test_recurrent_layers(target):
    torch.manual_seed(0)
    layers = [
        torch.nn.LSTM(4, 3, 2, batch_first=True, bidirectional=True),
        torch.nn.GRU(4, 3, bias=False, batch_first=True),
        torch.nn.RNN(4, 3, 2, nonlinearity="relu", batch_first=True),
    ]
    module = Function(lambda lstm, gru, rnn, x: [lstm(x), gru(x), rnn(x)], *layers).eval().to(target)
    compiled = compile_for(module, batches(1, 2, 4, 5, 4), require_full_compilation=True)
    x = normal(3, 5, 4, device=target)
    assert_close(compiled(x), eager(module, x))


RESIZES = [
    *((mode, False, axes) for mode in ("nearest", "nearest-exact") for axes in (1, 2, 3)),
    *(("linear", False, 1), ("trilinear", False, 3)),
    *((mode, antialias, 2) for mode in ("bilinear", "bicubic") for antialias in (False, True)),
]


def resize_in_all_modes(x, factors):
    return [
        F.interpolate(x[(0,) * (3 - axes)], None, [1.5] * (axes - 1) + [factor], mode, antialias=antialias)
        for mode, antialias, axes in RESIZES
        for factor in factors
    ]


@pytest.mark.parametrize(("width", "factors"), [(14, (1.05, 2.05, 0.7, 41)), (130, (1.005, 2.005))])
def test_factors_that_barely_change_a_size(target, width, factors):
    """PyTorch's own devices differ here. isobit follows its CPU."""
    x = normal(1, 1, 1, 2, width).expand(1, 1, 2, 2, width).contiguous()
    compiled = compile_for(lambda x: resize_in_all_modes(x, factors), x.to(target), require_full_compilation=True)
    assert_close([y.cpu() for y in compiled(x.to(target))], resize_in_all_modes(x, factors), 1e-4)
