"""Requests that share a run get the bits that they get alone."""

import numpy as np
import pytest

import graphs
import isobit
from benchmarks import seeded
from bits import assert_same_bits
from dumps import parse
from isobit import _core
from isobit._serve.batching import Batcher
from isobit._serve.json_arrays import arrays_from_json
from isobit._serve.padding import Padding


def requests_of(*shapes):
    return [{"x": seeded.normal(f"request/{index}", shape)} for index, shape in enumerate(shapes)]


def run(batcher, requests):
    """As the queue does, if they all wait together."""
    kinds, answers = {}, {}
    for index, request in enumerate(requests):
        kinds.setdefault(batcher.kind(request) or index, []).append(index)
    for indices in kinds.values():
        answers.update(zip(indices, batcher.run([requests[index] for index in indices]), strict=True))
    return [answers[index] for index in range(len(requests))]


def assert_answers_as_alone(batcher, engine, requests):
    for request, answer in zip(requests, run(batcher, requests), strict=True):
        assert_same_bits(answer, engine.run(request))


def engine_of(formula, shape=("batch", 8)):
    g = graphs.Graph()
    return isobit.build(g.model(y=formula(g, g.input("x", list(shape)))), target="cpu")


def test_requests_of_one_shape_share_a_run(target):
    engine = isobit.build(graphs.dense(("batch", "length", 8)), target=target, precision="fp16", tune="none")
    batcher = Batcher(engine)
    assert_answers_as_alone(batcher, engine, requests_of((1, 2, 8), (3, 5, 8), (2, 2, 8), (0, 2, 8), (1, 5, 8)))
    assert batcher.largest_batch == 3


def test_a_batch_beyond_the_profile_is_split():
    engine = isobit.build(graphs.dense(), target="cpu", shapes={"x": ((1, 8), (1, 8), (4, 8))})
    batcher = Batcher(engine)
    assert_answers_as_alone(batcher, engine, requests_of(*[(1, 8)] * 16))
    assert batcher.largest_batch == 4


def test_bad_requests_do_not_disturb_the_others():
    engine = isobit.build(graphs.dense(), target="cpu")
    good = requests_of((1, 8), (2, 8))
    bad = [*requests_of((1, 7), (1, 7)), {"x": np.ones((1, 8))}, {"x": np.float32(1)}, {"z": good[0]["x"]}, {}, None]
    first, *errors, last = run(Batcher(engine), [good[0], *bad, good[1]])
    assert all(isinstance(error, isobit.Error) for error in errors)
    assert_same_bits(first, engine.run(good[0]))
    assert_same_bits(last, engine.run(good[1]))


COMBINING = {
    "running sum": lambda g, x: g.CumSum(x, np.int64(0)),
    "largest of the batch": lambda g, x: g.Div(x, g.Max(g.ReduceMax(x), 100.0)),
    "softmax": lambda g, x: g.Softmax(x, axis=0),
    "merged axes": lambda g, x: g.Reshape(g.CumSum(g.Reshape(x, [-1]), np.int64(0)), [-1, 8]),
    "sort": lambda g, x: g.Cast(g.ArgMax(g.Add(x, g.ReduceMin(x, axes=[0])), axis=1), to=1),
    "product over samples": lambda g, x: g.MatMul(x, g.MatMul(g.Transpose(x), x)),
    "pairs of samples": lambda g, x: g.ReduceMax(g.MatMul(x, g.Transpose(x)), axes=[1]),
    "random": lambda g, x: g.Add(x, g.RandomUniformLike(x)),
}
REARRANGING = {
    "reversed": lambda g, x: g.Slice(x, [-1], [-(2**62)], [0], [-1]),
    "scrambled": lambda g, x: g.Reshape(g.Transpose(x), [-1, 8]),
    "first sample": lambda g, x: g.Add(x, g.Gather(x, [0])),
    "number of samples": lambda g, x: g.Mul(x, g.Cast(g.Gather(g.Shape(x), [0]), to=1)),
    "doubled": lambda g, x: g.Concat(x, x, axis=0),
    "scrambled constant": lambda g, x: g.Add(x, g.Reshape(g.Transpose(g.Expand(g.weights(8), g.Shape(x))), [-1, 8])),
}


@pytest.mark.parametrize("name", COMBINING)
def test_a_model_that_combines_samples_is_known_before_any_request(name):
    engine = engine_of(COMBINING[name])
    with pytest.warns(UserWarning, match="mixes the samples"):
        batcher = Batcher(engine)
    assert_answers_as_alone(batcher, engine, requests_of((1, 8), (1, 8), (2, 8)))
    assert batcher.largest_batch == 1


@pytest.mark.parametrize("name", REARRANGING)
def test_a_model_whose_samples_cannot_be_followed_runs_alone(name):
    with pytest.warns(UserWarning, match="cannot be followed through.*--trust-batching"):
        assert not Batcher(engine_of(REARRANGING[name])).joins


@pytest.mark.parametrize(
    ("lookup", "verdict"),
    [
        ("at = Unsqueeze(own, one) both = Concat <axis = 1> (at, n) y = GatherND(h, both)", "apart"),
        ("at = Unsqueeze(own, one) both = Concat <axis = 1> (n, at) y = GatherND(h, both)", "undecided"),
        ("first = Mul(own, three) at = Add(first, two) y = Gather(rows, at)", "apart"),
        ("first = Mul(own, three) at = Add(first, three) y = Gather(rows, at)", "undecided"),
        ("first = Mul(own, two) y = Gather(rows, first)", "undecided"),
        ("first = Mul(own, three) last = Squeeze(n, one) at = Add(first, last) y = Gather(rows, at)", "undecided"),
    ],
)
def test_a_lookup_is_followed_only_if_it_stays_in_its_sample(lookup, verdict):
    body = "shape = Shape(h) count = Gather(shape, zero) own = Range(zero, count, unit) rows = Reshape(h, merged) "
    numbers = {"zero": 0, "unit": 1, "two": 2, "three": 3, "one": [1], "merged": [-1, 2]}
    model = parse(
        "(float[batch,3,2] h, int64[batch,1] n) => (y)", body + lookup, **{k: np.array(x) for k, x in numbers.items()}
    )
    assert _core.find_mixing(isobit.build(model, target="cpu")._engine)[0] == verdict


@pytest.mark.parametrize("name", REARRANGING)
def test_a_trusted_model_that_moves_samples_is_found_by_its_answers(name):
    engine = engine_of(REARRANGING[name])
    batcher = Batcher(engine, trust_batching=True)
    with pytest.warns(UserWarning, match="mixes the samples"):
        assert_answers_as_alone(batcher, engine, requests_of((1, 8), (1, 8), (2, 8)))


def test_empty_requests_do_not_show_that_samples_stay_apart():
    engine = engine_of(REARRANGING["reversed"])
    batcher = Batcher(engine, trust_batching=True)
    for request in requests_of(*[(1, 8)] * 10):
        assert_answers_as_alone(batcher, engine, [request, *requests_of((0, 8))])
    with pytest.warns(UserWarning, match="mixes the samples"):
        assert_answers_as_alone(batcher, engine, requests_of((1, 8), (1, 8)))


@pytest.mark.parametrize("precision", ["model", "fp16"])
@pytest.mark.parametrize("model", [graphs.convnet, graphs.encoder, graphs.dense])
def test_usual_models_are_proved_to_keep_samples_apart(model, precision):
    assert _core.find_mixing(isobit.build(model(), target="cpu", precision=precision)._engine) == ("apart", "")


def test_samples_are_followed_past_quantised_weights():
    engine = isobit.build(graphs.encoder(), target="cpu", precision="fp16", quantize="int8")
    assert _core.find_mixing(engine._engine) == ("apart", "")


def test_samples_are_followed_through_merged_axes():
    def heads(g, x):
        merged = g.Relu(g.Reshape(g.Transpose(x, perm=[1, 0, 2]), [-1, 4]))
        return g.Transpose(g.Reshape(g.Softmax(merged), [3, -1, 8]), perm=[1, 0, 2])

    assert _core.find_mixing(engine_of(heads, ("batch", 3, 8))._engine)[0] == "apart"


def texts(*lengths):
    return [{"x": seeded.normal(f"text/{n}", (1, n, 64)), "mask": np.ones((1, n), np.int64)} for n in lengths]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("precision", "axis"), [("model", 1), ("fp16", "length")])
def test_texts_of_different_lengths_share_a_run(target, precision, axis):
    engine = isobit.build(graphs.encoder(), target=target, precision=precision, tune="none")
    batcher = Batcher(engine, Padding(engine, "mask", axis))
    for _ in range(2):
        assert_answers_as_alone(batcher, engine, texts(*range(1, 13), 32, 33, 64, 100))
    assert batcher.largest_batch == 13


def test_a_text_that_sees_no_token_is_not_padded():
    engine = isobit.build(graphs.encoder(), target="cpu")
    batcher, requests = Batcher(engine, Padding(engine, "mask", 1)), texts(3, 9)
    assert_answers_as_alone(batcher, engine, texts(*range(1, 13)))
    requests[0]["mask"][:] = 0
    assert_answers_as_alone(batcher, engine, requests)


def test_a_model_that_ignores_its_mask_is_not_padded():
    g = graphs.Graph()
    g.input("mask", ["batch", "length"], np.int64)
    engine = isobit.build(g.model(y=g.ReduceMean(g.input("x", ["batch", "length", 64]), axes=[1])), target="cpu")
    batcher = Batcher(engine, Padding(engine, "mask", 1))
    with pytest.warns(UserWarning, match="only equal lengths"):
        assert_answers_as_alone(batcher, engine, texts(2, 3))
    assert_answers_as_alone(batcher, engine, texts(2, 3, 3, 3))
    assert batcher.largest_batch == 3


@pytest.mark.parametrize(("mask", "axis"), [("masks", 1), ("mask", 0), ("mask", 2), ("mask", "time"), ("x", 2)])
def test_padding_needs_an_open_axis_of_an_input(mask, axis):
    with pytest.raises(isobit.Error, match="name one"):
        Padding(isobit.build(graphs.encoder(), target="cpu"), mask, axis)


@pytest.mark.filterwarnings("error")
def test_a_request_below_the_profile_fails_in_any_company():
    engine = isobit.build(graphs.dense(), target="cpu", shapes={"x": ((2, 8), (2, 8), (16, 8))})
    batcher = Batcher(engine)
    for _ in range(2):
        short, *others = run(batcher, requests_of((1, 8), (2, 8), (3, 8)))
        assert [isinstance(answer, isobit.Error) for answer in (short, *others)] == [True, False, False]
    assert_answers_as_alone(batcher, engine, requests_of(*[(2, 8)] * 8))
    assert batcher.largest_batch == 8


def from_json(text, dtype):
    return arrays_from_json(f'{{"x": {text}}}'.encode(), [isobit.TensorInfo("x", np.dtype(dtype).name, (-1,))])["x"]


@pytest.mark.parametrize(
    ("text", "dtype", "expected"),
    [
        ("[9223372036854775809, 1]", np.uint64, [2**63 + 1, 1]),
        ("[[9007199254740993], [1.0], [-0]]", np.int64, [[2**53 + 1], [1], [0]]),
        ("[-0, 100000000000000000000, 1.5, -Infinity]", np.float32, [-0.0, 1e20, 1.5, -np.inf]),
        ("[true, 0]", bool, [True, False]),
        ("[[], []]", np.int32, [[], []]),
        ("3", np.float16, 3),
    ],
)
def test_json_keeps_every_number(text, dtype, expected):
    assert_same_bits(from_json(text, dtype), np.array(expected, dtype))


@pytest.mark.parametrize("text", ["[1.5]", "[256]", "[-1]", "[NaN]", "[Infinity]", '["1"]', "[null]", "[[1], []]", "["])
def test_json_that_does_not_fit_is_refused(text):
    with pytest.raises(isobit.Error, match="send"):
        from_json(text, np.uint8)


def test_an_engine_of_a_fixed_batch_size_says_that_it_cannot_batch():
    engine = isobit.build(graphs.dense((1, 8)), target="cpu")
    with pytest.warns(UserWarning, match="each request runs alone"):
        assert_answers_as_alone(Batcher(engine), engine, requests_of((1, 8), (1, 8)))
