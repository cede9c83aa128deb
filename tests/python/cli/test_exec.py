"""isobit-exec, flag by flag."""

import json
import re
import statistics
import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest

import graphs
import isobit
import native
from benchmarks import seeded
from bits import assert_same_bits

X = seeded.normal("x", (3, 8))
QUICK = {"--warmUp": "0", "--duration": "0", "--builderOptimizationLevel": "0", "--target": "cpu", "--cpuThreads": "1"}


@pytest.fixture(autouse=True)
def _in_a_folder_with_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(graphs.dense(), "dense.onnx")
    X.tofile("x.bin")


def execute(line, status=0):
    quick = [f"{flag}={value}" for flag, value in QUICK.items() if flag not in line]
    result = native.run(native.built("isobit-exec"), *line.split(), *quick, status=status)
    assert result.stdout.endswith(f"&&&& {'FAILED' if status else 'PASSED'} isobit-exec\n")
    return result


def read_json(path):
    return json.loads(Path(path).read_text())


def exported(path="y.json", dtype=np.float32):
    return {
        y["name"]: np.array(y["values"], dtype).reshape([int(size) for size in y["dimensions"].split("x") if size])
        for y in read_json(path)
    }


def described(line):
    execute(f"--onnx=dense.onnx --saveEngine=dense.plan --skipInference {line}")
    return isobit.load("dense.plan", target="cpu").describe()


@pytest.mark.parametrize(
    ("flags", "precision"),
    [
        ("", "model"),
        ("--fp16", "fp16"),
        ("--bf16", "bf16"),
        ("--tf32", "tf32"),
        ("--noTF32", "model"),
        ("--fp16=false --int8=0", "model"),
        ("--fp16=false --bf16=true", "bf16"),
        ("--stronglyTyped", "model"),
    ],
)
def test_a_build_has_the_bits_of_isobit_build(target, flags, precision):
    result = execute(
        f"--onnx=dense.onnx {flags} --target={target} --shapes=x:3x8 --loadInputs=x:x.bin --exportOutput=y.json"
    )
    engine = isobit.build("dense.onnx", target=target, precision=precision, tune="none")
    assert_same_bits(exported(), engine.run({"x": X}))
    assert engine.fingerprint in result.stdout
    assert not result.stderr


@pytest.mark.parametrize("flags", ["--useCudaGraph --noDataTransfers", "--includeDataTransfers --device=0"])
def test_save_then_load(target, flags):
    ranges = "--minShapes=x:1x8 --optShapes=x:2x8 --maxShapes=x:4x8"
    built = execute(f"--onnx=dense.onnx --target={target} {ranges} --saveEngine=dense.plan --skipInference")
    assert "Throughput" not in built.stdout
    load = f"--loadEngine=dense.plan --target={target} {flags}"
    assert "float32 [2, 8], random" in execute(load).stdout
    execute(f"{load} --shapes=x:3x8 --loadInputs=x:x.bin --exportOutput=y.json --exportTimes=times.json")
    assert_same_bits(exported(), isobit.load("dense.plan", target=target).run({"x": X}))
    is_copied = target == "cuda" and "include" in flags
    assert {(run["h2dMs"] > 0, run["d2hMs"] > 0) for run in read_json("times.json")} == {(is_copied, is_copied)}
    assert "outside the engine's shape profile" in execute(f"{load} --shapes=x:5x8", status=2).stderr


@pytest.mark.parametrize(
    ("flags", "batches"),
    [
        ("--shapes=x:3x8", [3, 3, 3]),
        ("--optShapes=x:2x8", [2, 2, 2]),
        ("--optShapes=x:2x8 --maxShapes=x:4x8", [2, 2, 4]),
        ("--minShapes=*:1x8 --maxShapes=x:4x8", [1, 1, 4]),
        ("--maxShapes=x:4x8", [4, 4, 4]),
        ("--minShapes=x:1x8 --optShapes='x':2x8 --maxShapes=x:4x8 --shapes=x:3x8", [1, 2, 4]),
    ],
)
def test_shapes_make_the_profile(flags, batches):
    wanted = {bound: [batch, 8] for bound, batch in zip(("min", "opt", "max"), batches, strict=True)}
    assert described(flags)["profiles"] == [{"x": wanted}]


def test_several_inputs_with_any_names_and_a_size_from_data(target):
    g = graphs.Graph()
    onnx.save(g.model(y=g.NonZero(g.Greater(g.input("a:0", ["n", 8]), g.input("b,c", [])))), "two.onnx")
    np.float32(0.5).tofile("half.bin")
    inputs = "--shapes=a:0:3x8,'b,c':scalar --loadInputs='a:0':x.bin,'b,c':half.bin"
    execute(f"--onnx=two.onnx --target={target} {inputs} --exportOutput=y.json")
    assert_same_bits(exported(dtype=np.int64)["y"], np.array(np.nonzero(X > 0.5)))


def test_a_path_may_hold_colons_and_equals_signs():
    Path("lr=0.1_12:30").mkdir()
    X.tofile("lr=0.1_12:30/x.bin")
    execute("--onnx=dense.onnx --shapes=x:3x8 --loadInputs=x:lr=0.1_12:30/x.bin --exportOutput=lr=0.1_12:30/y.json")
    assert_same_bits(exported("lr=0.1_12:30/y.json"), isobit.build("dense.onnx", target="cpu").run({"x": X}))


def test_names_stay_text_and_exports_are_strict_json():
    name = 'é"\x1b[2J\r\x7f\x9b\u202e'
    g = graphs.Graph()
    g.Div(np.float32([1, -1, 0, -0.0]), g.Mul(g.Abs(g.input(name, [4])), np.float32([0, 0, 0, 1])))
    g.nodes[-1].name = name
    onnx.save(g.model(**{f"y{name}": g.nodes[-1].output[0]}), "odd.onnx")
    for line, status in (("--dumpProfile --dumpOutput --verbose --exportOutput=y.json", 0), ("--shapes=z:1", 2)):
        result = execute(f"--onnx=odd.onnx {line}", status)
        assert all(row.isprintable() for row in (result.stdout + result.stderr).split("\n"))
        assert r'é"\x1b[2J\x0d\x7f\x9b\u202e' in (result.stderr if status else result.stdout)
    assert read_json("y.json")[0]["values"] == ["Infinity", "-Infinity", "NaN", 0]
    assert np.signbit(exported()[f"y{name}"][3])


def test_open_sizes_run_as_one_with_a_warning():
    result = execute("--onnx=dense.onnx --dumpOutput")
    assert "[W] Input 'x' has open sizes, and runs as [1, 8]" in result.stderr
    assert '"dimensions": "1x5"' in result.stdout


@pytest.mark.parametrize(("level", "tune"), [(0, "none"), (1, "fast"), (3, "fast"), (4, "full"), (5, "full")])
def test_the_optimization_level_is_the_tuning(level, tune):
    assert f"tune {tune}" in execute(f"--onnx=dense.onnx --skipInference --builderOptimizationLevel={level}").stdout


def test_the_summary_is_that_of_the_exported_times(target):
    result = execute(f"--onnx=dense.onnx --target={target} --iterations=200 --exportTimes=times.json")
    runs = read_json("times.json")
    times = sorted(run["latencyMs"] for run in runs)
    assert len(times) == 200
    assert times[0] > 0
    printed = dict(re.findall(r"(\S+) = (\S+) ms", re.search(r"\] Latency: (.*)", result.stdout)[1]))
    wanted = {"min": times[0], "max": times[-1], "mean": statistics.mean(times), "median": statistics.median(times)}
    wanted |= {f"percentile({share}%)": times[2 * share - 1] for share in (90, 95, 99)}
    assert {name: float(time) for name, time in printed.items()} == pytest.approx(wanted, rel=1e-5)
    seconds = (runs[-1]["endD2hMs"] - runs[0]["startH2dMs"]) / 1000
    assert float(re.search(r"Throughput: (\S+) qps", result.stdout)[1]) == pytest.approx(200 / seconds, rel=1e-5)
    assert ("GPU Compute Time" in result.stdout) == (target == "cuda")


def test_duration_and_warm_up_are_lower_bounds():
    result = execute(
        "--onnx=dense.onnx --shapes=x:4096x8 --iterations=1 --duration=0.2 --warmUp=30 --exportTimes=t.json"
    )
    assert f"Timing trace has {len(read_json('t.json'))} queries" in result.stdout
    assert float(re.search(r"Warmup completed \d+ queries over (\S+) ms", result.stdout)[1]) >= 30
    assert float(re.search(r"Timing trace has \d+ queries over (\S+) s", result.stdout)[1]) >= 0.2


def test_the_profile_names_the_nodes(target):
    result = execute(f"--onnx=dense.onnx --target={target} --dumpProfile")
    assert re.search(r"=== Profile ===\n.*\n.*100\.0  contraction: matmul0 \+ add1 \+ relu2", result.stdout)


def test_the_kernels_and_their_times_are_exported(target):
    dumps = "--dumpLayerInfo --dumpOptimizationProfile --exportLayerInfo=layers.json --exportProfile=profile.json"
    result = execute(f"--onnx=dense.onnx --target={target} --shapes=x:3x8 {dumps}")
    name = "contraction: matmul0 + add1 + relu2"
    assert f"=== Layers ===\n[I] {name} (" in result.stdout
    assert "Profile 0, input x: min 3x8, opt 3x8, max 3x8" in result.stdout
    assert [layer["Name"] for layer in read_json("layers.json")["Layers"]] == [name]
    _, timed = read_json("profile.json")
    assert (timed["name"], timed["percentage"], timed["averageMs"] > 0) == (name, pytest.approx(100), True)


@pytest.mark.parametrize(
    ("flags", "options"),
    [
        ("--int8", {"quantize": "int8"}),
        ("--best", {"quantize": "int8", "precision": "fp16"}),
        ("--fp8 --bf16", {"quantize": "fp8", "precision": "bf16"}),
        ("--int4", {"quantize": "int4", "calibrate": None}),
    ],
)
def test_loaded_inputs_are_the_samples_to_quantise_by(flags, options):
    onnx.save(graphs.convnet(), "convnet.onnx")
    (image := seeded.normal("image", (2, 3, 33, 31))).tofile("image.bin")
    result = execute(f"--onnx=convnet.onnx {flags} --shapes=x:2x3x33x31 --loadInputs=x:image.bin --skipInference")
    assert (
        isobit.build("convnet.onnx", target="cpu", **{"calibrate": {"x": image}} | options).fingerprint in result.stdout
    )


def test_without_samples_only_a_model_s_own_scales_are_used():
    result = execute("--onnx=dense.onnx --best --skipInference")
    assert result.stderr.startswith("[W] --best does not use INT8")
    assert isobit.build("dense.onnx", target="cpu", precision="fp16").fingerprint in result.stdout
    onnx.save(graphs.quantised_dense(), "scaled.onnx")
    result = execute("--onnx=scaled.onnx --int8 --skipInference")
    assert (isobit.build("scaled.onnx", target="cpu").fingerprint in result.stdout, result.stderr) == (True, "")


def test_several_profiles():
    flags = "--profile=0 --optShapes=x:1x8 --profile=1 --minShapes=x:2x8 --optShapes=x:3x8 --maxShapes=x:9x8"
    assert [profile["x"]["max"] for profile in described(flags)["profiles"]] == [[1, 8], [9, 8]]
    assert "float32 [3, 8], random" in execute("--loadEngine=dense.plan --useProfile=1").stdout


def test_each_stream_has_its_runs(target):
    inputs = "--shapes=x:3x8 --loadInputs=x:x.bin --exportOutput=y.json"
    execute(f"--onnx=dense.onnx --target={target} --streams=3 --iterations=7 --exportTimes=t.json {inputs}")
    assert len(read_json("t.json")) == 21
    assert_same_bits(exported(), isobit.build("dense.onnx", target=target, tune="none").run({"x": X}))


@pytest.mark.parametrize(
    ("flags", "kept"),
    [
        ("--precisionConstraints=obey --layerPrecisions=matmul0:fp32", ["matmul0"]),
        ("--layerPrecisions=*:fp32,matmul0:fp16", ["add1", "relu2", "y"]),
        ("--layerOutputTypes=a*1:fp32", ["add1"]),
    ],
)
def test_layers_stay_in_float32(flags, kept):
    wanted, plain = (isobit.build("dense.onnx", target="cpu", precision="fp16", keep_fp32=k) for k in (kept, []))
    assert described(f"--fp16 {flags}")["fingerprint"] == wanted.fingerprint != plain.fingerprint


@pytest.mark.parametrize(("inputs", "mask"), [("fp16:chw", np.int64), ("fp16:hwc+chw,int32:chw", np.int32)])
def test_inputs_and_outputs_take_other_types(target, inputs, mask):
    onnx.save(graphs.encoder(), "encoder.onnx")
    formats = f"--inputIOFormats={inputs} --outputIOFormats=fp16:chw"
    execute(f"--onnx=encoder.onnx --target={target} {formats} --saveEngine=encoder.plan")
    given = graphs.encoder_inputs([3, 5])
    x = given["x"].astype(np.float16)
    wanted = isobit.build("encoder.onnx", target=target, tune="none").run(given | {"x": x.astype(np.float32)})
    outputs = isobit.load("encoder.plan", target=target).run({"x": x, "mask": given["mask"].astype(mask)})
    assert_same_bits(outputs, {name: y.astype(np.float16) for name, y in wanted.items()})


# Those of trtexec 8.4 to 11 that no test above passes.
OTHER_FLAGS = """
accuracyAlgorithm accuracyThreshold allocationStrategy allowGPUFallback allowWeightStreaming asyncFileReader avgRuns
avgTiming batch buildDLAStandalone calibProfile consistency continue decomposableAttentions deploy directIO dryRun
dumpKernelText dumpRawBindingsToFile dumpRefit dynamicPlugins errorOnTimingCacheMiss excludeLeanRuntime explicitBatch
exposeDMA getPlanVersionOnly hardwareCompatibilityLevel helpBuildRoute heuristic idleTime ignoreParsedPluginLibs
l2LimitForTiling layerDeviceTypes leanDLLPath markDebug markUnfusedTensorsAsDebugTensors maxAuxStreams maxBatch
maxShapesCalib maxTactics minShapesCalib minTiming model noCompilationCache nvtxMode optShapesCalib output percentile
persistentCacheRatio pluginInstanceNorm preview profilingVerbosity refit refitFromOnnx remoteAutoTuningConfig restricted
runtimePlatform safe safetyPlugins saveAllDebugTensors saveAllEngines saveDebugTensors separateProfileRun setBuildRoute
setPluginsToSerialize sleepTime stripWeights tacticSources tempdir tempfileControls threads tilingOptimizationLevel
timeDeserialize timeRefit tuneBuildRouteFile tuneBuildRoutes tuningCacheFile tuningSearch tuningTimeOut uff uffInput
uffNHWC uint8AsymmetricQuantizationDLA useDLACore useManagedMemory useRuntime versionCompatible weightStreamingBudget
workspace
"""


def test_every_other_flag_of_trtexec_gets_its_reason():
    for flag in OTHER_FLAGS.split():
        line = [native.built("isobit-exec"), "--onnx=dense.onnx", "--target=cpu", "--skipInference", f"--{flag}=1"]
        result = subprocess.run(line, capture_output=True, text=True)
        start = f"[E] --{flag} is not supported: " if result.returncode else f"[W] --{flag} has no effect: "
        assert (result.stderr.startswith(start), result.stderr.count("\n")) == (True, 1), result.stderr


def test_verbose_adds_the_stages():
    assert "[V] scheduling" in execute("--onnx=dense.onnx --skipInference --verbose").stdout
    assert "[V]" not in execute("--onnx=dense.onnx --skipInference").stdout


@pytest.mark.parametrize(
    "flag", ["--memPoolSize=workspace:2g", "--sparsity=enable", "--timingCacheFile=timing.cache", "--useSpinWait"]
)
def test_a_flag_without_effect_gets_one_warning(flag):
    (warning,) = execute(f"--onnx=dense.onnx --skipInference {flag}").stderr.splitlines()
    assert warning.startswith(f"[W] {flag.partition('=')[0]} has no effect: ")


def test_what_a_script_that_generates_its_flags_writes():
    lists = "--shapes=x:3x8, --inputIOFormats=fp32:chw,"
    result = execute(f"--onnx=dense.onnx {lists} --useDLACore=-1 --weightStreamingBudget=-2 --iterations=0")
    assert "float32 [3, 8]" in result.stdout
    assert "Timing trace has 1 queries" in result.stdout


def test_a_flag_for_building_gets_a_warning_when_loading():
    fingerprint = described("--shapes=x:3x8")["fingerprint"]
    result = execute("--loadEngine=dense.plan --fp16")
    assert result.stderr.startswith("[W] --fp16 has no effect: ")
    assert fingerprint in result.stdout


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("", "--onnx=FILE or --loadEngine=FILE"),
        ("--onnx=missing.onnx", "missing.onnx"),
        ("--onnx=dense.onnx --loadEngine=dense.plan", "excludes"),
        ("--loadEngine=tensorrt.plan", "TensorRT's own"),
        ("--onnx=dense.onnx --int8", "needs scales, and isobit invents none"),
        ("--onnx=dense.onnx --inputIOFormats=fp16:hwc8", "always row-major"),
        ("--onnx=dense.onnx --outputIOFormats=int8:chw", "needs a scale"),
        ("--onnx=dense.onnx --inputIOFormats=fp16:chw,fp16:chw", "2 formats for 1 tensors"),
        ("--onnx=dense.onnx --layerPrecisions=matmul:fp32", "The nearest is 'matmul0'"),
        ("--onnx=dense.onnx --layerPrecisions=matmul0:float", "Use one of"),
        ("--onnx=dense.onnx --sparsity=force", "overwrites weights"),
        ("--onnx=dense.onnx --calib=calibration.cache", "TensorRT's scales"),
        ("--onnx=dense.onnx --profile=2 --optShapes=x:1x8", "skips a number"),
        ("--onnx=dense.onnx --useProfile=1", "no profile 1"),
        ("--onnx=dense.onnx --stronglyTyped --fp16", "excludes"),
        ("--onnx=dense.onnx --saveengin=a", "The nearest is --saveEngine"),
        ("--onnx=dense.onnx --saveEngine=./dense.onnx", "would be overwritten"),
        ("--onnx=dense.onnx --exportTimes=nowhere/t.json", "does not exist"),
        ("--onnx=dense.onnx --exportOutput=y.NPY", "would not be a .npy file"),
        ("--onnx=dense.onnx --saveEngine=other.onnx", "would not be a .onnx file"),
        ("--onnx=dense.onnx --shapes=x:3by8", "like 1x3x224x224"),
        ("--onnx=dense.onnx --shapes=3x8", "NAME:VALUE"),
        ("--onnx=dense.onnx --shapes=z:3x8", "'z', which is not an input"),
        ("--onnx=dense.onnx --loadInputs=z:x.bin", "'z', which is not an input"),
        ("--onnx=dense.onnx --shapes=x:2x8 --loadInputs=x:x.bin", "has 96 bytes.*needs 64"),
        ("--onnx=dense.onnx --memPoolSize=workspace:lots", "like 2G"),
        ("--onnx=dense.onnx --iterations=-1", "--iterations.* 0 to 1000000000"),
        ("--onnx=dense.onnx --useDLACore=0", "no back end for the DLA"),
        ("--onnx=dense.onnx --builderOptimizationLevel=6", "--builderOptimizationLevel"),
        ("--onnx=dense.onnx --target=auto --device=99", "no GPU number 99|no NVIDIA driver"),
    ],
)
def test_bad_input_is_named(line, words):
    Path("tensorrt.plan").write_bytes(b"ftrt" + bytes(99))
    assert re.search(rf"\[E\] .*({words})", execute(line, status=2).stderr)
