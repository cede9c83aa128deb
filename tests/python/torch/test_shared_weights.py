"""The engines of one module keep its weights once."""

import gc
import os
from pathlib import Path

import torch
from torch import nn

import isobit.torch  # noqa: F401


def used_bytes(device):
    gc.collect()
    if device == "cuda":
        free, total = torch.cuda.mem_get_info()
        return total - free
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def test_later_graphs_of_torch_compile_add_no_weights(target):
    module = nn.Sequential(nn.Embedding(8192, 1024), nn.Linear(1024, 8192), nn.ReLU(), nn.Linear(8192, 1024))
    module = module.to(target).eval().requires_grad_(False)
    compiled = torch.compile(module, backend="isobit", dynamic=False, options={"tune": "none"})
    used = []
    for length in (2, 3, 5):
        tokens = torch.arange(length, device=target)
        torch.testing.assert_close(compiled(tokens), module(tokens), atol=1e-4, rtol=0)
        used.append(used_bytes(target))
    assert used[2] - used[0] < sum(weight.nbytes for weight in module.parameters()) / 4
