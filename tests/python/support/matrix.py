"""Takes a model through everything that must not change its bits, and holds those bits to the float64 reference.

A *column* is one such change, say fixing the sizes or saving the engine. A *row* is one engine, made with several
columns at once. `deal` spreads every column over a few rows, and each row must give the bits of the baseline: the model
as it is, on the CPU, with its inner tensors as outputs.
"""

import contextlib
import itertools
import os
import pickle
import random
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from unittest import mock

import numpy as np
import onnx

import isobit
from bits import PRECISIONS, assert_same_bits, cpu_instruction_sets


@dataclass(frozen=True)
class Setting:
    """What may change bits. The CPU emulates the tensor cores of sm_90."""

    precision: str
    tensor_cores: bool

    def __str__(self):
        return f"{self.precision}-{'tensor_cores' if self.tensor_cores else 'ieee'}"


SETTINGS = [Setting(*pair) for pair in itertools.product(PRECISIONS, (False, True))]
FLOAT32_SETTINGS = [setting for setting in SETTINGS if setting != Setting("model", tensor_cores=True)]
"""Those that differ for a float32 model."""


@dataclass
class Sample:
    label: str
    inputs: dict
    check: Callable | None = None
    """Takes the precision, the baseline's tensors for these inputs, and those for the subject's first sample."""


@dataclass
class Subject:
    name: str
    model: onnx.ModelProto
    """Its open axes have names."""
    samples: list
    inner: list
    """Tensors that may be extra outputs."""
    samples_per_row: int | None = None
    """For a subject that is slow to run."""
    same_fingerprint: bool = True
    """False if `shapes` decides which variants it has."""
    options: dict = field(default_factory=dict)
    """More arguments of every build."""


class MismatchError(AssertionError):
    def __init__(self, where, cause):
        super().__init__(f"{where}: {cause}")
        self.where = where


def padded_sample(inputs, names):
    """The first sample with padding of zero weight. The tensors in `names` must start as they did without it."""

    def check(_precision, tensors, first):
        for name in names:
            assert_same_bits(tensors[name][tuple(map(slice, first[name].shape))], first[name], name)

    return Sample("padding", inputs, check)


def padded(inputs, shapes, fill):
    """`fill` gives a value or an array for an input's name and its new shape."""
    longer = {name: np.full(shapes[name], fill(name, shapes[name]), x.dtype) for name, x in inputs.items()}
    for name, x in inputs.items():
        longer[name][tuple(map(slice, x.shape))] = x
    return longer


class Row:
    """The recipe for one engine. Each public method is a column."""

    def __init__(self, subject, columns, seed):
        self.subject, self.model, self.samples = subject, onnx.ModelProto(), subject.samples
        self.model.CopyFrom(subject.model)
        self.options, self.environment, self.restorers, self.is_same_file = {}, {}, [], subject.same_fingerprint
        self.home = random.Random(seed).choice(subject.samples)
        for column in columns:
            self.random = random.Random(f"{seed}/{column}")
            getattr(self, column)()
        if subject.samples_per_row and "every_sample" not in columns:
            self.samples = random.Random(seed).sample(self.samples, min(len(self.samples), subject.samples_per_row))

    def _open_axes(self):
        """Each with a function that finds its size in a sample."""
        return [
            (size, lambda sample, name=port.name, axis=axis: sample.inputs[name].shape[axis])
            for port in self.model.graph.input
            for axis, size in enumerate(port.type.tensor_type.shape.dim)
            if not size.HasField("dim_value")
        ]

    def _fix(self, axes):
        for size, size_in in axes:
            size.dim_value = size_in(self.home)
            self.samples = [sample for sample in self.samples if size_in(sample) == size.dim_value]
        self.is_same_file = False

    def fixed_sizes(self):
        self._fix(self._open_axes())

    def some_fixed_sizes(self):
        self._fix([axis for axis in self._open_axes() if self.random.random() < 0.5])

    def one_name_for_equal_sizes(self):
        first = {}
        for size, size_in in self._open_axes():
            size.dim_param = f"size {size_in(self.home)}"
            shared = first.setdefault(size.dim_param, size_in)
            self.samples = [sample for sample in self.samples if size_in(sample) == shared(sample)]
        self.is_same_file = False

    def a_name_for_each_axis(self):
        for number, (size, _) in enumerate(self._open_axes()):
            size.dim_param = f"axis {number}"
        self.is_same_file = False

    def no_names(self):
        for size, _ in self._open_axes():
            size.Clear()
        self.is_same_file = False

    def one_shape(self):
        self.options["shapes"] = _shapes_of(self.home)
        self.samples = [sample for sample in self.samples if _shapes_of(sample) == self.options["shapes"]]

    def _ranges(self, samples, margin):
        ranges = {}
        for port in self.model.graph.input:
            shapes = np.array([sample.inputs[port.name].shape for sample in samples], np.int64)
            room = margin * np.array([not size.HasField("dim_value") for size in port.type.tensor_type.shape.dim], int)
            bounds = np.maximum(shapes.min(0) - room, 0), shapes[0], shapes.max(0) + room
            ranges[port.name] = [tuple(bound.tolist()) for bound in bounds]
        return ranges

    def shape_ranges(self):
        self.options["shapes"] = self._ranges([self.home, *self.samples], self.random.choice((0, 1, 100)))

    def several_profiles(self):
        distinct = {str(_shapes_of(sample)): _shapes_of(sample) for sample in self.samples}
        self.options["shapes"] = [*distinct.values(), self._ranges([self.home], 2)]
        self.random.shuffle(self.options["shapes"])

    def extra_outputs(self):
        self.options["outputs"] = self.random.sample(self.subject.inner, (len(self.subject.inner) + 2) // 3)

    def random_schedule(self):
        self.options["schedule_seed"] = self.random.getrandbits(32)

    def every_sample(self):
        """Overrides `samples_per_row`."""

    def two_threads(self):
        self.options["threads"] = 2

    def portable_kernels(self):
        self.environment["ISOBIT_CPU_ISA"] = "portable"

    def avx2_kernels(self):
        self.environment["ISOBIT_CPU_ISA"] = "avx2" if "avx2" in _INSTRUCTION_SETS else "portable"

    def saved(self):
        def restore(engine, target):
            return isobit.load(engine.serialize(), target=target, cache=False, threads=1)

        self.restorers.append(restore)

    def pickled(self):
        self.restorers.append(lambda engine, _: pickle.loads(pickle.dumps(engine)))

    def build(self, options):
        environment = mock.patch.dict(os.environ, self.environment) if self.environment else contextlib.nullcontext()
        with environment, warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*by emulating")
            engine = isobit.build(self.model, **(options | self.options))
            for restore in self.restorers:
                fingerprint, engine = engine.fingerprint, restore(engine, options["target"])
                assert engine.fingerprint == fingerprint, "the restored engine has another fingerprint"
        return engine


def _shapes_of(sample):
    return {name: x.shape for name, x in sample.inputs.items()}


_INSTRUCTION_SETS = cpu_instruction_sets()
_FILES = ("some_fixed_sizes", "one_name_for_equal_sizes", "a_name_for_each_axis", "no_names")
_SHAPES = ("one_shape", "shape_ranges", "several_profiles")
_OTHERS = ("extra_outputs", "saved", "pickled", "two_threads", "portable_kernels", "avx2_kernels")


def deal(seed, target):
    """Six rows, each a list of columns, that together have every column. A GPU, where compiling is slow, gets one."""
    generator = random.Random(f"deal/{seed}")
    rows = [[], *([column] for column in _FILES)]
    for row, column in zip(generator.sample(rows, len(_SHAPES)), _SHAPES, strict=True):
        row.append(column)
    rows.append(["fixed_sizes"])
    for row in generator.sample(rows, len(rows) // 2):
        row.append("random_schedule")
    for column in _OTHERS:
        generator.choice(rows).append(column)
    return rows if target == "cpu" else [generator.choice(rows)]


def _options(setting, target):
    options = {"target": target, "precision": setting.precision, "tune": "none", "threads": 1, "engine_cache_size": 0}
    if not setting.tensor_cores:
        return options | {"arithmetic": "ieee"}
    return options | {"emulate": "sm_90"} if target == "cpu" else options


class Baseline:
    """A subject's tensors under one setting, which have passed the checks of its samples."""

    def __init__(self, subject, setting, target):
        self.subject, self.options = subject, _options(setting, target) | subject.options
        # The CPU cannot give the bits of other tensor cores than those that it emulates.
        on_cpu = target == "cpu" or not setting.tensor_cores or isobit.gpu_architecture() == "sm_90"
        with _reported_as("the baseline"):
            options = _options(setting, "cpu" if on_cpu else target) | subject.options
            engine = isobit.build(subject.model, outputs=subject.inner, **options)
            self.tensors = {sample.label: engine.run(sample.inputs) for sample in subject.samples}
        self.fingerprint = engine.fingerprint
        for sample in subject.samples:
            if sample.check:
                with _reported_as(f"the baseline, on the sample '{sample.label}'"):
                    sample.check(setting.precision, self.tensors[sample.label], self.tensors[subject.samples[0].label])

    def compare(self, columns, seed):
        row = Row(self.subject, columns, seed)
        with _reported_as(", ".join(columns) or "no extra outputs"):
            engine = row.build(self.options)
            assert not row.is_same_file or engine.fingerprint == self.fingerprint, "the fingerprint is another"
            for sample in reversed(row.samples):  # the odd values come last, and stay behind in the buffers
                assert_same_bits(self.tensors[sample.label], engine.run(sample.inputs), f"on '{sample.label}',")

    def culprits(self, columns, seed, failure):
        """The failure of a row, after leaving out each column without which it still fails."""
        for column in list(columns):
            fewer = [other for other in columns if other != column]
            try:
                self.compare(fewer, seed)
            except MismatchError as smaller:
                columns, failure = fewer, smaller
        return failure


@contextlib.contextmanager
def _reported_as(where):
    try:
        yield
    except (AssertionError, isobit.Error) as error:
        raise MismatchError(where, error) from error


def check(subject, setting, target, rows):
    """Raises a MismatchError that names the columns to blame."""
    baseline = Baseline(subject, setting, target)
    for number, columns in enumerate(rows):
        seed = f"{subject.name}/{setting}/{number}"
        try:
            baseline.compare(columns, seed)
        except MismatchError as failure:
            raise baseline.culprits(columns, seed, failure) from None
