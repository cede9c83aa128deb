"""The moves of a random graph that make attention, recurrent layers, loops and branches."""

import math

import numpy as np

from random_operators import linear, permuted, rounded
from step_graphs import ONE, replaced

LONGEST_ATTENTION, LONGEST_LOOP = 140, 20

# Attention


def _heads(g, x, heads, size):
    """[batch, heads, length, size], from a projection of x."""
    y = linear(g, x, heads * size)
    y = g.close(g.Reshape(y, [0, 0, heads, size]), (*x.shape[:2], heads, size), exact=True)
    return permuted(g, y, [0, 2, 1, 3])


def _operands(g, x):
    """Queries, keys and values. The scores stay small, so that errors are not amplified and masks hide them."""
    if x.shape[-1].roots and g.chance(0.5):  # otherwise the size of the heads may be open
        x = linear(g, x, g.pick(8, 16, 5))
    bounded = rounded(g, "Tanh", x)
    if x.rank > 3 or g.chance(0.2):
        return bounded, bounded, x
    shared, size = g.pick(1, 2), g.pick(8, 8, 16, 32, 64, 5)
    q, k = _heads(g, bounded, shared * g.pick(1, 1, 2), size), _heads(g, bounded, shared, size)
    return q, k, _heads(g, x, shared, size) if g.chance(0.3) else k


def _cache(g, k):
    """Inputs for the keys and values of earlier tokens, of which there may be none."""
    past = g.open_size(g.pick(1, 3, 30, 64), g.pick(0, 1, 7)) if g.chance(0.8) else g.pick(1, 5)
    return [g.new_input(k.dtype, replaced(k.shape, k.rank - 2, past), "past") for _ in range(2)]


def _key_mask(g, keys):
    """As in exports, the mask of a cache and the new tokens has an axis of its own."""
    return g.mask if keys == g.length else g.new_input(bool, (g.batch, keys), "mask")


def _as_bias(g, visible):
    lowest = float(np.finfo(g.dtype).min)
    if g.chance(0.5):
        return g.Mul(g.Sub(1.0, g.cast(visible)), g.pick(lowest, -1e4))
    return g.Where(visible, 0.0, g.pick(lowest, -math.inf))


def _distances(g, q, k, axis):
    """How far each key lies ahead of each query. The queries are the last of the keys."""
    queries = g.Add(g.positions(q, axis), g.Sub(g.count(k, axis), g.count(q, axis)))
    return g.Sub(g.positions(k, axis), g.Unsqueeze(queries, [1]))


def _scores(g, q, keys, size):
    form = g.pick("multiply", "divide", "from the size", "on both", "on the queries")
    if form == "on both":  # as PyTorch exports its own attention
        root = g.Sqrt(g.Div(1.0, g.Sqrt(g.cast(g.size(q, q.rank - 1)))))
        return g.MatMul(g.Mul(q, root), g.Mul(keys, root))
    if form == "on the queries":
        return g.MatMul(g.Mul(q, size**-0.5), keys)
    if form == "multiply":
        return g.Mul(g.MatMul(q, keys), size**-0.5)
    return g.Div(g.MatMul(q, keys), size**0.5 if form == "divide" else g.Sqrt(g.cast(g.count(q, q.rank - 1))))


def _hide_later_keys(g, scores, q, k, axis):
    if g.chance(0.3):
        shape = g.Concat(g.size(q, axis), g.size(k, axis), axis=0)
        first_hidden = g.Add(g.Sub(g.count(k, axis), g.count(q, axis)), np.int64(1))
        return g.Add(scores, g.Trilu(g.ConstantOfShape(shape, value=g.tensor([-math.inf])), first_hidden))
    visible = g.LessOrEqual(_distances(g, q, k, axis), np.int64(0))
    return g.Where(visible, scores, -math.inf) if g.chance(0.5) else g.Add(scores, _as_bias(g, visible))


def _repeat_heads(g, k, times):
    if times == 1:
        return k
    shape = g.Concat([0, -1], g.Shape(k, start=2), axis=0)
    return g.Reshape(g.Expand(g.Unsqueeze(k, [2]), [1, 1, times, 1, 1]), shape)


def _spelt_attention(g, q, k, v):
    axis, keys, times = q.rank - 2, k.shape[-2], q.shape[1].most // k.shape[1].most if q.rank == 4 else 1
    if g.chance(0.35):
        past_k, past_v = _cache(g, k)
        keys = past_k.shape[axis] + keys
        k, v = g.Concat(past_k, k, axis=axis), g.Concat(past_v, v, axis=axis)
    k, v = _repeat_heads(g, k, times), _repeat_heads(g, v, times)
    scores = _scores(g, q, g.Transpose(k, perm=[*range(axis), axis + 1, axis]), q.shape[-1].most)
    causal, masked = g.chance(0.4), g.chance(0.5)
    if g.chance(0.25):
        scores = g.Sub(scores, g.Mul(g.cast(g.Abs(_distances(g, q, k, axis))), 0.037))
    elif g.chance(0.25):
        scores = g.Add(scores, g.Gather(g.weights(7), g.Clip(_distances(g, q, k, axis), np.int64(-3), np.int64(3))))
    if causal:
        scores = _hide_later_keys(g, scores, q, k, axis)
    if masked:
        visible = g.mask_along(q.rank, q.rank - 1, _key_mask(g, keys))
        scores = g.Where(visible, scores, -math.inf) if g.chance(0.3) else g.Add(scores, _as_bias(g, visible))
    weights = g.Softmax(scores, axis=-1)
    if g.chance(0.2):
        weights = g.Where(g.IsNaN(weights), 0.0, weights)
    return g.close(
        g.MatMul(weights, v), q.shape, along=[q.shape[-1]] + [keys] * (not causal and not masked), is_attention=True
    )


def _attention_operator(g, q, k, v):
    cache = _cache(g, k) if g.chance(0.4) else []
    keys, mask, causal = cache[0].shape[2] + k.shape[2] if cache else k.shape[2], "", g.pick(0, 1)
    if g.chance(0.5):
        mask = g.mask_along(4, 3, _key_mask(g, keys))
        mask = mask if g.chance(0.6) else _as_bias(g, mask)
    attributes = g.pick({}, {}, {"scale": 0.11}, {"softcap": 5.0})
    y = g.several(3 if cache else 1, "Attention", q, k, v, mask, *cache, is_causal=causal, **attributes)[0]
    return g.close(y, q.shape, along=[q.shape[-1]] + [keys] * (not causal and not mask), is_attention=True)


def attention(g, x):
    if x.rank not in (3, 4) or x.shape[-2].most > LONGEST_ATTENTION:
        return
    q, k, v = _operands(g, x)
    y = (_attention_operator if q.rank == 4 and g.chance(0.4) else _spelt_attention)(g, q, k, v)
    if y.rank > x.rank:
        y = permuted(g, y, [0, 2, 1, 3])
        g.close(g.Reshape(y, [0, 0, -1]), (*y.shape[:2], y.shape[2] * y.shape[3]), exact=True)


# Recurrent layers


def recurrent(g, x):
    if x.rank != 3 or x.shape[1].most > LONGEST_LOOP:
        return
    operator, gates, states = g.pick(("RNN", 1, 1), ("GRU", 3, 1), ("LSTM", 4, 2))
    direction, size = g.pick("forward", "forward", "reverse", "bidirectional"), g.pick(1, 3, 8, 17)
    count, time, width = 1 + (direction == "bidirectional"), *x.shape[1:]
    weights = [
        g.table(x, [count, gates * size, width], fan_in=width.most),
        g.weights(count, gates * size, size, fan_in=16 * size),  # small, so that errors die away
        g.weights(count, 2 * gates * size, fan_in=4) if g.chance(0.7) else "",
    ]
    lengths = g.ReduceSum(g.cast(_key_mask(g, time), np.int32), [1], keepdims=0) if g.chance(0.5) else ""
    start = ""
    if g.chance(0.3):
        start = g.ConstantOfShape(g.Concat([count], g.size(x, 0), [size], axis=0), value=g.tensor([0.5]))
    attributes = {"linear_before_reset": g.pick(0, 1)} if operator == "GRU" else {}
    attributes |= {"hidden_size": size, "direction": direction}
    outputs = g.several(1 + states, operator, g.Transpose(x, perm=[1, 0, 2]), *weights, lengths, start, **attributes)
    if g.chance(0.6):
        y = g.Reshape(g.Transpose(outputs[0], perm=[2, 0, 1, 3]), [0, 0, -1])
        g.close(y, (g.batch, time, count * size), along=[width] + [time] * (not lengths and direction != "forward"))
    else:
        y = g.Transpose(g.pick(*outputs[1:]), perm=[1, 0, 2])
        g.close(y, (g.batch, count, size), along=[width] + [time] * (not lengths))


# Loops and branches


def _body(g, x):
    """A function that keeps x's shape and amplifies no error, and the sizes that it mixes.

    What it reads besides its argument is made here, outside the subgraph.
    """
    last, form = x.shape[-1], g.pick("product", "product", "bias", "softmax", "norm", "decay", "scale")
    if form == "product" and last.most < 70:
        weights, bias = g.table(x, [last, last], fan_in=4 * last.most), g.table(x, [last])
        return lambda v: g.Tanh(g.Add(g.MatMul(v, weights), bias)), [last]
    if form == "bias":
        bias = g.Mul(g.cast(g.positions(x, x.rank - 1)), 0.037)
        return lambda v: g.Add(g.Mul(v, 0.3), bias), []
    if form == "softmax":
        return lambda v: g.Softmax(v, axis=-1), [last]
    if form == "norm":
        scale = g.table(x, [last], fan_in=9)
        return lambda v: g.LayerNormalization(v, scale, epsilon=1.0), [last]
    if form == "scale":
        return lambda v: g.Div(v, g.Sqrt(g.cast(g.count(v, x.rank - 1)))), [last]
    return lambda v: g.Add(g.Mul(v, 0.3), x), []


def _turns(g, x):
    """A trip count of at least 1, and its size."""
    size = x.shape[axis := g.axis(x)]
    if size.most <= LONGEST_LOOP // 2 and g.chance(0.6):
        return g.count(x, axis), size
    turns = g.pick(1, 2, 3)
    return np.int64(turns), ONE * turns


def _close_stack(g, stack, x, turns, along):
    y = g.Transpose(stack, perm=[1, 0, *range(2, x.rank + 1)])
    g.close(y, (g.batch, turns, *x.shape[1:]), along=along)


def counted_loop(g, x):
    (function, along), (count, turns) = _body(g, x), _turns(g, x)
    form = g.pick("state", "stack", "sequence", "growing") if x.rank < 5 else "state"
    if form == "state":
        body = g.subgraph(lambda i, go, v: [go, g.Add(function(v), g.Mul(g.cast(i), 0.125))], 3)
        g.close(g.Loop(g.pick(count, count, np.int64(0)), "", x, body=body), x.shape, along=[*along, turns])
    elif form == "stack":
        body = g.subgraph(lambda _, go, v: [go, y := function(v), y], 3)
        _close_stack(g, g.several(2, "Loop", count, np.array(True), x, body=body)[1], x, turns, along)
    elif form == "sequence":
        body = g.subgraph(lambda _, go, v, earlier: [go, y := function(v), g.SequenceInsert(earlier, y)], 4)
        empty = g.SequenceEmpty(dtype=g.tensor([0.0]).data_type)
        collected = g.several(2, "Loop", count, np.array(True), x, empty, body=body)[1]
        _close_stack(g, g.ConcatFromSequence(collected, axis=0, new_axis=1), x, turns, along)
    else:
        body = g.subgraph(
            lambda _, go, v, earlier: [go, y := function(v), g.Concat(earlier, g.Unsqueeze(y, [0]), axis=0)], 4
        )
        grown = g.several(2, "Loop", count, "", x, g.Unsqueeze(x, [0]), body=body)[1]
        _close_stack(g, grown, x, turns + 1, along)


def conditional_loop(g, x):
    """Halving is exact, so the reference takes as many turns."""
    function, _ = _body(g, x)

    def turn(_iteration, _go, v, level):
        y, half = function(v), g.Mul(level, 0.5)
        return [g.Greater(half, 0.75), y, half, y]

    level = g.Min(g.ReduceMax(g.Abs(x), keepdims=0), 8.0)
    last, _, stack = g.several(3, "Loop", g.pick("", np.int64(2)), np.array(True), x, level, body=g.subgraph(turn, 4))
    g.close(last if g.chance(0.5) else g.ReduceSum(stack, [0], keepdims=0), x.shape, along=x.shape)


def scan(g, x):
    axis, backwards = g.axis(x), g.pick(0, 1)
    if x.shape[axis].most > LONGEST_LOOP:
        return
    body = g.subgraph(lambda state, row: [y := g.Tanh(g.Add(g.Mul(state, 0.3), row)), y], 2)
    attributes = {"scan_input_axes": [axis], "scan_output_axes": [axis], "scan_input_directions": [backwards]}
    y = g.several(2, "Scan", g.Gather(x, np.int64(0), axis=axis), x, body=body, num_scan_inputs=1, **attributes)[1]
    g.close(y, x.shape, along=[x.shape[axis]] * backwards)


def branch(g, x):
    (first, along), (second, more) = _body(g, x), _body(g, x)
    axis = g.random.randrange(x.rank)
    if g.chance(0.6):
        condition = g.node(g.pick("Equal", "Greater"), g.count(x, axis), np.int64(g.pick(1, x.shape[axis].least)))
        along = [*along, *more, x.shape[axis]]
    else:
        condition, along = g.Greater(g.ReduceMax(x, keepdims=0), g.pick(0.5, 3.0)), x.shape
    then, otherwise = g.subgraph(lambda: [first(x)]), g.subgraph(lambda: [second(x) if g.chance(0.7) else x])
    g.close(g.If(condition, then_branch=then, else_branch=otherwise), x.shape, along=along)
