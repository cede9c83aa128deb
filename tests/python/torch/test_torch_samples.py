"""PyTorch's own samples for its operators, with their empty tensors, scalars and odd arguments.

An operator may leave a sample to PyTorch. What this looks for is a wrong result, or a failure to compile.
"""

import functools

import pytest
import torch
from torch.utils import _pytree as pytree

from torch_modules import compile_for

pytestmark = pytest.mark.full

MOST_SAMPLES = 40
FUNCTIONAL = """
    adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d adaptive_max_pool2d avg_pool1d avg_pool2d avg_pool3d
    conv1d conv2d conv3d conv_transpose1d conv_transpose2d elu gelu grid_sample group_norm hardtanh interpolate
    layer_norm leaky_relu linear max_pool1d max_pool2d max_pool3d normalize pad prelu rms_norm softplus
"""
OTHERS = """
    add addmm all amax any argmax atan2 baddbmm bitwise_not cat clamp cumprod cumsum diagonal div eq expand flip
    floor_divide fmod full_like gather ge index_put index_select linalg.vector_norm log_softmax logical_and logsumexp
    masked_fill matmul max maximum mean min mul pow prod remainder repeat roll round rsub scatter scatter_add
    scatter_reduce select select_scatter sign slice slice_scatter softmax split_with_sizes squeeze sub sum topk
    tril triu unfold var var_mean where __getitem__
"""
NAMES = [*(f"nn.functional.{name}" for name in FUNCTIONAL.split()), *OTHERS.split()]


@functools.cache
def database():
    from torch.testing._internal.common_methods_invocations import op_db

    return op_db


def calls_of(name):
    for info in (info for info in database() if info.name == name):
        for dtype in (t for t in (torch.float32, torch.int32, torch.bool) if info.supports_dtype(t, "cpu")):
            if name == "topk" and dtype != torch.float32:
                continue  # PyTorch leaves the order of ties open
            samples = list(info.sample_inputs("cpu", dtype))
            for sample in samples[:: max(len(samples) * 3 // MOST_SAMPLES, 1)]:
                yield info.op, ((sample.input, *sample.args), sample.kwargs)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.filterwarnings("ignore")
def test_samples_match_eager(name):
    functions, arguments = zip(*calls_of(name), strict=True)
    leaves, structure = pytree.tree_flatten(arguments)
    tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]

    def run_all(*given):
        remaining = iter(given)
        filled = pytree.tree_unflatten([next(remaining) if torch.is_tensor(x) else x for x in leaves], structure)
        results = (f(*args, **kwargs) for f, (args, kwargs) in zip(functions, filled, strict=True))
        # A view that nothing reads would stay outside the engine.
        return [[y.clone() for y in pytree.tree_leaves(result)] for result in results]

    compiled = compile_for(run_all, *tensors)
    assert compiled.engines
    wrong = []
    for call, found, expected in zip(arguments, compiled(*tensors), run_all(*tensors), strict=True):
        try:
            torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4, equal_nan=True)
        except AssertionError as error:
            shown = pytree.tree_map_only(torch.Tensor, lambda x: f"{x.dtype}{list(x.shape)}", call)
            wrong.append(f"{shown}: {error}")
    assert not wrong, "\n".join(wrong)
