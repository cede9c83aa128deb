"""Seeded random PyTorch programs of views and work in place, as Python source, with arguments for a few calls.

Values are small whole numbers, which every type holds and every order of sums gives exactly. Only a result that nothing
else reads may be rounded.
"""

import random
import warnings
from dataclasses import dataclass

import torch
from torch.nn import functional as F  # noqa: N812

LARGEST = 120
OPEN_SIZES = (5, 6, 7)
DTYPES = ["float32"] * 5 + ["float16", "bfloat16", "float64", "int64", "int32", "int8", "uint8", "bool"]
LAYOUTS = ("row-major",) * 4 + ("permuted",) * 3 + ("spaced", "offset", "repeated", "negated")

# a and b are tensors, d and e axes of a, p a permutation of these, i is 0 to 2, j is 1 to 3, k is -2 to 3, t is a type,
# and s is the float argument.
VIEWS = """
    {a}.t(); {a}.mT; {a}.transpose({d}, {e}); {a}.permute({p}); {a}.movedim({d}, {e}); {a}.select({d}, {k}); {a}[{i}:]
    {a}[..., :{j}]; {a}[..., {i}::{j}]; {a}[:, {k}:]; {a}[::2, ..., -1]; {a}.narrow({d}, {i}, {j}); {a}.unsqueeze({d})
    {a}.squeeze({d}); {a}.diagonal({k}, {d}, {e}); {a}.diagonal(); {a}.unfold({d}, {j}, {j} + {i})
    {a}.unfold({d}, 2, 1); {a}.expand({j}, *{a}.shape); {a}.expand(2, *{a}.shape)[1]; {a}.expand_as({b}); {a}.view(-1)
    {a}.detach(); {a}.unflatten({d}, (2, -1)); {a}.chunk(2, {d})[-1]; {a}.split(2, {d})[0]; {a}.unbind({d})[-1]
    {a}.view_as({b}); {a}.tensor_split(2, {d})[1]; {a}.as_strided((2, {j}), ({j}, 1)); torch.einsum('ii->i', {a})
    torch.broadcast_tensors({a}, {b})[0]; F.dropout({a}, training=False); {a}.view(torch.int32)
"""
VIEWS_OR_COPIES = """
    {a}.contiguous(); {a}.transpose({d}, {e}).contiguous(); {a}.reshape(-1); {a}.flatten(); {a}.flatten({d})
    {a}.ravel(); {a}.reshape({a}.shape[-1], -1); {a}.reshape_as({b}); {a}.to(torch.{t}); {a}.float(); {a}.type_as({b})
    {a}.contiguous(memory_format=torch.channels_last); {a}.to(memory_format=torch.contiguous_format)
"""
NEW_TENSORS = """
    {a} + {b}; {a} - {b}; {a} * {b}; {a} * {k}; {a} + {k}; {a} * s; s - {a}; -{a}; {a}.relu(); {a}.abs(); {a}.clone()
    {a}.clone(memory_format=torch.contiguous_format); {a} > {b}; {a} <= s; torch.maximum({a}, {b}); {a} // {j}
    {a} % {j}; torch.where({a} > 0, {a}, {b}); {a}.clamp(-1, {j}); {a}.sum({d}); {a}.amax({d}, True); {a}.cumsum({d})
    {a}.flip({d}); {a}.roll({k}, {d}); torch.cat([{a}, {b}], {d}); torch.stack([{a}, {b}], {d}); {a} @ {b}; {a} @ {a}.mT
    {a}.tril({k}); torch.einsum('...i,...i->...', {a}, {b}); F.pad({a}, ({i}, 1)); {a}.repeat_interleave(2, {d})
    torch.zeros_like({a}); {a}.sort({d}).values; {a} + {a}.shape[{d}]; torch.arange({a}.shape[{d}], device={a}.device)
    {a}.new_ones({a}.shape); torch.diag_embed({a}); {a}.masked_fill({b} > 0, {k})
"""
# c is b, or a copy of b if that shares memory with a: PyTorch leaves open what an overlap gives.
WRITES = """
    {a}.add_({c}); {a}.sub_({c}, alpha=2); {a}.mul_({c}); {a}.copy_({c}); {a}.add_({j}); {a}.mul_({k}); {a}.mul_(s)
    {a}.relu_(); {a}.neg_(); {a}.zero_(); {a}.fill_({k}); {a}.clamp_(max={i}); {a}.masked_fill_({b} > 0, {k})
    {a}.tril_(); {a}.cumsum_({d}); {a}.logical_not_(); F.hardtanh({a}, inplace=True); {a}.fill_diagonal_({k})
    {a}.addcmul_({c}, {c}); torch.add({c}, {k}, out={a}.view_as({c}))
    {a}.index_fill_({d}, torch.tensor([0], device={a}.device), {k}); assign({a}, {k}, {j})
    assign({a}, (..., slice({i}, None, {j})), {k}); assign({a}, {a} < 0, {j}); assign({a}, 0, {c})
    assign({a}, [1, 0], {a}[:2] * 2); {a}.clone().transpose_({d}, {e}); ({a} * 2).unsqueeze_({d})
"""
ROUNDED = (
    "{a}.sigmoid(); {a} / 3; {a}.float().softmax({d}); {a}.float().mean({d}); {a} * {a}.shape[{d}] ** -0.5; {a} / s"
)
# torch.export fixes the sizes that these are applied to, or their remainders.
FIX_SIZES = ("chunk", "fill_diagonal_", "split", "unbind", "unflatten")


def _templates(text):
    return [template.strip() for line in text.splitlines() for template in line.split(";") if template.strip()]


def assign(x, index, value):
    x[index] = value
    return x


@dataclass(frozen=True)
class Port:
    shape: tuple
    """None stands for the open size."""
    dtype: torch.dtype


@dataclass(frozen=True)
class Call:
    seed: int
    size: int
    layouts: tuple
    number: float


def laid_out(values, layout, choices):
    """A tensor of that layout with about these values, and the one that owns its memory."""
    order = list(range(values.dim()))
    if layout == "permuted" or (layout == "spaced" and choices.random() < 0.5):
        order = order[::-1] if values.dim() == 2 else choices.sample(order, len(order))
    owner, back = values.permute(order).contiguous(), sorted(range(len(order)), key=order.__getitem__)
    if layout == "spaced":
        axis = choices.randrange(values.dim())
        owner = torch.cat([owner, owner], axis)
        half = slice(None, None, 2) if choices.random() < 0.5 else slice(owner.shape[axis] // 2)
        return owner[(slice(None),) * axis + (half,)].permute(back), owner
    if layout == "offset":
        owner = torch.cat([owner, owner])
        return owner[len(values) :], owner
    if layout == "repeated":
        return owner[:1].expand(values.shape), owner
    return torch._neg_view(owner) if layout == "negated" and values.dtype == torch.float32 else owner.permute(
        back
    ), owner


def overlaps_itself(x):
    span = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True)) + 1
    return x.numel() > 0 and len(torch.arange(span).as_strided(x.shape, x.stride()).unique()) < x.numel()


def shares_memory(a, b):
    return a.untyped_storage().data_ptr() == b.untyped_storage().data_ptr()


class RandomProgram:
    def __init__(self, seed):
        self.seed = seed
        self._choices = choices = random.Random(seed)
        self.through_dynamo, self.is_dynamic = choices.random() < 0.25, choices.random() < 0.12
        shape = [choices.choice((1, 2, 3, 3, 4, 4)) for _ in range(choices.choice((1, 2, 2, 2, 3, 3, 4)))]
        if self.is_dynamic:
            for _ in range(choices.choice((1, 1, 2))):
                shape[choices.randrange(len(shape))] = None
        dtypes = [choices.choice(DTYPES)] * 2 + ["float32", choices.choice(DTYPES)]
        self.ports = [
            Port(tuple(shape[choices.choice((0, 0, -1)) if i else 0 :]), getattr(torch, choices.choice(dtypes)))
            for i in range(choices.randint(1, 3))
        ]
        self.calls = self._calls(seed)
        self._inputs = [f"x{i}" for i in range(len(self.ports))]
        self._names, self._lines = list(self._inputs), []
        self._values = [self._run([], call) for call in self.calls]
        with warnings.catch_warnings():
            warnings.simplefilter("error")  # PyTorch warns of what it leaves open
            for _ in range(choices.randint(2, 7)):
                self._add(choices.choices((VIEWS, VIEWS_OR_COPIES, NEW_TENSORS, WRITES), (6, 3, 5, 6))[0])
            self._add(NEW_TENSORS)
            self.results = [self._names[-1], *choices.choices(self._names, k=choices.randint(0, 3))]
            self.rounded = self._add(ROUNDED) if choices.random() < 0.3 else None
        self.results += [self.rounded] if self.rounded else []

    def __str__(self):
        route = "torch.compile" if self.through_dynamo else "isobit.torch.compile"
        layouts = [[layout for layout, _ in call.layouts] for call in self.calls]
        return f"# {route} of {[(port.shape, port.dtype) for port in self.ports]} in {layouts}\n{self.source()}"

    def source(self):
        lines = [f"def program({', '.join(self._inputs)}, s):", *self._lines, f"return {', '.join(self.results)},"]
        return "\n    ".join(lines)

    def function(self):
        scope = {"torch": torch, "F": F, "assign": assign, "__name__": __name__}
        exec(compile(self.source(), f"program{self.seed}.py", "exec"), scope)
        return scope["program"]

    def arguments(self, call, device="cpu"):
        """New tensors, and those that own their memory."""
        generator, pairs = torch.Generator().manual_seed(call.seed), []
        for port, (layout, seed) in zip(self.ports, call.layouts, strict=True):
            values = torch.randint(-3, 4, [size or call.size for size in port.shape], generator=generator)
            values = values.relu() if port.dtype in (torch.uint8, torch.bool) else values
            pairs.append(laid_out(values.to(device, port.dtype), layout, random.Random(seed)))
        return [x for x, _ in pairs], [owner for _, owner in pairs]

    def _calls(self, seed):
        """The first is the example. Through Dynamo, each further layout is a further graph, so fewer have one."""
        choices = self._choices
        first, other = (tuple((choices.choice(LAYOUTS), choices.random()) for _ in self.ports) for _ in range(2))
        if choices.random() > (0.1 if self.through_dynamo else 0.4):
            other = first
        sizes = choices.sample(OPEN_SIZES, 2)
        return [
            Call(2 * seed, sizes[0], first, 2.0),
            Call(2 * seed + 1, sizes[1], other, -1.0 if self.through_dynamo else 2.0),
        ]

    def _run(self, lines, call):
        scope = dict(zip(self._inputs, self.arguments(call)[0], strict=True)) | {"s": call.number}
        exec("\n".join(lines), {"torch": torch, "F": F, "assign": assign}, scope)
        return scope

    def _add(self, kind):
        """Adds a line that works in every call, and returns the name of its result."""
        name = f"v{len(self._lines)}"
        for _ in range(20):
            a, expression = self._expression(kind)
            if kind is WRITES and not all(self._can_write(values, a) for values in self._values):
                continue
            if not self._is_traceable(a, expression):
                continue
            lines = [*self._lines, f"{name} = {expression}"]
            try:
                values = [self._run(lines, call) for call in self.calls]
            except (RuntimeError, IndexError, ValueError, TypeError, ZeroDivisionError, UserWarning):
                continue
            tensors = [scope[known] for scope in values for known in (*self._names, name)]
            if values[0][name].dim() == values[1][name].dim() <= 5 and (
                kind is ROUNDED or all(map(_is_small, tensors))
            ):
                self._lines, self._values = lines, values
                self._names.append(name)
                return name
        return None

    def _can_write(self, values, name):
        """An input that overlaps itself cannot be written back, even if the write is to a part that does not."""
        shared = [values[known] for known in (name, *self._inputs) if shares_memory(values[known], values[name])]
        return not any(map(overlaps_itself, shared))

    def _is_traceable(self, name, expression):
        first, second = (values[name] for values in self._values)
        # What torch.export or Dynamo refuses, whatever the back end; and the last, what isobit does.
        limits = (
            first.shape != second.shape and not self.through_dynamo and any(word in expression for word in FIX_SIZES),
            first.numel() == 0 and "split" in expression,
            first.dim() == 0 and "< 0" in expression,
            self.through_dynamo and "out=" in expression and not (first.is_contiguous() and second.is_contiguous()),
            "as_strided" in expression and any(self._is_part_of_more(values, name) for values in self._values),
        )
        return not any(limits)

    def _is_part_of_more(self, values, name):
        """as_strided can reach the memory around such an input, which isobit refuses if it is also written."""
        inputs = (values[known] for known in self._inputs if shares_memory(values[known], values[name]))
        return any(x.untyped_storage().nbytes() != x.nbytes for x in inputs)

    def _expression(self, kind):
        choices = self._choices
        a = self._names[-1] if choices.random() < 0.55 else choices.choice(self._names)
        b, rank = choices.choice(self._names), max(self._values[0][a].dim(), 1)
        is_shared = any(shares_memory(values[a], values[b]) for values in self._values)
        d, e = choices.sample(range(rank), 2) if rank > 1 else (0, 0)
        return a, choices.choice(_templates(kind)).format(
            a=a, b=b, c=f"{b}.clone()" if is_shared else b, d=d - choices.choice((0, rank)), e=e,
            p=choices.sample(range(rank), rank), i=choices.randint(0, 2), j=choices.randint(1, 3),
            k=choices.randint(-2, 3), t=choices.choice(DTYPES),
        )  # fmt: skip


def _is_small(x):
    x = x.double()
    return x.numel() <= 2000 and bool(((x.abs() <= LARGEST) & (x == x.round())).all())
