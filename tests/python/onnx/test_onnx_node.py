"""ONNX's own node tests, from the installed onnx package, with their own tolerances."""

import re
import warnings
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto, numpy_helper
from onnx.backend.test.loader import load_model_tests

import isobit
from isobit import onnx_backend

FLOAT16_STEPS = "the tolerance is one ulp of float16, and the expected values were rounded at other steps"
INVERSE_DFT = "the expected values hold a float32 FFT's error of 1.9e-7 where the answer is 0; the tolerance is 1e-7"
KNOWN_FAILURES = {
    "test_affine_grid_3d_align_corners_expanded": "an If on data has a scalar in one branch and a vector in the other",
    "test_attention_4d_causal_fp16": FLOAT16_STEPS,
    "test_attention_4d_causal_fp16_expanded": FLOAT16_STEPS,
    "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True": (
        "it counts taps beyond the padding in the divisor, which isobit, like PyTorch, does not"
    ),
    "test_dft_inverse": INVERSE_DFT,
    "test_dft_inverse_opset19": INVERSE_DFT,
}
if tuple(map(int, onnx.__version__.split(".")[:2])) < (1, 24):
    KNOWN_FAILURES |= dict.fromkeys(
        [
            "test_maxunpool_export_with_output_shape",
            "test_resize_downsample_scales_cubic_align_corners",
            "test_resize_downsample_scales_linear_align_corners",
        ],
        "onnx 1.24 expects other values, and isobit gives those",
    )

TYPES = {
    getattr(TensorProto, name)
    for name in ["FLOAT", "FLOAT16", "BFLOAT16", "DOUBLE", "BOOL"]
    + [f"{sign}INT{bits}" for sign in ("", "U") for bits in (8, 16, 32, 64)]
}
REFUSED_OPERATORS = re.compile(r"TfIdfVectorizer|ImageDecoder")
# These expect the numbers of NumPy's generator, so only their types and shapes count.
RANDOM = re.compile(r"test_(bernoulli|training_dropout(?!_zero_ratio)).*")


def model_of(case):
    """Older releases ship files, and newer ones generate the cases."""
    return case.model or onnx.load(Path(case.model_dir) / "model.onnx")


def data_of(case):
    def array(value):
        return numpy_helper.to_array(value) if isinstance(value, TensorProto) else np.asarray(value)

    def files(folder, role):
        count = len(list(folder.glob(f"{role}_*.pb")))
        return [onnx.load_tensor(folder / f"{role}_{i}.pb") for i in range(count)]

    sets = case.data_sets or [(files(d, "input"), files(d, "output")) for d in Path(case.model_dir).glob("test_data*")]
    assert sets
    return [([array(x) for x in inputs], [array(y) for y in outputs]) for inputs, outputs in sets]


def is_in_scope(case):
    graph = model_of(case).graph
    return (
        all(info.type.tensor_type.elem_type in TYPES for info in [*graph.input, *graph.output])
        and not any(node.domain.endswith((".ml", ".training")) for node in graph.node)
        and not any(REFUSED_OPERATORS.fullmatch(node.op_type) for node in graph.node)
    )


with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    CASES = {case.name: case for case in load_model_tests(kind="node")}
IN_SCOPE = sorted(name for name, case in CASES.items() if is_in_scope(case))


def with_known_failure(name):
    reason = KNOWN_FAILURES.get(name)
    return pytest.param(name, marks=[pytest.mark.xfail(reason=reason)] if reason else [])


def test_enough_cases_were_found_and_99_percent_must_pass():
    assert len(IN_SCOPE) >= 1400
    assert len(KNOWN_FAILURES.keys() & IN_SCOPE) <= len(IN_SCOPE) / 100


@pytest.mark.parametrize("name", [with_known_failure(name) for name in IN_SCOPE])
def test_node(name, target):
    case = CASES[name]
    prepared = onnx_backend.prepare(model_of(case), target.upper(), tune="none")
    for inputs, outputs in data_of(case):
        for actual, expected in zip(prepared.run(inputs), outputs, strict=True):
            assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
            if RANDOM.fullmatch(name):
                continue
            if expected.dtype.kind in "iub":
                np.testing.assert_array_equal(actual, expected)
            else:
                # ONNX's runner allows bfloat16 two ulps.
                rtol = max(case.rtol, 2**-6) if expected.dtype.name == "bfloat16" else case.rtol
                np.testing.assert_allclose(actual.astype(np.float64), expected.astype(np.float64), rtol, case.atol)


def test_every_other_case_is_refused_with_a_reason():
    for name in CASES.keys() - IN_SCOPE:
        with pytest.raises(isobit.Error, match=r"out of scope|not a tensor"):
            onnx_backend.run_model(model_of(CASES[name]), [])
