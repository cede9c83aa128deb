"""Whether a size is fixed or open decides neither what runs in an engine nor a bit."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F  # noqa: N812

import isobit.torch
from torch_modules import Function, compile_for, eager, normal

# y is [1, 4, n, n], and comes from a product.
CASES = """
    F.interpolate(y, scale_factor=1.05, mode="bilinear"); F.interpolate(y, scale_factor=2.05); y.diagonal(1, 2, 3) * 3
    F.interpolate(y, scale_factor=1.7, mode="bicubic"); F.adaptive_avg_pool2d(y, 3); F.adaptive_max_pool2d(y, 2)
    torch.einsum("bchw,bdhw->bcd", y, y); y.diagonal_scatter(y[..., 0], 0, 2, 3); y.mean(3); y.var(3, correction=0)
    y / y.shape[3]; y * y.shape[3] ** -0.5; y + torch.arange(y.shape[3], device=y.device) * 0.37
    y.softmax(3) @ y; y.tril()
"""


@pytest.mark.parametrize("precision", ["model", "fp16"])
def test_fixed_and_open_sizes_give_the_same_bits(target, precision):
    cases = [case.strip() for line in CASES.splitlines() for case in line.split(";") if case.strip()]
    function = eval(f"lambda y: [{', '.join(cases)}]", {"torch": torch, "F": F})
    torch.manual_seed(0)
    module = Function(lambda conv, x: function(conv(x)), nn.Conv2d(4, 4, 1)).to(target)
    sizes = isobit.torch.Input(min_shape=(1, 4, 4, 4), opt_shape=(1, 4, 7, 7), max_shape=(1, 4, 9, 9))
    settings = {"precision": precision, "require_full_compilation": True}
    x = normal(1, 4, 6, 6, device=target)
    fixed, opened = compile_for(module, x, **settings)(x), compile_for(module, sizes, **settings)(x)
    assert [case for case, a, b in zip(cases, fixed, opened, strict=True) if not torch.equal(a, b)] == []
    torch.testing.assert_close([y.cpu() for y in fixed], eager(module.cpu(), x.cpu()), rtol=2e-2, atol=2e-2)
