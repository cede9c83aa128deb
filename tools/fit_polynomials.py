"""Derives every coefficient and constant of the maths library and prints kernels/math/coefficients.hpp.

    python tools/fit_polynomials.py | clang-format > kernels/math/coefficients.hpp

Only mpmath's software arithmetic is used, so the output is the same on every machine.
A changed coefficient changes results, and with them the numerics version.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from mpmath import mp, mpf

Function = Callable[[mpf], mpf]

mp.prec = 400
LAWSON_STEPS = 50
NODE_COUNT = 200


@dataclass(frozen=True)
class Format:
    """A C++ floating-point type."""

    name: str
    precision: int
    suffix: str

    def round(self, value: mpf) -> mpf:
        with mp.workprec(self.precision):
            return +value

    def literal(self, value: mpf) -> str:
        mantissa, exponent = float(self.round(value)).hex().split("p")
        return f"{mantissa.rstrip('0').rstrip('.')}p{exponent}{self.suffix}"


FLOAT = Format("float", 24, "f")
DOUBLE = Format("double", 53, "")


@dataclass(frozen=True)
class Problem:
    """Minimise the largest |weight(x) * (P(x) / Q(x) - target(x))| over the interval, where Q(0) = 1."""

    name: str
    summary: str
    target: Function
    weight: Function
    interval: tuple[float, float]
    degrees: dict[Format, tuple[int, int]]  # of P and Q


def chebyshev_nodes(interval: tuple[float, float], count: int) -> list[mpf]:
    """An even count never yields an end or the middle, where several targets are 0 / 0."""
    low, high = map(mpf, interval)
    return [low + (high - low) * (1 - mp.cospi(mpf(2 * i + 1) / (2 * count))) / 2 for i in range(count)]


def evaluate(coefficients: Sequence[mpf], x: mpf) -> mpf:
    total = mpf(0)
    for coefficient in reversed(coefficients):
        total = total * x + coefficient
    return total


def solve_rounded(gram: mp.matrix, moments: mp.matrix, order: Sequence[int], fmt: Format) -> list[mpf]:
    """Rounds one unknown at a time, so that the others can make up for its rounding error."""
    fixed: dict[int, mpf] = {}
    for position, index in enumerate(order):
        free = order[position:]
        system = mp.matrix([[gram[i, j] for j in free] for i in free])
        rest = mp.matrix([moments[i] - mp.fsum(gram[i, j] * value for j, value in fixed.items()) for i in free])
        fixed[index] = fmt.round(mp.lu_solve(system, rest)[0])
    return [fixed[index] for index in sorted(fixed)]


def fit(problem: Problem, fmt: Format) -> tuple[list[mpf], list[mpf], mpf]:
    """Returns P, Q and the largest weighted error.

    Lawson's iteration: least squares on P - target * Q, giving more emphasis to the nodes where the error is large.
    """
    p_degree, q_degree = problem.degrees[fmt]
    powers = [*range(p_degree + 1), *range(1, q_degree + 1)]
    nodes = chebyshev_nodes(problem.interval, NODE_COUNT)
    targets = [problem.target(x) for x in nodes]
    weights = [problem.weight(x) for x in nodes]
    columns = [
        [x**power * (1 if i <= p_degree else -y) for x, y in zip(nodes, targets, strict=True)]
        for i, power in enumerate(powers)
    ]

    def split(solution: list[mpf]) -> tuple[list[mpf], list[mpf]]:
        return solution[: p_degree + 1], [mpf(1), *solution[p_degree + 1 :]]

    def errors(p: list[mpf], q: list[mpf]) -> list[mpf]:
        return [abs(w * (evaluate(p, x) / evaluate(q, x) - y)) for x, y, w in zip(nodes, targets, weights, strict=True)]

    emphasis = [mpf(1)] * len(nodes)
    q = [mpf(1)]
    for step in range(LAWSON_STEPS):
        scales = [e * (w / evaluate(q, x)) ** 2 for x, w, e in zip(nodes, weights, emphasis, strict=True)]
        scaled = [[s * value for s, value in zip(scales, column, strict=True)] for column in columns]
        gram = mp.matrix([[mp.fdot(row, column) for column in columns] for row in scaled])
        moments = mp.matrix([mp.fdot(row, targets) for row in scaled])
        p, q = split(list(mp.lu_solve(gram, moments)))
        if step >= 3:  # Until Q has settled, the errors say little.
            emphasis = [e * error for e, error in zip(emphasis, errors(p, q), strict=True)]
            total = mp.fsum(emphasis)
            emphasis = [e / total for e in emphasis]

    p, q = split(solve_rounded(gram, moments, sorted(range(len(powers)), key=powers.__getitem__), fmt))
    return p, q, max(errors(p, q))


def of_square(function: Function) -> Function:
    """Rewrites an even function of x as a function of x^2."""
    return lambda square: function(mp.sqrt(square))


def mills(x: mpf) -> mpf:
    return mp.ncdf(-x) * mp.exp(x * x / 2)


def coarse_gelu_weight(x: mpf) -> mpf:
    """Scales an error of the exponent so that 1 means half an ulp of gelu(-x) in the stricter 16-bit type."""
    magnitude = x * mp.ncdf(-x)
    in_tail = x > 1
    float16 = max(mpf(2) ** -12, mpf(2) ** -25 / magnitude if in_tail else 0)
    bfloat16 = max(mpf(2) ** -9, min(mpf(2) ** -134 / magnitude, 0.25))
    taken_by_exp2 = 1.05e-4
    return x * mp.ln2 / (min(float16, bfloat16) - taken_by_exp2)


PROBLEMS = [
    Problem(
        "exp_series",
        "exp(r) = 1 + r + r^2 f(r), for x = r",
        lambda r: (mp.expm1(r) - r) / r**2,
        lambda r: r**2 / mp.expm1(r),
        (-0.3467, 0.3467),
        {FLOAT: (5, 0), DOUBLE: (10, 0)},
    ),
    Problem(
        "log_series",
        "2 atanh(s) = 2 s + s^3 f(x), for x = s^2",
        of_square(lambda s: 2 * (mp.atanh(s) - s) / s**3),
        lambda x: x / 2,
        (0, 0.02944),
        {FLOAT: (2, 0), DOUBLE: (6, 0)},
    ),
    Problem(
        "wide_log_series",
        "2 atanh(s) = 2 s + 2/3 s^3 + s^5 f(x), for x = s^2",
        of_square(lambda s: 2 * (mp.atanh(s) - s - s**3 / 3) / s**5),
        lambda x: x**2 / 2,
        (0, 0.02944),
        {DOUBLE: (7, 0)},
    ),
    Problem(
        "tanh_series",
        "tanh(a) = a + a^3 f(x), for x = a^2",
        of_square(lambda a: (mp.tanh(a) - a) / a**3),
        of_square(lambda a: a**3 / mp.tanh(a)),
        (0, 0.625**2),
        {FLOAT: (4, 0), DOUBLE: (11, 0)},
    ),
    Problem(
        "erf_series",
        "erf(a) = a + a f(x), for x = a^2",
        of_square(lambda a: mp.erf(a) / a - 1),
        of_square(lambda a: a / mp.erf(a)),
        (0, 1),
        {FLOAT: (6, 0), DOUBLE: (11, 0)},
    ),
    Problem(
        "normal_tail_ratio",
        "Phi(-x) = exp(-x^2 / 2) f(x)",
        mills,
        lambda x: 1 / mills(x),
        (0, 15),
        {FLOAT: (4, 5)},
    ),
    Problem(
        "normal_tail_ratio",
        "Phi(-x) = exp(-x^2 / 2) f(x)",
        mills,
        lambda x: 1 / mills(x),
        (0, 39),
        {DOUBLE: (9, 10)},
    ),
    Problem(
        "sin_series",
        "sin(r) = r + r^3 f(x), for x = r^2",
        of_square(lambda r: (mp.sin(r) - r) / r**3),
        of_square(lambda r: r**3 / mp.sin(r)),
        (0, 0.617),
        {DOUBLE: (5, 0)},
    ),
    Problem(
        "cos_series",
        "cos(r) = 1 - r^2 / 2 + r^4 f(x), for x = r^2",
        of_square(lambda r: (mp.cos(r) - 1 + r**2 / 2) / r**4),
        of_square(lambda r: r**4 / mp.cos(r)),
        (0, 0.617),
        {DOUBLE: (5, 0)},
    ),
    Problem(
        "atan_series",
        "atan(t) = t + t^3 f(x), for x = t^2",
        of_square(lambda t: (mp.atan(t) - t) / t**3),
        of_square(lambda t: t**3 / mp.atan(t)),
        (0, 0.25),
        {FLOAT: (4, 0), DOUBLE: (11, 0)},
    ),
    Problem(
        "coarse_exp2_series",
        "2^x = 1 + x f(x)",
        lambda x: (2**x - 1) / x,
        lambda x: x / 2**x,
        (-0.5, 0.5),
        {FLOAT: (2, 0)},
    ),
    Problem(
        "coarse_erf_series",
        "erf(a) = a f(x), for x = a^2",
        of_square(lambda a: mp.erf(a) / a),
        of_square(lambda a: a / mp.erf(a)),
        (0, 2.75**2),
        {FLOAT: (7, 0)},
    ),
    Problem(
        "coarse_gelu_series",
        "Phi(-x) = 2^(x f(x) - 1)",
        lambda x: (mp.log(mp.ncdf(-x), 2) + 1) / x,
        coarse_gelu_weight,
        (0, 13.75),
        {FLOAT: (7, 0)},
    ),
]

# Subtracting a float's bits from those of 1 and sqrt(2) gives y with x * y in [LOW, HIGH], the narrowest such range.
# Then x * y * (LOW + HIGH - x * y) stays within 1.2e-4 of GAIN.
RECIPROCAL_LOW = mp.sqrt(2)
RECIPROCAL_HIGH = ((1 + mp.sqrt(2)) / 2) ** 2
RECIPROCAL_GAIN = (RECIPROCAL_LOW * RECIPROCAL_HIGH + ((RECIPROCAL_LOW + RECIPROCAL_HIGH) / 2) ** 2) / 2

COARSE_TANH = Problem(
    "coarse_tanh",
    "tanh(a) = a reciprocal_gain f(x), for x = a^2",
    of_square(lambda a: mp.tanh(a) / a / RECIPROCAL_GAIN),
    of_square(lambda a: RECIPROCAL_GAIN * a / mp.tanh(a)),
    (0, 25),
    {FLOAT: (2, 2)},
)


def horner(coefficients: Sequence[mpf], fmt: Format, scheme: str = "polynomial") -> str:
    return f"{scheme}(x, {', '.join(map(fmt.literal, coefficients))})"


def function(name: str, body: str, fmt: Format) -> str:
    return f"ISOBIT_FN {fmt.name} {name}({fmt.name} x) {{ return {body}; }}"


def comment(problem: Problem, error: mpf) -> str:
    low, high = problem.interval
    return f"// {problem.summary} in [{low:.4g}, {high:.4g}]. Weighted error {float(error):.1e}."


def approximations() -> Iterator[str]:
    for problem in PROBLEMS:
        for fmt in problem.degrees:
            p, q, error = fit(problem, fmt)
            # In a long quotient no term dominates, so the rounding errors of all steps would add up.
            scheme = "compensated_polynomial" if len(q) > 8 else "polynomial"
            body = horner(p, fmt) if len(q) == 1 else f"{horner(p, fmt, scheme)} / {horner(q, fmt, scheme)}"
            yield f"{comment(problem, error)}\n{function(problem.name, body, fmt)}"

    # In two parts, since the coarse forms do not divide.
    p, q, error = fit(COARSE_TANH, FLOAT)
    numerator = function("coarse_tanh_numerator", horner(p, FLOAT), FLOAT)
    denominator = function("coarse_tanh_denominator", horner(q, FLOAT), FLOAT)
    yield f"{comment(COARSE_TANH, error)}\n{numerator}\n{denominator}"


def constants(fmt: Format) -> str:
    gelu_linear = 2 * mp.sqrt(2 / mp.pi)
    values_and_parts = {
        "log2_e": (1 / mp.ln2, 1),
        "sqrt2": (mp.sqrt(2), 1),
        "two_over_pi": (2 / mp.pi, 1),
        "ln2": (+mp.ln2, 2),
        "two_thirds": (mpf(2) / 3, 2),
        "half_pi": (mp.pi / 2, 3),
        "gelu_linear": (gelu_linear, 2),
        "gelu_cubic": (gelu_linear * mpf("0.044715"), 2),
    }
    lines = []
    for name, (value, parts) in values_and_parts.items():
        for suffix in ("", "_low", "_lowest")[:parts]:
            lines.append(f"static constexpr {fmt.name} {name}{suffix} = {fmt.literal(value)};")
            value -= fmt.round(value)
    return "\n".join([f"template <> struct Constants<{fmt.name}> {{", *lines, "};"])


def two_over_pi_table() -> str:
    words = 20  # The largest double's 192-bit window ends in the last one.
    with mp.workprec(64 * words + 64):
        bits = int(mp.ldexp(2 / mp.pi, 64 * (words - 1)))
    entries = ", ".join(f"0x{(bits >> 64 * i) % 2**64:016x}" for i in reversed(range(words)))
    return f"// 2 / pi in base 2^64, from its integer part on.\nISOBIT_TABLE u64 two_over_pi_words[] = {{{entries}}};"


def main() -> None:
    sections = [
        "// Generated by tools/fit_polynomials.py. Do not edit.\n#pragma once",
        '#include "math/polynomial.hpp"',
        "namespace isobit::math::detail {",
        (
            "// A name ending in _low or _lowest holds what rounding took from the parts before it.\n"
            "template <class T> struct Constants;"
        ),
        constants(FLOAT),
        constants(DOUBLE),
        (
            "// For the coarse reciprocal: see scaled_reciprocal.\n"
            f"constexpr float reciprocal_step = {FLOAT.literal(RECIPROCAL_LOW + RECIPROCAL_HIGH)};\n"
            f"constexpr float reciprocal_gain = {FLOAT.literal(RECIPROCAL_GAIN)};"
        ),
        two_over_pi_table(),
        *approximations(),
        "}  // namespace isobit::math::detail",
    ]
    print("\n\n".join(sections))


if __name__ == "__main__":
    main()
