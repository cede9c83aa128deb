"""Compiles a model, runs it, shows that neither the schedule nor the batch size changes a bit, and checks its results.

Usage: python examples/demo.py [MODEL.onnx]. The default is a LeNet-5 with handwritten digits that it has not seen.
"""

import statistics
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import isobit
from isobit.cli import arrays, reports

LENET5 = Path(__file__).parent / "lenet5"
BUILDS: list[dict[str, Any]] = [
    {"tune": "none"},
    {"tune": "full"},
    {"schedule_seed": 1},
    {"schedule_seed": 2},
    {"target": "cpu", "threads": 1},
]


def digest(outputs: arrays.Arrays) -> str:
    return isobit.digest(np.array([isobit.digest(y) for y in outputs.values()], dtype="S"))


def compile_model(model: Path) -> isobit.Engine:
    start = time.perf_counter()
    engine = isobit.build(model)
    print(f"Compiled {model.name} in {time.perf_counter() - start:.2f} s: {reports.summary(engine.describe())}\n")
    return engine


def draw(images: NDArray[np.float32]) -> str:
    """Side by side, with one character for two rows of pixels."""
    ink = np.concatenate(list(images[:, 0, 2:26, 4:24]), axis=1) > 0.5
    return "\n".join("".join(" ▀▄█"[cell] for cell in row) for row in ink[0::2] + 2 * ink[1::2])


def classify_digits(engine: isobit.Engine) -> arrays.Arrays:
    digits = np.load(LENET5 / "digits.npz")
    inputs = {"image": digits["pixels"].astype(np.float32) / 255}
    guesses = engine.run(inputs)["scores"].argmax(1)
    print(draw(inputs["image"][:4]))
    print("".join(f"read as {guess}".center(20) for guess in guesses[:4]))
    print(f"\n{(guesses == digits['labels']).sum()} of {len(guesses)} held-out digits are read correctly.")
    return inputs


def is_batched(engine: isobit.Engine) -> bool:
    return bool(engine.inputs) and all(t.shape[:1] == (-1,) for t in (*engine.inputs, *engine.outputs))


def random_inputs(engine: isobit.Engine) -> arrays.Arrays:
    samples = [arrays.random(engine, seed) for seed in range(8 if is_batched(engine) else 1)]
    inputs = (
        samples[0] if len(samples) == 1 else {name: np.concatenate([s[name] for s in samples]) for name in samples[0]}
    )
    print("Random inputs:", ", ".join(f"{name} {reports.shape_text(x.shape)}" for name, x in inputs.items()))
    return inputs


def compare_builds(model: Path, engine: isobit.Engine, inputs: arrays.Arrays) -> bool:
    engines = {"default": engine, "saved and loaded": isobit.load(engine.serialize())}
    for options in BUILDS:
        label = ", ".join(f"{key}={value!r}" for key, value in options.items())
        engines[label] = isobit.build(model, cache=False, arithmetic=engine.arithmetic, **options)
    rows = [
        (label, e.target, len(e.describe()["kernels"]), f"{milliseconds(e, inputs):.3f}", digest(e.run(inputs)))
        for label, e in engines.items()
    ]
    reports.print_table("Different builds", ("build", "target", ">kernels", ">ms a run", "digest of the outputs"), rows)
    return len({row[-1] for row in rows}) == 1


def compare_batch_sizes(engine: isobit.Engine, inputs: arrays.Arrays) -> bool:
    count = len(next(iter(inputs.values())))
    rows = []
    for size in (1, 3, count):
        batches = [{name: x[i : i + size] for name, x in inputs.items()} for i in range(0, count, size)]
        parts = [engine.run(batch) for batch in batches]
        joined = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
        ms = milliseconds(engine, batches[0])
        rows.append((size, f"{ms:.3f}", f"{1e3 * size / ms:,.0f}", digest(joined)))
    headers = (">batch", ">ms a run", ">samples a second", "digest of the outputs")
    reports.print_table(f"The same {count} samples in batches of different sizes", headers, rows)
    return len({row[-1] for row in rows}) == 1


def check_float16(model: Path, inputs: arrays.Arrays) -> bool:
    """The page goes to build/, which `make demo` has made, or else to the current folder."""
    few = {name: x[:8] for name, x in inputs.items()} if model.parent == LENET5 else inputs
    print("\nIn float16 the bits do change. Is that rounding or a bug?\n")
    report = isobit.check(model, few, precision="fp16", tune="none")
    page = Path("build" if Path("build").is_dir() else ".", "report.html")
    report.save_html(page)
    print(f"{report}\n\nThe report with its charts is in {page.resolve().as_uri()}")
    return report.verdict != "wrong"


def milliseconds(engine: isobit.Engine, inputs: arrays.Arrays) -> float:
    return statistics.median(engine.time(inputs, samples=3, runs=2))


def main(own_model: Path | None) -> int:
    model = own_model or LENET5 / "lenet5.onnx"
    engine = compile_model(model)
    inputs = random_inputs(engine) if own_model else classify_digits(engine)
    if not compare_builds(model, engine, inputs):
        print("\nThe builds disagree. That is a bug in isobit: please report it.")
        return 1
    if not is_batched(engine):
        print("\nEvery build gives the same bits. The model's batch size is fixed, so no other was tried.")
    elif compare_batch_sizes(engine, inputs):
        print("\nEvery build and every batch size gives the same bits.")
    else:
        print("\nThe batch sizes disagree. Unless the model mixes its samples, that is a bug in isobit.")
        return 1
    return 0 if check_float16(model, inputs) else 1


if __name__ == "__main__":
    try:
        sys.exit(main(Path(sys.argv[1]) if len(sys.argv) > 1 else None))
    except isobit.Error as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
