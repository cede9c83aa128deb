"""`isobit check` and `isobit reduce`, their files, and the real Polygraphy at the other end of them."""

import base64
import json
import logging
import os
import pickle
import shutil
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import onnx
import pytest

import graphs
import isobit
from benchmarks import export, seeded, zoo
from bits import assert_same_bits
from graphs import Graph
from isobit import cli
from isobit._check import files

X = seeded.normal("x", (3, 8))

# isobit, but for one node, whose result is 1% too large.
FAULTY_RUNNER = """
import numpy as np, onnx, isobit

def run(data, inputs):
    model = onnx.load_from_string(data)
    for i, node in enumerate(model.graph.node):
        if node.name == {node!r}:
            model.graph.node.insert(i + 1, onnx.helper.make_node("Mul", ["before", "factor"], [node.output[0]]))
            model.graph.initializer.append(onnx.numpy_helper.from_array(np.float32(1.01), "factor"))
            node.output[0] = "before"
            break
    return isobit.build(model, target="cpu", cache=False).run(inputs)
"""


@pytest.fixture(autouse=True)
def _in_a_folder_with_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(map(os.path.abspath, sys.path)))
    onnx.save(graphs.dense(), "dense.onnx")
    np.savez("inputs.npz", x=X)


@pytest.fixture
def command(capsys, monkeypatch):
    """In this process, which saves starting a hundred others."""

    def run(line, *more, status=0):
        monkeypatch.setattr(sys, "argv", ["isobit", *line.split(), *more])
        monkeypatch.setattr(warnings, "formatwarning", warnings.formatwarning)
        monkeypatch.setattr(logging.getLogger("isobit"), "level", logging.INFO)
        capsys.readouterr()
        with pytest.raises(SystemExit) as ended:
            cli.main()
        out, err = capsys.readouterr()
        assert ended.value.code == status, out + err
        return json.loads(out) if "--json" in line else out + err

    return run


def polygraphy(line, status=0):
    """In this process too, since it imports PyTorch."""
    assert pytest.importorskip("polygraphy.tools._main").main(line.split()) == status


def dense(x):
    return isobit.build("dense.onnx", target="cpu").run({"x": x})["y"]


def test_as_a_user_runs_it():
    line = "check dense.onnx --trt --onnxrt --fp16 --pool-limit workspace:1G --seed 3 --html report.html"
    result = subprocess.run([sys.executable, "-m", "isobit", *line.split()], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert result.stdout.startswith("ROUNDING: isobit differs")
    for words in (
        "isobit against onnxruntime",
        "mismatches",
        "largest",
        "cosine",
        "passes with",
        "seed 3",
        "would be caught",
    ):
        assert words in result.stdout
    assert "note: --trt selects isobit" in result.stderr
    assert "warning: --pool-limit is ignored" in result.stderr
    assert "<h1>Rounding</h1>" in Path("report.html").read_text()


def test_the_exit_status(command):
    np.savez("wrong.npz", y=dense(X) + 0.01)
    line = "check dense.onnx --inputs inputs.npz --load-outputs wrong.npz"
    assert command(line, status=1).startswith("WRONG")
    assert command(f"{line} --abs-tol=0.02").startswith("WRONG")
    command(f"{line} --atol 1 y:0.001", status=1)
    command("check dense.onnx --inputs inputs.npz --fp16 --atol 1e-7 --rtol 1e-7", status=1)
    np.savez("more.npz", y=dense(X) + 0.01, z=X)
    assert "lacks z" in command("check --load-outputs wrong.npz more.npz", status=1)
    np.savez("infinite.npz", x=np.where(X.max() == X, np.float32(np.inf), X))
    command("check dense.onnx --inputs infinite.npz")
    assert "NaN or infinite" in command("check dense.onnx --inputs infinite.npz --validate", status=1)


def test_the_printed_tolerances_pass_and_smaller_ones_do_not(command):
    line = "check dense.onnx --inputs inputs.npz --fp16"
    (row,) = (row for row in command(line).splitlines() if "passes with" in row)
    atol, rtol, both = (float(part.replace("=", " ").split()[-1]) for part in row.split(", "))
    for factor, status in ((1, 0), (0.8, 1)):
        for a, r in ((atol, 0), (0, rtol), (both, both)):
            command(f"{line} --atol {a * factor} --rtol {r * factor}", status=status)


@pytest.mark.parametrize(
    "source", ["x=big_endian.npy", "fortran.npy", "double.npz", "named.pb", "x=plain.pb", "plain.pb", "set"]
)
def test_inputs_in_any_form(command, source):
    np.save("big_endian.npy", X.astype(">f4"))
    np.save("fortran.npy", np.asfortranarray(X))
    np.savez_compressed("double.npz", x=np.asfortranarray(X.astype(">f8")))
    Path("set").mkdir()
    for path, name in (("named.pb", "x"), ("plain.pb", None), ("set/input_0.pb", None)):
        onnx.save_tensor(onnx.numpy_helper.from_array(X, name), path)
    np.save("y.npy", np.asfortranarray(dense(X).astype(">f4")))
    command(f"check dense.onnx --inputs {source} --isobit --load-outputs y.npy --atol 0 --rtol 0 --save-inputs out.npz")
    assert_same_bits(np.load("out.npz")["x"], X)


def test_nothing_is_unpickled(command):
    class Trap:
        def __reduce__(self):
            return os.mkdir, ("unpickled",)

    np.save("objects.npy", np.array([Trap()]), allow_pickle=True)
    np.savez("objects.npz", x=np.array([Trap()]))
    Path("pickle.npy").write_bytes(pickle.dumps(Trap()))
    for name, kind, key in (("objects", "ndarray", "array"), ("pickle", "Tensor", "tensor")):
        data = base64.b64encode(Path(f"{name}.npy").read_bytes()).decode()
        Path(f"{name}.json").write_text(json.dumps([{"x": {key: data, "polygraphy_class": kind}}]))
    for source in ("objects.npy", "objects.npz", "pickle.npy", "objects.json"):
        assert "no plain NumPy arrays" in command(f"check dense.onnx --inputs {source}", status=2)
    assert "which is a pickle" in command("check dense.onnx --inputs pickle.json", status=2)
    assert not Path("unpickled").exists()


def test_a_data_loader_script_and_generated_inputs(command):
    Path("data.py").write_text(
        "import numpy as np\n"
        "def load_data():\n"
        "    x = np.zeros((2, 8), np.float32)\n"
        "    for i in range(3):\n"
        "        x[:] = i\n"
        "        yield {'x': x}\n"
        "def other():\n"
        "    return [{'x': np.ones((5, 8))}]\n"
    )

    def saved(options, *more):
        command(f"check dense.onnx --save-inputs saved.json {options}", *more)
        return [sample["x"] for sample in files.read_inputs(["saved.json"], ["x"])]

    assert [x.mean() for x in saved("--data-loader-script data.py")] == [0, 1, 2]
    assert [x.shape for x in saved("--data-loader-script data.py:other")] == [(5, 8)]
    for shapes in ("--input-shapes x:[40,8]", "--shapes x=40x8", "--inputs x:[40, 8]"):
        first, second = saved(f"{shapes} --iterations 2 --val-range [0,1] x:[-3, -2]")
        assert first.shape == (40, 8)
        assert -3 <= first.min() < -2.9 < -2.1 < first.max() <= -2
        assert not np.array_equal(first, second)


@pytest.mark.parametrize("suffix", [".json", ""], ids=["files", "folders"])
def test_polygraphy_and_isobit_read_each_others_files(command, suffix):
    common = "dense.onnx --input-shapes x:[3,8] --iterations 2"
    saving = f"--save-inputs theirs_in{suffix} --save-outputs theirs{suffix}"
    polygraphy(f"run {common} --onnxrt --val-range [-2,2] --onnx-outputs mark all {saving}")
    report = command(f"check dense.onnx --load-inputs theirs_in{suffix} --load-outputs theirs{suffix} --json")
    assert [result["verdict"] for result in report["results"]] == ["rounding"] * 2
    assert sum(bool(tensor["judgement"]) for tensor in report["results"][1]["tensors"]) == 4

    command(f"check {common} --trt --fp16 --val-range [-2,2] --save-inputs ours_in{suffix} --save-outputs ours{suffix}")
    line = f"run dense.onnx --onnxrt --load-inputs ours_in{suffix} --load-outputs ours{suffix}"
    polygraphy(f"{line} --atol 1e-2")
    polygraphy(f"{line} --atol 1e-6 --rtol 1e-6", status=1)
    for ours, theirs in zip(*(files.read_inputs([f"{who}_in{suffix}"], []) for who in ("ours", "theirs")), strict=True):
        assert_same_bits(ours, theirs)


@pytest.mark.parametrize("statistic", ["elemwise", "max", "mean", "median", "quantile"])
def test_tolerances_mean_what_they_do_in_polygraphy(command, statistic):
    comparator = pytest.importorskip("polygraphy.comparator")
    expected = seeded.normal("expected", (50,)) * np.logspace(-2, 2, 50, dtype=np.float32)
    actual = expected + seeded.normal("error", (50,)) * np.sqrt(np.abs(expected)) / 100
    files.write_results(Path("both.json"), {"a": [{"y": actual}], "b": [{"y": expected}]})
    (_, (first,)), (_, (second,)) = comparator.RunResults.load("both.json")
    outcomes = set()
    for atol, rtol in ((0.001, 0.001), (0.03, 0.03), (0.01, 0.001), (0.001, 0.012), (0.1, 0.0), (0.0, 0.5), (0.5, 0.0)):
        compare = comparator.CompareFunc.simple(atol=atol, rtol=rtol, check_error_stat=statistic, error_quantile=0.9)
        outcomes.add(passes := bool(compare(first, second)["y"]))
        options = f"--atol {atol} --rtol {rtol} --check-error-stat {statistic} --error-quantile 0.9"
        command(f"check --load-outputs both.json {options}", status=0 if passes else 1)
    assert outcomes == {True, False}


def test_polygraphys_older_markers():
    def marked(kind, **fields):
        return {**fields, f"__polygraphy_encoded_{kind}": "polygraphy_serialized_json_type"}

    array = marked("ndarray", array=Path("inputs.npz").read_bytes().decode("latin-1"))
    iteration = marked(
        "IterationResult", outputs={"y": marked("LazyNumpyArray", values=array)}, runtime=0, runner_name="trt"
    )
    Path("old.json").write_text(json.dumps(marked("RunResults", lst=[["trt", [iteration]]])))
    assert_same_bits(files.read_results(["old.json"], ["y"])["trt"][0]["y"], X)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--int8", "--int8 is not supported"),
        ("--atoll 1", "--atol"),
        ("--atol y:much", "--atol y:much cannot be read"),
        ("--atol z:1", "names 'z'"),
        ("--atol 1 --check-error-stat worst", "'worst' is not known"),
        ("--val-range [2,1]", "cannot be read"),
        ("--input-shapes z:[1]", "'z' is not an input"),
        ("--input-shapes x:[1,9]", "[1, 9]"),
        ("--fp16 --bf16", "choose one"),
        ("--onnx-outputs absent", "matches no tensor"),
        ("--inputs absent.npz", "absent.npz"),
        ("--inputs cut.json", "is not a file of inputs"),
        ("--inputs other.npz", "no plain NumPy arrays"),
        ("--inputs cut.pb", "is not an ONNX tensor"),
        ("--load-outputs inputs.json", "is not a file of outputs"),
        ("--load-outputs inputs.npz", "none of the model's outputs"),
        ("--iterations 2 --load-outputs inputs.npz", "holds 1 iterations for 2"),
        ("--data-loader-script empty.py", "defines no function load_data"),
        ("--onnxrt --providers abacus", "no provider like 'abacus'"),
        ("--html absent/report.html", "the folder absent does not exist"),
    ],
)
def test_bad_usage(command, options, message):
    files.write_inputs(Path("inputs.json"), [{"x": X}])
    Path("cut.json").write_bytes(Path("inputs.json").read_bytes()[:-9])
    Path("cut.pb").write_bytes(onnx.numpy_helper.from_array(X).SerializeToString()[:-9])
    Path("empty.py").touch()
    shutil.move(shutil.make_archive("other", "zip", base_dir="empty.py"), "other.npz")
    assert message in command(f"check dense.onnx {options}", status=2)


@pytest.mark.parametrize("name", ["x", "a=b"])
def test_equals_signs_in_paths_and_names(command, name):
    g = Graph()
    Path("lr=0.1").mkdir()
    onnx.save(g.model(**{f"y{name}": g.Neg(g.input(name, ["n", 8]))}), "lr=0.1/m.onnx")
    np.save("lr=0.1/x.npy", X)
    np.savez("lr=0.1/x.npz", **{name: X})
    for source in (f"{name}=lr=0.1/x.npy", "lr=0.1/x.npz"):
        command(f"run lr=0.1/m.onnx --inputs {source} --shapes {name}=3x8 --save lr=0.1/y.npy")
        assert_same_bits(np.load("lr=0.1/y.npy"), -X)
        command(f"build lr=0.1/m.onnx --precision fp16 --calibrate {source}")
        command(f"check lr=0.1/m.onnx --inputs={source} --load-outputs y{name}=lr=0.1/y.npy")
    command(f"check lr=0.1/m.onnx --shapes {name}=3x8")
    assert "'lr=0.1/absent.npy'" in command("run dense.onnx --inputs x=lr=0.1/absent.npy", status=2)


@pytest.mark.parametrize("suffix", [".npy", ".NPY", ".npz", ".pb", ".json"])
def test_a_saved_file_has_the_format_of_its_suffix(command, suffix):
    read = {
        ".npy": np.load,
        ".npz": lambda path: next(iter(np.load(path).values())),
        ".pb": lambda path: onnx.numpy_helper.to_array(onnx.load_tensor(path, "protobuf")),
        ".json": lambda path: json.loads(Path(path).read_text()) and files.read_results([path], [])["isobit"][0]["y"],
    }[suffix.lower()]
    command(f"run dense.onnx --target cpu --inputs inputs.npz --save a{suffix}")
    command(f"check dense.onnx --target cpu --inputs inputs.npz --save-outputs b{suffix} --save-inputs x{suffix}")
    for stem in "ab":
        assert_same_bits(read(stem + suffix), dense(X))
    assert_same_bits(files.read_inputs([f"x{suffix}"], ["x"])[0]["x"], X)


@pytest.mark.parametrize(
    "line",
    [
        "run dense.onnx --outputs all --save out.npy",
        "run dense.onnx --save out.csv",
        "build dense.onnx --save out.onnx",
        "bench dense.onnx --trace out.html",
        "check dense.onnx --iterations 2 --save-inputs out.npy",
        "check dense.onnx --save-outputs out.pt",
        "check dense.onnx --html out.json",
        "reduce dense.onnx -o out.npz",
    ],
)
def test_a_suffix_that_cannot_be_honoured_is_refused(command, line):
    assert line.rpartition(".")[2] in command(line, status=2)
    assert not list(Path().glob("out.*"))


@pytest.mark.parametrize(
    ("flag", "script", "words"),
    [
        ("--data-loader-script", "def load_data():\n    yield {'x': undefined}", "line 2"),
        ("--data-loader-script", "def load_data(:", "SyntaxError"),
        ("--data-loader-script", "import absent_package", "ModuleNotFoundError"),
        ("--data-loader-script", "def load_data():\n    raise SystemExit(0)", "SystemExit"),
        ("--runner", "def run(model, inputs):\n    return 1 / 0", "ZeroDivisionError"),
        ("--runner", "def run():\n    pass", "TypeError"),
        ("--runner", "raise SystemExit(1)", "SystemExit"),
        ("--runner", "ys = [[[0.0] * 5]]\ndef run(*_):\n    return {'y': __import__('numpy').array(ys.pop())}", "pop"),
    ],
)
@pytest.mark.parametrize("verb", ["check", "reduce"])
def test_an_error_in_a_script_is_no_failed_check(command, verb, flag, script, words):
    Path("mine.py").write_text(script)
    printed = command(f"{verb} dense.onnx {flag} mine.py", status=2)
    assert "error: mine.py failed" in printed
    assert words in printed


def test_a_verdict_is_printed_before_the_next_runner_starts(command):
    Path("late.py").write_text("def run(model, inputs):\n    print('the second runner')\n    raise OSError")
    printed = command("check dense.onnx --isobit --runner late.py", status=2)
    assert printed.startswith("ROUNDING: isobit")
    assert printed.index("Limit") < printed.index("the second runner")


def test_no_command_prints_a_name_s_control_characters(command):
    name = "a\x1b[31m\r\x07\x9b\u202e\nforged"
    g = Graph()
    g.Tanh(g.input(name, [f"n{name}", 8]))
    g.nodes[-1].name = name
    model = g.model(**{f"y{name}": g.nodes[-1].output[0]})
    onnx.save(model, "odd.onnx")
    model.graph.node[0].op_type = name
    onnx.save(model, "bad.onnx")
    lines = {"inspect odd.onnx": 0, "inspect odd.onnx dense.onnx": 1, "run odd.onnx": 0, "check odd.onnx --onnxrt": 0}
    lines |= {"bench odd.onnx --profile": 0, "build bad.onnx": 2, "check odd.onnx --inputs inputs.npz": 2}
    for line, status in lines.items():
        printed = command(line, status=status)
        assert r"a\x1b[31m" in printed, line
        assert all(row.isprintable() and not row.startswith("forged") for row in printed.split("\n")), line


def test_external_data(command):
    Path("far").mkdir()
    onnx.save(graphs.dense(), "far/dense.onnx", save_as_external_data=True, size_threshold=0)
    report = command("check far/dense.onnx --onnxrt --isobit --json")
    assert all(tensor["judgement"] for result in report["results"] for tensor in result["tensors"])


@pytest.mark.parametrize("options", ["", "--outputs-only"])
def test_reduce_by_the_verdict(command, options):
    onnx.save(graphs.convnet(), "convnet.onnx")
    Path("faulty.py").write_text(FAULTY_RUNNER.format(node="conv7"))
    found = command(f"reduce convnet.onnx --runner faulty.py -o small.onnx --json {options}")
    assert found["nodes"] == [{"name": "conv7", "type": "Conv"}]
    onnx.checker.check_model("small.onnx", full_check=True)
    assert "goes wrong at 'conv7'" in command("check small.onnx --inputs small.npz --runner faulty.py", status=1)
    command("check small.onnx --inputs small.npz")
    assert "would be overwritten" in command("reduce convnet.onnx --inputs small.npz -o small.onnx", status=2)
    assert "nothing to reduce" in command("reduce small.onnx", status=2)


def test_reduce_an_overflow(command):
    g = Graph()
    large = g.MatMul(g.Mul(g.Tanh(g.input("x", [8, 32])), 1000.0), g.weights(32, 32, fan_in=1e-4))
    onnx.save(g.model(y=g.Sub(g.Relu(large), 1.0)), "large.onnx")
    assert command("reduce large.onnx --fp16 --json")["nodes"] == [{"name": "matmul2", "type": "MatMul"}]


def test_reduce_by_a_command(command):
    onnx.save(graphs.convnet(), "convnet.onnx")
    # The fault needs two nodes that are not neighbours. Without the first of them, the command fails in another way.
    script = "m=polygraphy_debug; grep -q MaxPool $m.onnx && test -f $m.npz || exit 3; ! grep -q Sigmoid $m.onnx"
    found = command("reduce convnet.onnx --json --fail-code 1 --check sh -c", script)
    assert [node["type"] for node in found["nodes"]] == ["MaxPool", "Sigmoid"]
    assert isobit.check("reduced.onnx", dict(np.load("reduced.npz"))).passed
    assert not list(Path().glob("polygraphy_debug*"))
    assert "does not fail on the whole model" in command("reduce convnet.onnx --check true", status=2)
    assert "does not fail" in command("reduce convnet.onnx --fail-regex segfault --check false", status=2)


@pytest.mark.full
def test_a_fault_in_resnet50_is_named_and_reduced(command):
    model, node = export.onnx_file("resnet50"), "/layer3/layer3.2/conv2/Conv"
    np.savez("image.npz", **zoo.inputs("resnet50"))
    Path("faulty.py").write_text(FAULTY_RUNNER.format(node=node))
    assert command(f"check {model} --inputs image.npz --runner faulty.py --json", status=1)["node"] == node
    assert command(f"reduce {model} --inputs image.npz --runner faulty.py --json")["nodes"] == [
        {"name": node, "type": "Conv"}
    ]


NAME = "<img src=x onerror=\"document.title='ran'\"></svg><script>document.title='ran'</script>\x1b[2J{{7*7}}"


def report_with_markup_in_its_names():
    g = Graph()
    g.Relu(g.linear(g.input("x", [30, 8]), 8, 40), name=NAME)
    g.nodes[-1].name = NAME
    model = g.model(**{NAME: NAME})
    inputs = {"x": seeded.normal("x", (30, 8))}
    tensors = isobit.build(model, target="cpu", outputs="all").run(inputs)
    tensors[NAME][8:16, 16:24] = -1
    return isobit.check(model, inputs, tensors, against="isobit")


def test_names_stay_text():
    report = report_with_markup_in_its_names()
    report.save_html("report.html")
    page = Path("report.html").read_text()
    assert (report.node, "\x1b" in str(report)) == (NAME, False)
    assert "<script" not in page
    assert "<img" not in page


@pytest.mark.full
@pytest.mark.parametrize("width", [1200, 380])
def test_the_page_in_a_browser(width):
    from playwright.sync_api import sync_playwright

    report_with_markup_in_its_names().save_html("report.html")
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page(
            viewport={"width": width, "height": 800}, offline=True
        )
        requests, messages = [], []
        page.on("request", lambda request: requests.append(request.url))
        page.on("console", lambda message: messages.append(message.text))
        page.goto(Path("report.html").resolve().as_uri())
        assert (len(requests), messages, page.title()) == (1, [], "wrong: the model (isobit check)")
        assert page.locator("h1").all_inner_texts() == ["Wrong", "Rounding"]
        assert NAME in page.locator(".verdict p").first.text_content()
        assert page.locator("img, script").count() == 0
        assert page.evaluate("document.documentElement.scrollWidth") <= width

        def box(selector):
            return page.locator(selector).first.bounding_box()

        assert box(".local circle.wrong")["y"] < box(".local .limit")["y"] < box(".local circle.rounding")["y"]
        assert box("section:first-of-type .bars .bad >> nth=-1")["height"] > 10
        whole, tile = box(".map"), box(".map .shade7")
        place = [
            (tile["x"] - whole["x"]) / whole["width"],
            (tile["y"] - whole["y"]) / whole["height"],
            tile["width"] / whole["width"],
        ]
        assert place == pytest.approx([16 / 40, 8 / 30, 8 / 40], abs=0.02)
