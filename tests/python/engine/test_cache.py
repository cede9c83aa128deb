"""The engine cache, refit, and what becomes of stored files when things go wrong."""

import logging
import os
import resource
import signal
import subprocess
import sys
import time

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import graphs
import isobit
from benchmarks import seeded
from bits import assert_same_bits, schedule_of

X = {"x": seeded.normal("x", (3, 64))}
IMAGES = {"x": seeded.normal("images", (2, 3, 33, 31))}


def wide(columns=256):
    g = graphs.Graph()
    return g.model(y=g.Relu(g.linear(g.input("x", ["batch", 64]), 64, columns)))


def reweighted(model, factor=1.25):
    other = onnx.ModelProto()
    other.CopyFrom(model)
    for tensor in other.graph.initializer:
        tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor) * np.float32(factor), tensor.name))
    return other


class Cache:
    def __init__(self, folder, log):
        self.folder, self.log = folder, log

    def build(self, model, **options):
        """Also says whether the engine came from the cache."""
        self.log.clear()
        defaults = {"target": "cpu", "tune": "none", "cache": self.folder, "engine_cache_size": 1 << 30}
        engine = isobit.build(model, **defaults | options)
        return engine, "The engine is in the cache." in self.log.messages

    def check(self, model, *, hit, inputs=X, **options):
        engine, found = self.build(model, **options)
        fresh, _ = self.build(model, **options | {"cache": False})
        assert (found, engine.fingerprint, engine.outputs) == (hit, fresh.fingerprint, fresh.outputs)
        assert_same_bits(engine.run(inputs), fresh.run(inputs))

    def entries(self):
        return sorted(self.folder.glob("*.isobit-graph"))


@pytest.fixture
def cache(tmp_path, caplog):
    caplog.set_level(logging.DEBUG, "isobit")
    return Cache(tmp_path / "cache", caplog)


def test_a_warm_build_is_the_cold_one(cache, target):
    options = {"target": target, "precision": "fp16", "tune": "fast", "shapes": {"x": (2, 3, 33, 31)}}
    cold, found_cold = cache.build(graphs.convnet(), **options)
    stages = set()
    warm, found_warm = cache.build(graphs.convnet(), progress=lambda stage, *_: stages.add(stage), **options)
    assert (found_cold, found_warm) == (False, True)
    assert stages == {"reading the model", "scheduling"}
    assert (warm.fingerprint, schedule_of(warm)) == (cold.fingerprint, schedule_of(cold))
    assert_same_bits(warm.run(IMAGES), cold.run(IMAGES))


def test_whatever_decides_the_graph_is_in_the_key(cache):
    half = {"precision": "fp16"}
    settings = [{}, half, {"precision": "bf16"}, half | {"keep_fp32": ["MatMul"]}, half | {"keep_fp32": ["Add"]}]
    settings += [{"outputs": "all"}, {"outputs": ["add1_out"]}, {"outputs": ["matmul0_out"]}]
    settings += [half | {"calibrate": X}, half | {"calibrate": {"x": X["x"] * 1e5}}]
    for hit in (False, True):
        for options in settings:
            cache.check(wide(), hit=hit, **options)
        cache.check(reweighted(wide()), hit=hit)


def test_an_entry_brings_no_shape_arithmetic_or_schedule_with_it(cache):
    cache.build(wide(), precision="fp16", shapes={"x": (1, 64)}, emulate="sm_90", schedule_seed=1)
    for options in [{}, {"shapes": {"x": (3, 64)}}, {"emulate": "sm_90"}]:
        cache.check(wide(), hit=True, precision="fp16", **options)
    with pytest.raises(isobit.Error, match="shape"):
        cache.build(wide(), precision="fp16", shapes={"x": (2, 64)})[0].run(X)


def test_notes_are_repeated(cache):
    for hit in (False, True):
        assert cache.build(wide(), precision="fp16", calibrate={"x": X["x"] * 1e5})[1] == hit
        assert any("Calibration keeps in float32" in message for message in cache.log.messages)


@pytest.mark.parametrize("external", [False, True])
def test_weights_that_change_under_the_same_name_size_and_time(cache, tmp_path, external):
    for factor, hit in [(1, False), (2, False), (1, True), (2, True)]:
        (tmp_path / "w.bin").unlink(missing_ok=True)
        model = reweighted(wide(), factor)
        onnx.save(model, tmp_path / "m.onnx", save_as_external_data=external, location="w.bin", size_threshold=0)
        for path in tmp_path.glob("?.*"):
            os.utime(path, (0, 0))
        cache.check(tmp_path / "m.onnx", hit=hit)


def test_the_least_recently_used_engines_make_room(cache, monkeypatch):
    models = [reweighted(wide(), factor) for factor in (1, 2, 3)]
    cache.build(models[0])
    limit = cache.entries()[0].stat().st_size * 5 // 2
    (cache.folder / "mine.txt").write_text("x" * limit)
    hits = []
    for position in (1, 0, 2, 0, 1):
        time.sleep(0.02)  # A file's time is coarse.
        hits.append(cache.build(models[position], engine_cache_size=limit)[1])
    assert hits == [False, True, False, True, False]
    kept = cache.entries()
    assert len(kept) == 2
    assert (cache.folder / "mine.txt").exists()
    cache.build(wide(1024), engine_cache_size=limit)
    assert any("is not cached" in message for message in cache.log.messages)
    assert not cache.build(models[1], engine_cache_size=0)[1]
    monkeypatch.setenv("ISOBIT_ENGINE_CACHE_SIZE", "0")
    assert not cache.build(models[1], engine_cache_size=None)[1]
    assert cache.entries() == kept
    monkeypatch.delenv("ISOBIT_ENGINE_CACHE_SIZE")
    assert cache.build(models[1], engine_cache_size=None)[1]
    monkeypatch.setenv("ISOBIT_ENGINE_CACHE_SIZE", "5G")
    with pytest.raises(isobit.Error, match="ISOBIT_ENGINE_CACHE_SIZE is '5G'"):
        cache.build(models[1], engine_cache_size=None)


def test_a_damaged_entry_is_built_again(cache):
    cache.build(reweighted(wide()))
    other = cache.entries()[0].read_bytes()
    cache.entries()[0].unlink()
    cache.build(wide())
    (entry,) = cache.entries()
    whole = entry.read_bytes()
    positions = [*range(0, 48, 4), *range(48, 1000, 37), len(whole) // 2, len(whole) - 1]
    flipped = [whole[:i] + bytes([whole[i] ^ 1]) + whole[i + 1 :] for i in positions]
    for damaged in [*flipped, b"", whole[:-1], whole + b"\0", other]:
        entry.write_bytes(damaged)
        cache.check(wide(), hit=False)
        assert entry.read_bytes() == whole


def test_refit_gives_a_fresh_build_without_compiling_or_tuning(target):
    options = {"target": target, "precision": "fp16", "keep_fp32": ["Gemm"], "outputs": ["relu2_out"], "cache": False}
    built = isobit.build(graphs.convnet(), shapes={"x": (2, 3, 33, 31)}, schedule_seed=3, **options)
    before, model = built.run(IMAGES), reweighted(graphs.convnet())
    fresh = isobit.build(model, tune="none", **options | {"cache": None})
    for engine in (built, isobit.load(built.serialize(), target=target, cache=False)):
        stages = set()
        refitted = isobit.refit(engine, model, progress=lambda stage, *_, stages=stages: stages.add(stage))
        assert stages == {"reading the model", "scheduling"}
        assert refitted.fingerprint == fresh.fingerprint != built.fingerprint
        assert (schedule_of(refitted), refitted.inputs) == (schedule_of(built), built.inputs)
        assert_same_bits(refitted.run(IMAGES), fresh.run(IMAGES))
        assert_same_bits(engine.run(IMAGES), before)


def test_refit_keeps_tuned_kernels(gpu):
    built = isobit.build(wide(), target=gpu, precision="fp16", shapes={"x": (512, 64)}, tune="full", cache=False)
    stages = set()
    refitted = isobit.refit(built, reweighted(wide()), progress=lambda stage, *_: stages.add(stage))
    assert (stages, schedule_of(refitted)) == ({"reading the model", "scheduling"}, schedule_of(built))


def test_refit_decides_precision_again():
    """These weights are too large for 16 bits, which those of the engine were not."""
    model = reweighted(wide(), 1e6)
    refitted = isobit.refit(isobit.build(wide(), target="cpu", precision="fp16"), model)
    assert_same_bits(refitted.run(X), isobit.build(model, target="cpu", precision="fp16").run(X))
    calibrated = isobit.build(wide(), target="cpu", precision="fp16", calibrate=X)
    model = reweighted(wide(), 3e4)
    fresh = isobit.build(model, target="cpu", precision="fp16", calibrate=X)
    assert isobit.refit(calibrated, model, calibrate=X).fingerprint == fresh.fingerprint
    with pytest.raises(isobit.Error, match="Pass calibrate"):
        isobit.refit(isobit.load(calibrated.serialize(), target="cpu"), model)
    with pytest.raises(isobit.Error, match="without calibrate"):
        isobit.refit(refitted, model, calibrate=X)
    with pytest.raises(isobit.Error, match=r"float32\[\?, 8\].*float32\[\?, 64\].*build a new engine"):
        isobit.refit(refitted, graphs.dense())


@pytest.mark.parametrize("precision", ["model", "fp16"])
def test_saving_unpacks_every_bit_of_the_weights(precision):
    """A CPU engine holds its weights only packed. These have every kind of NaN, ragged sizes and merged siblings."""
    g = graphs.Graph()
    generator = np.random.default_rng(0)
    shapes = [(64, 72), (64, 136), (64, 131), (70, 9, 3, 3), (72, 64)]
    weights = [generator.integers(0, 1 << 32, shape, np.uint32).view(np.float32) for shape in shapes]
    weights[0][0, :2] = np.uint32([0x7F800001, 0xFFA00000]).view(np.float32)
    x = g.input("x", ["n", 64])
    products = [g.Softmax(g.MatMul(x, w)) for w in weights[:3]]
    tied = g.constant(weights[4])
    tied_product = g.MatMul(g.Gather(tied, g.input("ids", [2], np.int64)), g.Transpose(tied))
    outputs = [*products, g.Conv(g.input("image", [1, 9, 5, 5]), weights[3]), tied_product, g.linear(x, 64, 256)]
    model = g.model(**{f"y{i}": y for i, y in enumerate(outputs)})
    file = isobit.build(model, target="cpu", precision=precision).serialize()
    assert all(w.tobytes() in file for w in weights)
    assert isobit.load(file, target="cpu").serialize() == file


# A process of its own, since each of these harms it.
PROLOGUE = """
import os, resource, signal, sys, time
import numpy as np
import isobit
model, cache, saved = sys.argv[1:]
def build(**options):
    return isobit.build(model, **dict(target="cpu", cache=cache, engine_cache_size=1 << 30, threads=1) | options)
def answer(engine):
    print(isobit.digest(engine.run({"x": np.ones((3, 64), np.float32)})["y"]))
def limit_files(on_signal):
    signal.signal(signal.SIGXFSZ, on_signal)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
"""


class Scene:
    """A model, and an earlier engine in the cache and in a file."""

    def __init__(self, cache, folder):
        self.cache, self.model, self.saved = cache, folder / "model.onnx", folder / "saved" / "engine.isobit"
        self.saved.parent.mkdir()
        onnx.save(wide(4096), self.model)
        cache.build(wide())[0].save(self.saved)
        self.earlier = self.files()
        ones = {"x": np.ones((3, 64), np.float32)}
        self.answer = isobit.digest(cache.build(self.model, cache=False)[0].run(ones)["y"])

    def files(self):
        return {path: path.read_bytes() for path in [*self.cache.folder.iterdir(), *self.saved.parent.iterdir()]}

    def start(self, script):
        command = [sys.executable, "-c", PROLOGUE + script, self.model, self.cache.folder, self.saved]
        return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)

    def run(self, script):
        resource.setrlimit(resource.RLIMIT_CORE, (0, resource.getrlimit(resource.RLIMIT_CORE)[1]))
        with self.start(script) as process:
            printed, complaints = process.communicate()
        return process.returncode, printed.split(), complaints


@pytest.fixture
def scene(cache, tmp_path):
    return Scene(cache, tmp_path)


@pytest.mark.parametrize("writer", ["build()", "build(cache=False).save(saved)"])
def test_a_kill_in_the_middle_of_a_write(scene, writer):
    """The kernel ends a process at once when its file passes the limit."""
    assert scene.run(f"limit_files(signal.SIG_DFL); {writer}")[0] == -signal.SIGXFSZ
    whole = {path: data for path, data in scene.files().items() if path.suffix != ".isobit-part"}
    assert whole == scene.earlier
    scene.cache.check(scene.model, hit=False)


def test_old_drafts_are_cleared_away(cache):
    cache.folder.mkdir()
    for name in ("old", "young"):
        (cache.folder / f"{name}.isobit-part").touch()
    os.utime(cache.folder / "old.isobit-part", (0, 0))
    cache.build(wide())
    assert [path.stem for path in cache.folder.glob("*.isobit-part")] == ["young"]


def test_a_disk_that_takes_no_more(scene):
    status, printed, complaints = scene.run("limit_files(signal.SIG_IGN); e = build(); answer(e); e.save(saved)")
    assert (status, printed) == (1, [scene.answer])
    assert "the cache is not writable" in complaints
    assert f"isobit.Error: cannot write '{scene.saved}'" in complaints
    assert scene.files() == scene.earlier


def test_a_read_only_cache(scene):
    # Root may write anywhere, so it gives up its capabilities.
    mortal = "import ctypes; ctypes.CDLL(None).capset((ctypes.c_uint32 * 2)(0x20080522, 0), bytes(24))\n"
    scene.cache.folder.chmod(0o555)
    status, printed, complaints = scene.run(mortal + "answer(build())")
    assert (status, printed, scene.files()) == (0, [scene.answer], scene.earlier)
    assert "the cache is not writable" in complaints
    scene.cache.folder.chmod(0o755)
    scene.cache.build(scene.model)
    scene.cache.folder.chmod(0o555)
    assert scene.run(mortal + "answer(build())") == (0, [scene.answer], "")
    scene.cache.folder.chmod(0o755)


def test_eight_processes_fill_one_cache(scene, target):
    """It has room for three of their four engines, so they also remove what others are about to read."""
    limit = 7 * scene.model.stat().st_size // 2
    script = f"""
print(flush=True)
while not os.path.exists(saved + ".go"):
    time.sleep(0.005)
for turn in range(12):
    outputs = [None, "all", ["add1_out"], ["matmul0_out"]][(turn + os.getpid()) % 4]
    answer(build(target="{target}", tune="none", outputs=outputs, engine_cache_size={limit}))
"""
    processes = [scene.start(script) for _ in range(8)]
    for process in processes:
        process.stdout.readline()
    scene.saved.with_name(scene.saved.name + ".go").touch()
    for process in processes:
        assert process.communicate() == (f"{scene.answer}\n" * 12, "")
    assert 0 < sum(entry.stat().st_size for entry in scene.cache.entries()) <= limit
    assert not list(scene.cache.folder.glob("*.isobit-part"))


def test_a_cpu_engine_has_its_weights_in_memory_once(scene):
    g = graphs.Graph()
    x = g.input("x", ["batch", 1024])
    for layer in range(32):
        x = g.MatMul(x, np.random.default_rng(layer).random((1024, 1024), np.float32) / 512)
    onnx.save(g.model(y=x), scene.model)
    script = """
def peak():
    return int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) * 1024
before = peak()
{}.run(dict(x=np.ones((1, 1024), np.float32)))
print(peak() - before)
"""
    scene.cache.build(scene.model, cache=False)[0].save(scene.saved)
    for way in ["build()", "build()", "isobit.load(saved, target='cpu', threads=1)"]:
        _, (growth,), _ = scene.run(script.format(way))
        assert 0.9 < int(growth) / scene.model.stat().st_size < 1.4
    for path in [scene.model, scene.saved, *scene.cache.entries()]:
        path.unlink()


def test_gpu_memory_running_out(gpu):
    """The outer product of 2²⁰ elements with themselves takes 4 TiB."""
    g = graphs.Graph()
    x = g.input("x", ["n", 1])
    outer = g.MatMul(x, g.Transpose(x))
    small, huge = {"x": np.ones((4, 1), np.float32)}, {"x": np.ones((1 << 20, 1), np.float32)}
    profile = {"x": ((1, 1), (4, 1), (1 << 20, 1))}
    for y, shapes in [(outer, None), (g.MatMul(outer, x), None), (g.MatMul(outer, x), profile)]:
        engine = isobit.build(g.model(y=y), target=gpu, shapes=shapes, tune="none")
        before = engine.run(small)
        with pytest.raises(isobit.Error, match=r"allocate \d+ bytes.*memory"):
            engine.run(huge)
        assert_same_bits(engine.run(small), before)


def test_weights_do_not_become_readable_to_others(tmp_path, monkeypatch):
    monkeypatch.delenv("ISOBIT_CACHE", raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "caches"))
    engine = isobit.build(graphs.dense(), target="cpu")
    assert (tmp_path / "caches" / "isobit").stat().st_mode & 0o777 == 0o700
    path = tmp_path / "private.isobit"
    path.touch()
    for mode in (0o600, 0o664):
        path.chmod(mode)
        engine.save(path)
        assert path.stat().st_mode & 0o777 == mode
