"""What the tests of isobit.torch share."""

import torch
from torch import nn
from torch.utils import _pytree as pytree

import isobit.torch

# PyTorch 2.16 no longer has these in torch.jit.
script, trace, load_script = torch.jit._script.script, torch.jit._trace.trace, torch.jit._serialization.load


class Function(nn.Module):
    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, *args):
        return self.function(*self.layers, *args)


def compile_for(module, *inputs, **settings):
    module = module if isinstance(module, nn.Module | torch.export.ExportedProgram) else Function(module)
    return isobit.torch.compile(module, inputs=inputs, **{"min_block_size": 1, "tune": "none"} | settings)


def normal(*shape, seed=0, device="cpu"):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(device)


def batches(least, typical, most, *shape, **options):
    sizes = {"min_shape": (least, *shape), "opt_shape": (typical, *shape), "max_shape": (most, *shape)}
    return isobit.torch.Input(**sizes, **options)


def eager(module, *args, **kwargs):
    """In real float32."""
    with torch.no_grad(), torch.backends.cudnn.flags(enabled=False):
        return module(*args, **kwargs)


def assert_close(found, expected, tolerance=1e-5):
    assert pytree.tree_structure(found) == pytree.tree_structure(expected)
    for a, b in zip(pytree.tree_leaves(found), pytree.tree_leaves(expected), strict=True):
        if isinstance(b, torch.Tensor):
            limit = tolerance if b.is_floating_point() else 0
            torch.testing.assert_close(a, b, rtol=limit, atol=limit, equal_nan=True)
        else:
            assert a == b


def small_network(seed=0):
    torch.manual_seed(seed)
    layers = nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.Conv2d(8, 8, 3, padding=1), nn.Linear(8, 5)
    layers[1].running_mean.normal_()

    def forward(first, norm, second, last, x):
        y = norm(first(x)).relu()
        y += second(y)
        return last(y.mean((2, 3)))

    return Function(forward, *layers).eval()
