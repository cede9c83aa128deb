"""What ONNX Runtime's optimiser and its builder of language models write.

An operator for which it has no CPU kernel is compared with the operators that it fuses.
"""

import numpy as np
import onnx
import onnxruntime
import pytest

import isobit
from graphs import convnet
from onnx_text import assert_like_peer, check_matrix, from_peer, model_of, normal
from operator_cases import assert_close

ACTIVATIONS = ["Relu", "Tanh", "Sigmoid", "LeakyRelu <alpha = 0.3>", "HardSigmoid <alpha = 0.1, beta = 0.4>"]


def optimised(model, folder):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath, options.log_severity_level = str(folder / "optimised.onnx"), 4
    onnxruntime.InferenceSession(model.SerializeToString(), options)
    return onnx.load(options.optimized_model_filepath)


@pytest.mark.parametrize("activation", [*ACTIVATIONS, "Softplus", "Elu <alpha = 0.5>", "Selu <gamma = 2.0>", "Clip"])
def test_an_optimised_file(activation, tmp_path, target):
    limits = ", low, high" if activation == "Clip" else ""
    body = f"""c = Conv <pads = [1, 1, 1, 1]> (x, w, b)  a = {activation} (c{limits})
               f = Flatten(a)  g = Gemm <transB = 1> (f, v, b)  y = {activation} (g{limits})"""
    constants = {"low": np.float32(-1), "high": np.float32(2), "w": normal(3, 2, 3, 3), "v": normal(3, 48) / 7}
    model = optimised(model_of("(float[n, 2, 4, 4] x) => (float[n, 3] y)", body, b=normal(3), **constants), tmp_path)
    assert {"FusedConv", "FusedGemm"} & {node.op_type for node in model.graph.node}
    assert_like_peer(model, [{"x": normal(2, 2, 4, 4)}], target)


def test_an_optimised_network(tmp_path, target):
    assert_like_peer(optimised(convnet(), tmp_path), [{"x": normal(2, 3, 33, 31)}], target)


def inputs_of(**shapes):
    """A first size of 2 is open."""
    signature = ", ".join(f"float{list(shape)} {name}".replace("[2,", "[n,") for name, shape in shapes.items())
    return f"({signature}) => (float[] y)", {name: normal(len(name), *shape)[-1] for name, shape in shapes.items()}


WEIGHTS = {
    "b8": normal(8),
    "g8": normal(2, 8)[1],
    "g4": normal(4),
    "w": normal(8, 8, 3, 1) / 5,
    "m": normal(8, 8) / 3,
    "cos": np.cos(normal(9, 4)),
    "sin": np.sin(normal(9, 4)),
    "cos2": np.cos(normal(9, 2)),
    "sin2": np.sin(normal(9, 2)),
    "start": [4],
    "router": normal(8, 4),
    "decays": np.float32([-0.5, -2]),
    "w1": normal(4, 6, 8) / 3,
    "w12": normal(4, 12, 8) / 3,
    "b12": normal(4, 12),
    "w2": normal(4, 8, 6) / 3,
    "taps": normal(3, 1, 4),
    "ones": np.ones(2, np.float32),
    "zeros": np.zeros(2, np.float32),
    "grouped": [0, 2, -1],
    "heads": [0, 0, -1],
    **{f"i{i}": np.int64(i) for i in range(3)},
}
PLACES = "s = Abs(p)  places = Cast <to = 7> (s)  y = com.microsoft."
TOKENS, IMAGE = (2, 3, 8), (2, 3, 5, 8)
EXPERTS = "r = MatMul(x, router)  scores = Flatten <axis = 2> (r)  y = com.microsoft.MoE"
GROUP_NORM = """t = Transpose <perm = [0, 3, 1, 2]> (sum)  size = Shape(t)  r = Reshape(t, grouped)
    n = InstanceNormalization(r, ones, zeros)  back = Reshape(n, size)  u = Transpose <perm = [0, 2, 3, 1]> (back)
    scaled = Mul(u, g8)  z = Add(scaled, b8)  gate = Sigmoid(z)  y = Mul(z, gate)"""
# The fused form, its inputs, and its unfused form if ONNX Runtime needs that.
CASES = {
    "convolution and sum": (
        'y = com.microsoft.FusedConv <activation = "Relu", pads = [1, 0, 1, 0]> (x, w, b8, skip)',
        {"x": (2, 8, 3, 5), "skip": (2, 8, 3, 5)},
        None,
    ),
    "rotary": (f"{PLACES}RotaryEmbedding(x, places, cos, sin)", {"x": (2, 3, 16), "p": (2, 3)}, None),
    "rotary from a start": (
        "y = com.microsoft.RotaryEmbedding <interleaved = 1> (x, start, cos, sin)",
        {"x": IMAGE},
        None,
    ),
    "partly rotary": (
        f"{PLACES}RotaryEmbedding <num_heads = 2, rotary_embedding_dim = 4> (x, places, cos2, sin2)",
        {"x": (2, 3, 16), "p": (2, 3)},
        None,
    ),
    **{
        f"multimodal rotary {layout}": (
            f"{PLACES}MRotaryEmbedding <mrope_section = [2, 1, 1], mrope_layout = {layout}, scale = 1.5>"
            "(x, places, cos, sin)",
            {"x": IMAGE, "p": (3, 2, 5)},
            None,
        )
        for layout in (0, 1)
    },
    "gated norm": (
        "y = com.microsoft.GatedRMSNorm <epsilon = 0.01> (x, g4, gate)",
        {"x": TOKENS, "gate": TOKENS},
        None,
    ),
    "gated sum": ("y = com.microsoft.GatedAdd(x, up, gate)", {"x": TOKENS, "up": TOKENS, "gate": (2, 3, 1)}, None),
    "linear attention": (
        """decay, rate = com.microsoft.LinearAttentionGate(a, ones, decays, up)
        y, state = com.microsoft.LinearAttention <q_num_heads = 2, kv_num_heads = 2> (x, x, x, , decay, rate)""",
        {"x": TOKENS, "a": (2, 3, 2), "up": (2, 3, 2)},
        None,
    ),
    "causal convolution": (
        'y, state = com.microsoft.CausalConvWithState <activation = "silu", ndim = 1> (x, taps)',
        {"x": TOKENS},
        None,
    ),
    "experts": (f'{EXPERTS} <k = 2, activation_type = "silu"> (x, scores, w1, , w2)', {"x": TOKENS}, None),
    "gated experts": (
        f"""{EXPERTS} <k = 2, activation_type = "swiglu", swiglu_fusion = 1, normalize_routing_weights = 1,
        activation_alpha = 1.7, activation_beta = 1.0, swiglu_limit = 1.5> (x, scores, w12, b12, w2)""",
        {"x": TOKENS},
        None,
    ),
    "packed attention": (
        "y = com.microsoft.MultiHeadAttention <num_heads = 4> (x)",
        {"x": (2, 5, 4, 3, 8)},
        " ".join(f"p{i} = Gather <axis = 3> (x, i{i})  r{i} = Reshape(p{i}, heads)" for i in range(3))
        + " y = com.microsoft.MultiHeadAttention <num_heads = 4> (r0, r1, r2)",
    ),
    "group norm": (
        "y = com.microsoft.GroupNorm <groups = 2, activation = 1> (x, g8, b8)",
        {"x": IMAGE},
        f"sum = Identity(x) {GROUP_NORM}",
    ),
    "group norm of a sum": (
        "y = com.microsoft.SkipGroupNorm <groups = 2, activation = 1> (x, g8, b8, skip, g8)",
        {"x": IMAGE, "skip": (2, 1, 1, 8)},
        f"sum = Sum(x, skip, g8) {GROUP_NORM}",
    ),
    "channels last": (
        "f = Transpose <perm = [0, 2, 3, 1]> (w)  y = com.microsoft.NhwcConv <strides = [1, 2]> (x, f, b8)",
        {"x": IMAGE},
        "t = Transpose <perm = [0, 3, 1, 2]> (x)  c = Conv <strides = [1, 2]> (t, w, b8) "
        "y = Transpose <perm = [0, 2, 3, 1]> (c)",
    ),
    "feed forward": (
        "h = com.microsoft.GemmFastGelu(x, m, b8)  s = com.microsoft.BiasAdd(h, g8, x) "
        "y = com.microsoft.BiasSplitGelu(s, b8)",
        {"x": TOKENS},
        """p = MatMul(x, m)  h = com.microsoft.FastGelu(p, b8)  s = Sum(h, g8, x, b8)
        left, right = Split <axis = 2, num_outputs = 2> (s)  g = com.microsoft.Gelu(right)  y = Mul(left, g)""",
    ),
    **{
        f"softmax with a bias {inner}": (
            f"y = com.microsoft.BiasSoftmax <axis = 3, is_inner_broadcast = {inner}> (x, bias)",
            {"x": IMAGE, "bias": (2, 1, 1, 8) if inner else (1, 1, 5, 8)},
            "s = Add(x, bias)  y = Softmax(s)",
        )
        for inner in (0, 1)
    },
}


@pytest.mark.parametrize("name", CASES)
def test_a_fused_operator(name, target):
    fused, shapes, unfused = CASES[name]
    signature, inputs = inputs_of(**shapes)
    model, peer = (model_of(signature, body, **WEIGHTS) for body in (fused, unfused or fused))
    assert_close(isobit.build(model, target=target, tune="none").run(inputs), from_peer(peer, inputs))
    check_matrix(model, [inputs], target)
