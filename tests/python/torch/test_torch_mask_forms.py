"""However a model spells its mask, attention is one kernel, and neither padding nor what it holds changes a bit."""

import pytest
import torch

from benchmarks import seeded
from torch_modules import assert_close, compile_for

LENGTH, PADDING, HEAD = 200, 37, 40
LOWEST, INFINITY = torch.finfo(torch.float32).min, float("inf")


def distances():
    return torch.arange(LENGTH)[:, None] - torch.arange(LENGTH)


def lowest_where(hidden, like):
    return hidden.to(like.dtype) * LOWEST


def filled_causal_bias(mask, like):
    """As transformers 4 made it."""
    causal = lowest_where(distances() < 0, like).expand(len(mask), 1, -1, -1)
    return causal.masked_fill(causal + mask == 0, LOWEST)


def with_empty_rows_shown(bias):
    return bias * ~(bias == LOWEST).all(-1, keepdim=True)


def less_the_largest(scores):
    return scores - scores.amax(-1, keepdim=True)


def normalised(weights):
    return weights / weights.sum(-1, keepdim=True)


# From scores and a mask of [batch, 1, 1, keys] to weights.
FORMS = {
    "three biases": lambda s, m: (
        s + lowest_where(1 - m, s) + lowest_where(distances() < 0, s) - distances().abs() * 0.125
    ).softmax(-1),
    "a fill of -1e9": lambda s, m: s.masked_fill(m & (distances() >= 0) == 0, -1e9).softmax(-1),
    "a fill of -1e9 after a bias": lambda s, m: (s - distances().abs() * 0.125).masked_fill(m == 0, -1e9).softmax(-1),
    "a product of masks": lambda s, m: s.masked_fill(m * (distances() >= 0) == 0, -INFINITY).softmax(-1),
    "a mask times itself": lambda s, m: s.masked_fill(~(m * m.mT).bool(), LOWEST).softmax(-1),
    "a product of floats": lambda s, m: (s + (1 - (m * (distances() >= 0)).to(s.dtype)) * LOWEST).softmax(-1),
    "a filled causal bias": lambda s, m: (s + filled_causal_bias(m, s)).softmax(-1),
    "empty rows shown": lambda s, m: (s + with_empty_rows_shown(filled_causal_bias(m, s))).softmax(-1),
    "a floor": lambda s, m: (s + filled_causal_bias(m, s)).clamp(min=LOWEST).softmax(-1),
    "the largest subtracted": lambda s, m: less_the_largest(s + lowest_where(1 - m, s)).softmax(-1),
    "a factor after a fill": lambda s, m: (s.masked_fill(m * (distances() >= 0) == 0, -1e20) / 8).softmax(-1),
    "a factor after a bias": lambda s, m: ((s + lowest_where(1 - m, s) - distances().abs() * 0.125) * 0.5).softmax(-1),
    "a softmax spelt out": lambda s, m: normalised(less_the_largest(s + lowest_where(1 - m, s)).exp()),
    "nan_to_num": lambda s, m: s.masked_fill(m == 0, -INFINITY).softmax(-1).nan_to_num(),
    "masked twice": lambda s, m: s.masked_fill(m == 0, LOWEST).softmax(-1).masked_fill(m == 0, 0),
}


def padded_both_ways(x, axis):
    return torch.stack([x, x.roll(PADDING, axis)])


@pytest.mark.parametrize("form", FORMS)
def test_a_form_of_mask(form):
    def forward(q, k, v, mask):
        return FORMS[form](q @ k.mT / HEAD**0.5, mask[:, None, None]) @ v

    def tokens(y):
        return torch.stack([y[0, :, :-PADDING], y[1, :, PADDING:]])

    q, k, v = (padded_both_ways(torch.from_numpy(seeded.normal(name, (2, LENGTH, HEAD))), 1) for name in "qkv")
    mask = padded_both_ways((torch.arange(LENGTH) < LENGTH - PADDING).long(), 0)
    compiled = compile_for(forward, q, k, v, mask, require_full_compilation=True)
    y = compiled(q, k, v, mask)
    assert_close(y, forward(q, k, v, mask))
    assert [kernel["kind"] for kernel in compiled.engines[0].describe()["kernels"]].count("attention") == 1
    assert torch.equal(*tokens(y))
    hidden = (mask == 0)[:, None, :, None]
    poisoned = compiled(q, k.masked_fill(hidden, torch.nan), v.masked_fill(hidden, INFINITY), mask)
    assert torch.equal(tokens(poisoned), tokens(y))


IN_HALF_MODELS = {
    "nan_to_num": lambda q, k, v: (q @ k.mT / 8).softmax(-1).nan_to_num() @ v,
    "float32 scores": lambda q, k, v: (q.float() @ k.float().mT / 8).softmax(-1).to(v.dtype) @ v,
}


@pytest.mark.parametrize("form", IN_HALF_MODELS)
def test_a_form_in_float16(form):
    inputs = [torch.from_numpy(seeded.normal(name, (2, LENGTH, HEAD))).half() for name in "qkv"]
    compiled = compile_for(IN_HALF_MODELS[form], *inputs, emulate="sm_90")
    assert [kernel["kind"] for kernel in compiled.engines[0].describe()["kernels"]] == ["attention"]
    exact = IN_HALF_MODELS["nan_to_num"](*(x.double() for x in inputs))
    torch.testing.assert_close(compiled(*inputs).double(), exact, atol=1e-3, rtol=0)
