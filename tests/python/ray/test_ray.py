"""Dynamic batching, which needs no Ray, and a real local cluster."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import graphs
import isobit
from benchmarks import seeded
from bits import assert_same_bits
from isobit._batching import Batcher
from isobit._json_arrays import arrays_from_json
from paths import ROOT, SUPPORT


def requests_of(*shapes):
    return [{"x": seeded.normal(f"request/{index}", shape)} for index, shape in enumerate(shapes)]


def assert_answers_as_alone(batcher, engine, requests):
    for request, answer in zip(requests, batcher.run(requests), strict=True):
        assert_same_bits(answer, engine.run(request))


def test_requests_of_one_shape_share_a_run(target):
    engine = isobit.build(graphs.dense(("batch", "length", 8)), target=target, precision="fp16", tune="none")
    batcher = Batcher(engine)
    assert_answers_as_alone(batcher, engine, requests_of((1, 2, 8), (3, 5, 8), (2, 2, 8), (0, 2, 8), (1, 5, 8)))
    assert batcher.largest_batch == 3


def test_a_batch_beyond_the_profile_is_split():
    engine = isobit.build(graphs.dense(), target="cpu", shapes={"x": ((1, 8), (1, 8), (4, 8))})
    batcher = Batcher(engine)
    assert_answers_as_alone(batcher, engine, requests_of(*[(1, 8)] * 16))
    assert batcher.largest_batch == 4


def test_bad_requests_do_not_disturb_the_others():
    engine = isobit.build(graphs.dense(), target="cpu")
    good = requests_of((1, 8), (2, 8))
    bad = [*requests_of((1, 7), (1, 7)), {"x": np.ones((1, 8))}, {"x": np.float32(1)}, {"z": good[0]["x"]}, {}, None]
    first, *errors, last = Batcher(engine).run([good[0], *bad, good[1]])
    assert all(isinstance(error, isobit.Error) for error in errors)
    assert_same_bits(first, engine.run(good[0]))
    assert_same_bits(last, engine.run(good[1]))


@pytest.mark.parametrize("mix", [lambda g, x: g.CumSum(x, np.int64(0)), lambda g, x: g.Concat(x, x, axis=0)])
def test_a_model_that_mixes_samples_is_not_batched(mix):
    g = graphs.Graph()
    engine = isobit.build(g.model(y=mix(g, g.input("x", ["batch", 8]))), target="cpu")
    with pytest.warns(UserWarning, match="mixes the samples"):
        assert_answers_as_alone(Batcher(engine), engine, requests_of((1, 8), (1, 8), (2, 8)))


def test_an_empty_request_does_not_show_that_samples_stay_apart():
    g = graphs.Graph()
    engine = isobit.build(g.model(y=g.CumSum(g.input("x", ["batch", 8]), np.int64(0))), target="cpu")
    batcher = Batcher(engine)
    assert_answers_as_alone(batcher, engine, requests_of((0, 8), (1, 8)))
    with pytest.warns(UserWarning, match="mixes the samples"):
        assert_answers_as_alone(batcher, engine, requests_of((1, 8), (1, 8)))


@pytest.mark.filterwarnings("error")
def test_a_request_below_the_profile_fails_in_any_company():
    engine = isobit.build(graphs.dense(), target="cpu", shapes={"x": ((2, 8), (2, 8), (16, 8))})
    batcher = Batcher(engine)
    for _ in range(2):
        short, *others = batcher.run(requests_of((1, 8), (2, 8), (3, 8)))
        assert [isinstance(answer, isobit.Error) for answer in (short, *others)] == [True, False, False]
    assert_answers_as_alone(batcher, engine, requests_of(*[(2, 8)] * 8))
    assert batcher.largest_batch == 8


def from_json(text, dtype):
    return arrays_from_json(f'{{"x": {text}}}'.encode(), [isobit.TensorInfo("x", np.dtype(dtype), (-1,))])["x"]


@pytest.mark.parametrize(
    ("text", "dtype", "expected"),
    [
        ("[9223372036854775809, 1]", np.uint64, [2**63 + 1, 1]),
        ("[[9007199254740993], [1.0], [-0]]", np.int64, [[2**53 + 1], [1], [0]]),
        ("[-0, 100000000000000000000, 1.5, -Infinity]", np.float32, [-0.0, 1e20, 1.5, -np.inf]),
        ("[true, 0]", bool, [True, False]),
        ("[[], []]", np.int32, [[], []]),
        ("3", np.float16, 3),
    ],
)
def test_json_keeps_every_number(text, dtype, expected):
    assert_same_bits(from_json(text, dtype), np.array(expected, dtype))


@pytest.mark.parametrize("text", ["[1.5]", "[256]", "[-1]", "[NaN]", "[Infinity]", '["1"]', "[null]", "[[1], []]", "["])
def test_json_that_does_not_fit_is_refused(text):
    with pytest.raises(isobit.Error, match="send"):
        from_json(text, np.uint8)


def test_an_engine_of_a_fixed_batch_size_says_that_it_cannot_batch():
    engine = isobit.build(graphs.dense((1, 8)), target="cpu")
    with pytest.warns(UserWarning, match="each request runs alone"):
        assert_answers_as_alone(Batcher(engine), engine, requests_of((1, 8), (1, 8)))


@pytest.mark.parametrize(
    ("built_for", "load_options", "gpus"),
    [
        ("sm_90", None, 1),
        ("sm_90", {"target": "auto"}, 1),
        ("sm_90", {"target": "cpu"}, 0),
        ("cpu", None, 0),
        ("cpu", {"target": "auto"}, 0),
        ("cpu", {"target": "cuda"}, 1),
    ],
)
def test_a_worker_asks_for_a_gpu_only_to_load_on_it(built_for, load_options, gpus, mocked_ray):
    engine, dataset = isobit.build(graphs.dense(), target=built_for, tune="none"), mock.Mock()
    mocked_ray.predict(dataset, engine, load_options=load_options)
    assert dataset.map_batches.call_args.kwargs.get("num_gpus", 0) == gpus
    mocked_ray.deployment(engine, load_options=load_options)
    assert mocked_ray.ray.serve.deployment.call_args.kwargs["ray_actor_options"].get("num_gpus", 0) == gpus


@pytest.mark.full
def test_a_cluster_gives_the_bits_of_one_process_though_workers_are_killed():
    pytest.importorskip("ray")
    # The cluster has only a loopback interface, and every process of it ends with the script.
    namespace = ["unshare", "--map-root-user", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
    if subprocess.run([*namespace, "true"], check=False).returncode != 0:
        pytest.skip("this system allows no namespaces")
    # Ray's sockets need a short path.
    with tempfile.TemporaryDirectory() as folder:
        # Without this file Ray asks the clouds' metadata services where it runs, even with usage reporting off.
        Path(folder, "ray_bootstrap_config.yaml").write_text("{}")
        environment = {
            "PATH": os.environ["PATH"],
            "HOME": folder,
            "PYTHONPATH": os.pathsep.join(map(str, [SUPPORT, ROOT, Path(isobit.__file__).parents[1]])),
            "RAY_TMPDIR": folder,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        }
        command = [*namespace, sys.executable, SUPPORT / "ray_cluster.py", folder]
        subprocess.run(command, env=environment, check=True, timeout=900)
