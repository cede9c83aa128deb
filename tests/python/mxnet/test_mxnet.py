"""The MXNet reader, without MXNet: on checkpoints that it once wrote, and on ones that are written here."""

import json
import struct
import subprocess
import sys
import zipfile

import numpy as np
import pytest

import isobit
from bits import assert_same_bits
from mxnet_files import OPERATOR_CASES, assert_matches_mxnet, checkpoint, node, params, variable
from paths import DATA, ROOT

RECORDED = DATA / "mxnet_operators.zip"
W = np.arange(6, dtype=np.float32).reshape(2, 3)
X = np.array([[1, -2, 4]], np.float32)
DENSE = [variable("data"), variable("w"), node("FullyConnected", "fc", 0, 1, num_hidden=2, no_bias=True)]


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mxnet")
    with zipfile.ZipFile(RECORDED) as archive:
        archive.extractall(folder)
    return folder


def result(path, x=X, **options):
    [y] = isobit.build(path, target="cpu", **options).run({"data": x}).values()
    return y


@pytest.mark.parametrize("case", OPERATOR_CASES)
def test_operators_give_what_mxnet_gave(target, recorded, case):
    assert_matches_mxnet(recorded / case, target)


def test_every_recorded_operator_is_documented(recorded):
    page = (ROOT / "docs" / "mxnet.md").read_text()
    used = {node["op"] for path in recorded.glob("*.json") for node in json.loads(path.read_text())["nodes"]}
    assert [name for name in used - {"null"} if f"`{name}`" not in page] == []


def test_the_first_layer_tells_the_shape_and_the_type_of_an_input(tmp_path):
    nodes = [variable("data"), node("_mul_scalar", "scaled", 0, scalar=2), variable("w")]
    nodes.append(node("Convolution", "conv", 1, 2, kernel=(1, 1), num_filter=2, num_group=2, no_bias=True))
    engine = isobit.build(checkpoint(tmp_path, nodes, w=W.astype(np.float16).reshape(2, 3, 1, 1)), target="cpu")
    assert engine.inputs == (("data", "float16", (-1, 6, -1, -1)),)
    assert engine.outputs == (("conv_output", "float16", (-1, 2, -1, -1)),)


def test_shapes_gives_an_input_another_rank(tmp_path):
    path = checkpoint(tmp_path, DENSE, w=W)
    assert_same_bits(result(path, X.reshape(1, 1, 3, 1), shapes={"data": (1, 1, 3, 1)}), X @ W.T)
    with pytest.raises(isobit.Error, match=r"'fc'.*need 3 features"):
        isobit.build(path, target="cpu", shapes={"data": (1, 2, 2)})


def test_an_input_whose_rank_nothing_tells(tmp_path):
    with pytest.raises(isobit.Error, match=r"input 'data'.*shapes"):
        result(checkpoint(tmp_path, [variable("data"), node("relu", "r", 0)]))
    assert_same_bits(result(checkpoint(tmp_path, [variable("data", __shape__=(0, 3)), node("abs", "r", 0)])), abs(X))


def test_inner_outputs_and_keep_fp32(tmp_path):
    path = checkpoint(tmp_path, [*DENSE, node("relu", "r", 2), node("negative", "r", 3)], w=W + np.float32(1e-4))
    engine = isobit.build(path, target="cpu", outputs="all", precision="fp16", keep_fp32=["FullyConnected"])
    assert [output.name for output in engine.outputs] == ["r_output", "fc_output", "r_output_1"]
    assert_same_bits(engine.run({"data": X})["r_output"], result(path))


def test_an_epoch_is_chosen_by_the_path_of_its_weights(tmp_path):
    path = checkpoint(tmp_path, DENSE, w=W)
    (tmp_path / "net-0012.params").write_bytes(params(w=-W))
    (tmp_path / "net-large-0003.params").write_bytes(b"another model")
    with pytest.raises(isobit.Error, match=r"2 epochs.*net-0000.params.*net-0012.params"):
        result(path)
    assert_same_bits(result(tmp_path / "net-0012.params"), X @ -W.T)
    (tmp_path / "net-0000.params").unlink()
    assert_same_bits(result(path), X @ -W.T)


def test_new_weights_beside_the_same_symbol_reach_the_cache_and_refit(tmp_path):
    path = checkpoint(tmp_path, DENSE, w=W)
    options = {"cache": tmp_path / "cache", "engine_cache_size": 2**20, "shapes": {"data": (1, 3, 1)}}
    engine = isobit.build(path, target="cpu", **options)
    checkpoint(tmp_path, DENSE, w=-W)
    assert_same_bits(result(path, X[..., None], **options), X @ -W.T)
    assert_same_bits(isobit.refit(engine, path).run({"data": X[..., None]})["fc_output"], X @ -W.T)


@pytest.mark.parametrize("header", [struct.pack("<3I", 2, 2, 3), struct.pack("<2I2q", 0xF993FAC8, 2, 2, 3)])
def test_files_of_early_releases(tmp_path, header):
    """Attributes under "param", Python 2's long integers, and a batch norm whose statistics are no inputs."""
    nodes = [variable("data"), variable("g"), variable("b"), node("BatchNorm", "bn", 0, 1, 2, eps=0), variable("w")]
    nodes += [node("FullyConnected", "fc", 3, 4, num_hidden="2L", no_bias=True), node("_Plus", "sum", 5, 5)]
    ones = np.ones(3, np.float32)
    path = checkpoint(tmp_path, nodes, w=W, g=7 * ones, b=ones, bn_moving_mean=3 * ones, bn_moving_var=4 * ones)
    path.write_text(path.read_text().replace('"attrs"', '"param"'))
    file = tmp_path / "net-0000.params"
    today = struct.pack("<3I2q", 0xF993FAC9, 0, 2, 2, 3)
    assert today in file.read_bytes()
    file.write_bytes(file.read_bytes().replace(today, header))
    assert_same_bits(result(path), 2 * ((X - 3) / 2 + 1) @ W.T)


@pytest.mark.parametrize(
    ("nodes", "cause"),
    [
        ([node("RNN", "a", 2), node("Custom", "b", 3)], r"Custom \(node 'b'\), RNN \(node 'a'\)"),
        ([node("relu", "r", 2, slope=1)], r"node 'r' \(relu\): slope=1 is not supported"),
        ([node("Dropout", "d", 2, mode="always")], "mode=always"),
        ([node("clip", "c", 2, a_min="low", a_max=1)], "a_min=low"),
        ([node("clip", "c", 2, a_min=0)], "'a_max' is missing"),
        ([node("elemwise_add", "a", 2)], "input 1 is missing"),
        ([node("relu", "r", 3)], "'r' comes before one of its inputs"),
        ([{"op": "relu", "name": "r", "inputs": [[2, 1, 0]]}], "output 1 of 'fc'"),
        ([{"op": "relu", "name": "r", "inputs": [["2", 0]]}], "wrong type"),
        ([variable("v"), node("FullyConnected", "next", 2, 3, num_hidden=1)], "no weight 'v' for the node 'next'"),
        ([node("Pooling", "p", 2, kernel=(2, 2), layout="NHWC")], "layout=NHWC"),
    ],
)
def test_symbols_that_are_refused(tmp_path, nodes, cause):
    with pytest.raises(isobit.Error, match=f"net-symbol.json.*{cause}"):
        result(checkpoint(tmp_path, DENSE + nodes, w=W))


def test_a_pooling_window_outside_the_input_is_refused(tmp_path):
    pool = node("Pooling", "p", 0, kernel=(2,), stride=(2,), pad=(1,), pooling_convention="full")
    path = checkpoint(tmp_path, [variable("data"), pool])
    assert result(path, np.ones((1, 1, 4), np.float32)).shape == (1, 1, 3)
    with pytest.raises(isobit.Error, match="last window"):
        result(path, np.ones((1, 1, 5), np.float32))


@pytest.mark.parametrize("name", ["net-symbol.json", "net-0000.params"])
def test_a_file_that_is_cut_short(tmp_path, name):
    path = checkpoint(tmp_path, DENSE, w=W)
    content = (tmp_path / name).read_bytes()
    for length in range(len(content)):
        (tmp_path / name).write_bytes(content[:length])
        with pytest.raises(isobit.Error, match=r"download (it|them) again"):
            result(path)


def test_weights_cannot_leave_the_folder_but_for_a_hugging_face_blob(tmp_path):
    repository = tmp_path / "models--some--name"
    path = checkpoint(repository / "snapshots" / "abc", DENSE, w=W)
    (repository / "blobs").mkdir()
    for file in list(path.parent.iterdir()):
        file.symlink_to(file.rename(repository / "blobs" / file.suffix[1:]))
    assert_same_bits(result(path), X @ W.T)

    weights = path.with_name("net-0000.params")
    outside = weights.resolve().rename(tmp_path / "outside")
    weights.unlink()
    weights.symlink_to(outside)
    with pytest.raises(isobit.Error, match="outside the model's folder"):
        result(path)


def test_the_command_line_builds_a_checkpoint(tmp_path):
    path = checkpoint(tmp_path, DENSE, w=W)
    command = [sys.executable, "-m", "isobit", "build", path, "--target", "cpu", "-o", tmp_path / "net.isobit"]
    subprocess.run(command, check=True)
    assert_same_bits(isobit.load(tmp_path / "net.isobit", target="cpu").run({"data": X})["fc_output"], X @ W.T)
