"""The moves of a random graph that are single operators or short patterns. Each takes a StepGraph and a tensor."""

import math

import numpy as np

from step_graphs import ONE, SIZES, as_size, derived, product, replaced

FLOATS = (np.dtype(np.float32), np.dtype(np.float16))
CASTS = (*FLOATS, *map(np.dtype, ("float64", "int8", "uint8", "int32", "int64", "bool")))
END = 2**63 - 1


def exactly(g, operator, x, *others, **attributes):
    return g.close(g.node(operator, x, *others, **attributes), x.shape, x.dtype, exact=True)


def rounded(g, operator, x, *others, **attributes):
    return g.close(g.node(operator, x, *others, **attributes), x.shape)


# Types and views


def cast(g, x):
    for dtype in [*g.random.choices(CASTS, k=g.random.randint(0, 2)), g.pick(*FLOATS, np.int64)]:
        x = g.close(g.cast(x, dtype), x.shape, dtype, exact=True)


def large_integers(g, x):
    """These need more digits than a float has."""
    x = exactly(g, "Add", exactly(g, "Mod", x, np.int64(1000)), np.int64(2**53 + 1))
    exactly(g, "Mod", exactly(g, "Div", x, np.int64(g.pick(1, 3, -7))), np.int64(11))


def permuted(g, x, order):
    return g.close(g.Transpose(x, perm=order), [x.shape[axis] for axis in order], exact=True)


def transpose(g, x):
    return permuted(g, x, [0, *g.random.sample(range(1, x.rank), x.rank - 1)])


def reshape(g, x):
    """The fixed sizes are dealt out anew, and the open ones become one."""
    rest, shape = math.prod(size.most for size in x.shape[1:] if not size.roots), []
    for _ in range(g.random.randint(0, 3)):
        shape.append(g.random.choice([size for size in range(1, 70) if rest % size == 0]))
        rest //= shape[-1]
    open_axes = [axis for axis in range(1, x.rank) if x.shape[axis].roots]
    last = [-1] if open_axes else [rest]
    if open_axes and g.chance(0.5):
        last = g.constant([rest])
        for axis in open_axes:
            last = g.Mul(last, g.size(x, axis))
    sizes = (g.batch, *shape, product(x.shape[axis] for axis in open_axes) * rest)
    g.close(g.Reshape(x, g.Concat([0, *shape], last, axis=0)), sizes, along=x.shape[1:], exact=True)


def slice_axis(g, x):
    axis = g.axis(x)
    size, step = x.shape[axis], g.pick(1, 1, 2, 3, -1, -2)
    start = g.random.randrange(-size.least, size.least)
    end = -END if step < 0 else END if start < 0 else g.pick(END, g.random.randint(start + 1, size.most + 1))
    count = derived(lambda n: len(range(n)[start:end:step]), size)
    y = g.Slice(x, [start], [end], [axis], [step])
    g.close(y, replaced(x.shape, axis, count), along=[size], exact=True)


def same_view(g, x):
    """A view that changes nothing, which is plain to see only where the sizes are known."""
    axis, other = g.axis(x), g.partner(x)
    y = g.pick(
        lambda: g.Expand(x, g.Shape(other)),
        lambda: g.Slice(x, [0], [x.shape[axis].most], [axis]),
        lambda: g.Reshape(g.Flatten(x), g.Max(g.Shape(x), g.Shape(other))),
    )()
    return g.close(y, x.shape, exact=True)


def concat(g, x):
    axis = g.axis(x)
    fits = [t for t in g.tensors if t.rank == x.rank and t.dtype == x.dtype]
    fits = [t for t in fits if replaced(t.shape, axis) == replaced(x.shape, axis)]
    parts = [x, *g.random.choices(fits, k=g.random.randint(1, 2))]
    g.random.shuffle(parts)
    sizes = [part.shape[axis] for part in parts]
    g.close(g.Concat(*parts, axis=axis), replaced(x.shape, axis, sum(sizes, as_size(0))), along=sizes, exact=True)


def gather(g, x):
    axis = g.axis(x)
    size = x.shape[axis]
    indices = g.random.choices(range(-size.least, size.least), k=g.random.randint(1, 5))
    g.close(g.Gather(x, indices, axis=axis), replaced(x.shape, axis, len(indices)), along=[size], exact=True)


def expand(g, x):
    repeats = [1, *(g.pick(1, 3, 8) if size == ONE else 1 for size in x.shape[1:])]
    g.close(g.Expand(x, repeats), [size * n for size, n in zip(x.shape, repeats, strict=True)], exact=True)


def padded_by(g, x, before, after, fill, mode="constant"):
    shape = [size + (a + b) for size, a, b in zip(x.shape, before, after, strict=True)]
    along = [size for size, a in zip(x.shape, before, strict=True) if a] + list(x.shape[1:]) * any(after)
    return g.close(g.Pad(x, before + after, fill, mode=mode), shape, along=along, exact=True)


def pad(g, x):
    mode = g.pick("constant", "constant", "edge", "reflect")
    before = [0, *(g.random.randint(0, min(2, size.least - (mode == "reflect"))) for size in x.shape[1:])]
    padded_by(g, x, before, [g.random.randint(0, n) for n in before], g.pick(0.0, -1.5), mode)


# Element by element


def clamp(g, x):
    limits = g.pick((0.0, 6.0), (-1.0, 1.0), (0.25, 0.5), (-3.0, -0.5))
    return exactly(g, "Clip", x, *limits) if g.chance(0.6) else exactly(g, "Relu", x)


def unary(g, x):
    choice = g.pick("Neg", "Abs", "Floor", "Round", "Sign", "Tanh", "Sigmoid", "Erf", "gelu", "silu", "exp", "clamp")
    if choice == "gelu":
        g.close(g.gelu(x), x.shape, is_gated=True)
    elif choice == "silu":
        g.close(g.Mul(x, g.Sigmoid(x)), x.shape, is_gated=True)
    elif choice == "exp":
        rounded(g, "Exp", clamp(g, exactly(g, "Min", x, 3.0)))
    elif choice == "clamp":
        clamp(g, x)
    else:
        (rounded if choice in ("Tanh", "Sigmoid", "Erf") else exactly)(g, choice, x)


def binary(g, x):
    operator = g.pick("Add", "Add", "Sub", "Mul", "Div", "Max", "Min")
    if operator == "Div":
        rounded(g, "Div", x, rounded(g, "Add", exactly(g, "Abs", g.partner(x)), 0.5))
    elif g.chance(0.4):
        sizes = g.broadcastable(x)[g.random.randrange(x.rank) :]
        rounded(g, operator, x, g.table(x, sizes) if g.chance(0.5) else g.pick(0.0, -0.0, 1.0))
    else:
        operands = g.random.sample([x, g.partner(x)], 2)
        gates = [{*step.operands, step.result} for step in g.steps if step.nodes[-1].op_type == "Sigmoid"]
        is_silu = operator == "Mul" and set(operands) in gates
        g.close(g.node(operator, *operands), x.shape, exact=operator in ("Max", "Min"), is_gated=is_silu)


def twins(g, x):
    """Two nodes that differ in an attribute alone."""
    operator, attribute, values = g.pick(
        ("LeakyRelu", "alpha", (0.1, 0.2)), ("HardSigmoid", "beta", (0.5, 0.25)), ("Softmax", "axis", (1, -1))
    )
    along = x.shape[1:] if operator == "Softmax" else ()
    rounded(g, "Sub", *[g.close(g.node(operator, x, **{attribute: v}), x.shape, along=along) for v in values])


def select(g, x):
    operator, other = g.pick("Less", "GreaterOrEqual", "Equal"), g.partner(x)
    condition = g.close(g.node(operator, x, other), x.shape, bool, exact=True)
    g.close(g.Where(condition, *g.random.sample([x, g.partner(x)], 2)), x.shape, exact=True)


def epilogue(g, y):
    for _ in range(g.random.randint(0, 3)):
        g.pick(clamp, binary, unary)(g, y)
        y = g.steps[-1].result


# Values that are computed from sizes


def scale_by_size(g, x):
    axis = g.axis(x)
    size = g.cast(g.pick(g.size, g.count)(x, axis))
    y = g.pick(
        lambda: g.Div(x, size),
        lambda: g.Div(x, g.Sqrt(size)),
        lambda: g.Mul(x, g.Div(1.0, g.Sqrt(size))),
        lambda: g.Mul(x, g.Pow(size, -0.5)),
        lambda: g.Add(x, g.Log(size)),
        lambda: g.Pow(g.Tanh(x), g.cast(g.Min(g.count(x, axis), np.int64(g.pick(1, 2, 3, 4))))),
    )()
    g.close(y, x.shape, along=[x.shape[axis]])


def position_bias(g, x):
    axis = g.axis(x)
    form = g.pick("slope", "fraction", "wave", "lookup", "float range")
    if form == "float range":
        end = g.Mul(g.cast(g.count(x, axis), np.float32), np.float32(0.25))
        bias = g.cast(g.Range(np.float32(0), end, np.float32(0.25)))
    elif form == "lookup":
        bias = g.Gather(g.weights(5), g.Min(g.positions(x, axis), np.int64(4)))
    else:
        bias = g.cast(g.positions(x, axis))
        bias = g.Div(bias, g.cast(g.count(x, axis))) if form == "fraction" else g.Mul(bias, 0.037)
        bias = g.Sin(bias) if form == "wave" else bias
    bias = g.Reshape(bias, [-1] + [1] * (x.rank - 1 - axis))
    g.close(g.node(g.pick("Add", "Mul"), x, bias), x.shape, along=[x.shape[axis]] * (form == "fraction"))


def rotary_angles(g, x):
    """A product of one term gives each position's angles."""
    if x.rank > 2:
        positions = g.Unsqueeze(g.cast(g.positions(x, x.rank - 2)), [1])
        angles = g.MatMul(positions, g.table(x, [1, x.shape[-1]], fan_in=x.shape[-2].most ** 2))
        g.close(g.Mul(x, g.Cos(angles)), x.shape)


def constant_of_shape(g, x):
    value = g.pick(0.0, 1.0, 0.3, 2.0)
    filled = g.ConstantOfShape(g.Shape(x, start=g.random.randrange(x.rank)), value=g.tensor([value]))
    g.close(g.node(g.pick("Add", "Mul", "Max", "Pow") if value == 2 else g.pick("Add", "Mul"), x, filled), x.shape)


# Along axes


def reduced(x, axes, keep):
    return [ONE if axis in axes else size for axis, size in enumerate(x.shape) if keep or axis not in axes]


def reduce(g, x):
    axes = g.axes(x)
    operator = g.pick("Sum", "Sum", "Mean", "Max", "Min", "L2", "ArgMax")
    keep = int(len(axes) == x.rank - 1 or g.chance(0.6))
    if operator == "ArgMax":
        y = g.ArgMax(x, axis=axes[0], keepdims=keep)
        g.close(y, reduced(x, axes[:1], keep), np.int64, along=[x.shape[axes[0]]], exact=True)
        return
    hidden, along = g.hide_padding(x, axes, {"Max": -math.inf, "Min": math.inf}.get(operator, 0.0))
    along = [x.shape[axis] for axis in axes] if operator == "Mean" else along
    y = g.node(f"Reduce{operator}", hidden, axes, keepdims=keep)
    g.close(y, reduced(x, axes, keep), along=along, exact=operator in ("Max", "Min"))


def cumulative_sum(g, x):
    axis, reverse = g.axis(x), g.pick(0, 1)
    hidden, along = g.hide_padding(x, [axis] * reverse)
    g.close(g.CumSum(hidden, np.int64(axis), exclusive=g.pick(0, 1), reverse=reverse), x.shape, along=along)


def softmax(g, x):
    axis = g.axis(x)
    hidden, along = g.hide_padding(x, [axis], -math.inf)
    if g.chance(0.3):
        powers = g.Exp(g.Sub(hidden, g.ReduceMax(hidden, [axis])))
        g.close(g.Div(powers, g.ReduceSum(powers, [axis])), x.shape, along=along)
    else:
        g.close(g.Softmax(hidden, axis=axis), x.shape, along=along)


def normalise(g, x):
    """Like layer norm, but over any axes and with a scale that broadcasts in any way."""
    form, axes, epsilon = g.pick("layer", "layer", "rms", "operator", "operator"), g.axes(x), 0.125
    axes = list(range(axes[0], x.rank)) if form == "operator" else g.pick([x.rank - 1], axes)
    by_sum = len(axes) == 1 and g.chance(0.3)

    def mean(v):
        return g.Div(g.ReduceSum(v, axes), g.cast(g.count(x, axes[0]))) if by_sum else g.ReduceMean(v, axes)

    if form == "operator":
        operator = g.pick("LayerNormalization", "LayerNormalization", "RMSNormalization")
        y = g.node(operator, x, g.table(x, x.shape[axes[0] :]), axis=axes[0], epsilon=epsilon)
    else:
        centred = x if form == "rms" else g.Sub(x, mean(x))
        deviation = g.Sqrt(g.Add(mean(g.Pow(centred, 2.0) if g.chance(0.7) else g.Mul(centred, centred)), epsilon))
        unit = g.Div(centred, deviation) if g.chance(0.7) else g.Mul(centred, g.Reciprocal(deviation))
        y = g.Add(g.Mul(unit, g.table(x, g.broadcastable(x))), g.table(x, g.broadcastable(x)))
    g.close(y, x.shape, along=[x.shape[axis] for axis in axes])


# Products


def linear(g, x, columns):
    hidden, along = g.hide_padding(x, [x.rank - 1])
    weights = g.table(x, [x.shape[-1], columns], fan_in=x.shape[-1].most)
    return g.close(g.MatMul(hidden, weights), (*x.shape[:-1], columns), along=along)


def matmul(g, x):
    if x.rank > 2 and g.chance(0.4):
        x = transpose(g, x)
    if x.rank > 2 and x.shape[-2].most < 70 and g.chance(0.3):
        other = permuted(g, x, [*range(x.rank - 2), x.rank - 1, x.rank - 2])
        hidden, along = g.hide_padding(x, [x.rank - 1])
        y = g.close(g.MatMul(hidden, other), (*x.shape[:-1], x.shape[-2]), along=along)
    else:
        y = linear(g, x, g.pick(*SIZES))
    epilogue(g, y)


def einsum(g, x):
    labels, axes, other = "bcdefgh"[: x.rank], g.axes(x), g.partner(x)
    other = other if other.shape == x.shape else x
    kept = "".join(label for axis, label in enumerate(labels) if axis not in axes)
    shape = reduced(x, axes, keep=False)
    hidden, along = g.hide_padding(x, axes)
    if len(kept) == 1 or g.chance(0.4):
        columns, summed = g.pick(1, 3, 8), [x.shape[axis] for axis in axes]
        weights = g.table(x, [*summed, columns], fan_in=product(summed).most)
        equation = f"{labels},{''.join(labels[axis] for axis in axes)}z->{kept}z"
        g.close(g.Einsum(hidden, weights, equation=equation), [*shape, columns], along=along)
    elif g.chance(0.8):
        g.close(g.Einsum(hidden, other, equation=f"{labels},{labels}->{kept}"), shape, along=along)
    else:
        g.close(g.Einsum(hidden, equation=f"{labels}->{kept}"), shape, along=along)


# Windows


def window(g, x, most=3):
    """The kernel, the other attributes, and the sizes of the result's spatial axes."""
    space, padding = x.shape[2:], g.pick("NOTSET", "NOTSET", "NOTSET", "SAME_UPPER", "SAME_LOWER", "VALID")
    is_same = padding.startswith("SAME")
    kernel = [g.random.randint(1, most if is_same else min(most, size.least)) for size in space]
    strides = kernel if g.chance(0.3) else g.random.choices((1, 1, 2), k=len(kernel))
    if is_same:
        sizes = [derived(lambda n, s: -(-n // s), size, stride) for size, stride in zip(space, strides, strict=True)]
        return kernel, {"strides": strides, "auto_pad": padding}, sizes
    pads = [g.random.randrange(size) * (padding == "NOTSET") for size in kernel * 2]
    extras = [a + b - k for a, b, k in zip(pads[: len(kernel)], pads[len(kernel) :], kernel, strict=True)]
    sizes = [derived(lambda n, e, s: (n + e) // s + 1, *axis) for axis in zip(space, extras, strides, strict=True)]
    return kernel, {"strides": strides} | ({"pads": pads} if padding == "NOTSET" else {"auto_pad": padding}), sizes


def pad_space(g, x):
    """Padding in a node of its own is not that of a pool: its zeros count."""
    if g.chance(0.7):
        return x
    before, after = ([0, 0, *g.random.choices((0, 1), k=x.rank - 2)] for _ in range(2))
    return padded_by(g, x, before, after, g.pick(0.0, 0.0, 1.0))


def with_fixed_channels(g, x):
    if x.shape[1].least == x.shape[1].most:
        return x
    channels = min(x.shape[1].least, 3)
    return g.close(g.Gather(x, list(range(channels)), axis=1), replaced(x.shape, 1, channels), exact=True)


def conv(g, x):
    x = pad_space(g, with_fixed_channels(g, x))
    channels, (kernel, attributes, sizes) = x.shape[1].most, window(g, x, most=g.pick(3, 4))
    group = g.pick(1, 1, 1, channels, *(n for n in (2, 3) if channels % n == 0))
    outputs = group * g.random.choice((1, 2) if group > 3 else SIZES[:13])
    filters = g.weights(outputs, channels // group, *kernel, fan_in=channels // group * math.prod(kernel))
    bias = [g.weights(outputs)] if g.chance(0.5) else []
    # Automatic padding moves the windows with the size.
    hidden, along = g.hide_padding(x, range(2, x.rank)) if "pads" in attributes else (x, x.shape[2:])
    y = g.close(g.Conv(hidden, filters, *bias, group=group, **attributes), (g.batch, outputs, *sizes), along=along)
    if g.chance(0.4):
        y = g.close(g.batch_norm(y, outputs), y.shape)
    epilogue(g, y)


def conv_transpose(g, x):
    x = with_fixed_channels(g, x)
    channels, outputs, strides = x.shape[1].most, g.pick(1, 3, 8), g.random.choices((1, 2), k=x.rank - 2)
    kernel, padding = [stride + g.pick(0, 1, 2) for stride in strides], g.pick("NOTSET", "SAME_UPPER", "SAME_LOWER")
    sizes = [n * s + (k - s) * (padding == "NOTSET") for n, s, k in zip(x.shape[2:], strides, kernel, strict=True)]
    filters = g.weights(channels, outputs, *kernel, fan_in=channels * math.prod(kernel))
    y = g.ConvTranspose(x, filters, g.weights(outputs), strides=strides, auto_pad=padding)
    g.close(y, (g.batch, outputs, *sizes), along=x.shape[2:])


def pool(g, x):
    x = pad_space(g, x)
    kernel, attributes, sizes = window(g, x)
    shape, choice = (*x.shape[:2], *sizes), g.pick("max", "max", "average", "average", "global")
    if choice == "max":
        g.close(g.MaxPool(x, kernel_shape=kernel, **attributes), shape, along=x.shape[2:], exact=True)
    elif choice == "average":
        y = g.AveragePool(x, kernel_shape=kernel, count_include_pad=g.pick(0, 1), **attributes)
        g.close(y, shape, along=x.shape[2:])
    else:
        g.close(g.GlobalAveragePool(x), reduced(x, range(2, x.rank), keep=True), along=x.shape[2:])


def resize(g, x):
    """To a size that the axis may have already."""
    axis = g.axis(x)
    size, mode = x.shape[axis], g.pick("nearest", "linear", "linear", "cubic")
    alignment = g.pick("half_pixel", "asymmetric", "align_corners", "pytorch_half_pixel")
    attributes = {"axes": [axis], "mode": mode, "coordinate_transformation_mode": alignment}
    attributes |= {"antialias": 1} if mode != "nearest" and g.chance(0.2) else {}
    if g.chance(0.3):
        y, wanted = g.Resize(x, "", np.float32([2]), **attributes), size * 2
    else:
        wanted = g.pick(size.values[0], 2 * size.values[0], 1, 5)
        y = g.Resize(x, "", "", [wanted], **attributes)
    g.close(y, replaced(x.shape, axis, wanted), along=[size], exact=mode == "nearest")
