"""`isobit serve` as a process, with Triton's own client."""

import asyncio
import contextlib
import gzip
import http.client
import json
import os
import signal
import sys
import time

import ml_dtypes
import numpy as np
import onnx
import pytest
import tritonclient.http as triton
import tritonclient.http.aio as triton_aio
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

import graphs
import isobit
import native
from benchmarks import seeded, serving_client
from benchmarks.serving_client import HOST, metric
from bits import assert_same_bits
from dumps import parse
from isobit._serve.tensor_messages import DATATYPES
from isobit._tensors import numpy_dtype
from serving import answer, get, send, wait_until

X = seeded.normal("x", (3, 8))


def echo():
    g = graphs.Graph()
    return g.model(**{f"{name}_out": g.input(name, ["n"], numpy_dtype(name)) for name in DATATYPES})


def noise():
    g = graphs.Graph()
    return g.model(y=g.RandomNormalLike(g.input("x", ["batch", 8])))


MODELS = {
    "dense": graphs.dense,
    "fixed": lambda: graphs.dense((3, 8)),
    "encoder": graphs.encoder,
    "echo": echo,
    "noise": noise,
}


@pytest.fixture(scope="module")
def serve(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for name, model in MODELS.items():
        onnx.save(model(), folder / f"{name}.onnx")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", os.pathsep.join(sys.path))
        patch.chdir(folder)
        yield lambda line, target="cpu": serving_client.running(*line.split(), "--target", target, "--threads", "1")


@pytest.fixture(scope="module")
def server(serve):
    with serve(" ".join(f"{name}.onnx" for name in MODELS) + " --max-body 1M") as started:
        yield started


@pytest.fixture
def client(server):
    with triton.InferenceServerClient(f"{HOST}:{server.port}") as connected:
        yield connected


def engine_of(name):
    return isobit.build(MODELS[name](), target="cpu")


def tensors(inputs, binary=True):
    return [
        triton.InferInput(name, x.shape, np_to_triton_dtype(x.dtype)).set_data_from_numpy(x, binary)
        for name, x in inputs.items()
    ]


def test_health_and_metadata(server, client):
    assert client.is_server_live()
    assert client.is_server_ready()
    assert client.is_model_ready("dense", "1")
    assert not client.is_model_ready("dense", "2")
    assert not client.is_model_ready("absent")
    assert client.get_server_metadata()["version"] == isobit.__version__
    assert [model["name"] for model in client.get_model_repository_index()] == list(MODELS)
    metadata = client.get_model_metadata("dense")
    assert metadata["inputs"] == [{"name": "x", "datatype": "FP32", "shape": [-1, 8]}]
    assert metadata["parameters"]["fingerprint"] in server.greeting
    batched, fixed = client.get_model_config("dense"), client.get_model_config("fixed")
    assert (batched["max_batch_size"], batched["output"][0]["dims"]) == (32, [5])
    assert (fixed["max_batch_size"], fixed["output"][0]["dims"]) == (0, [3, 5])
    assert server.greeting.count("each request runs alone") == 2


@pytest.mark.parametrize("compression", [None, "gzip", "deflate"])
@pytest.mark.parametrize("binary", [True, False])
def test_an_answer_has_the_engine_s_bits_and_fingerprint(client, binary, compression):
    engine, x = engine_of("dense"), seeded.normal("many", (1000, 8))
    result = client.infer(
        "dense",
        tensors({"x": x}, binary),
        outputs=[triton.InferRequestedOutput("y", binary)],
        request_id="seven",
        request_compression_algorithm=compression,
        response_compression_algorithm=compression,
    )
    assert_same_bits(result.as_numpy("y"), engine.run({"x": x})["y"])
    assert result.get_response()["id"] == "seven"
    assert result.get_response()["parameters"] == {"fingerprint": engine.fingerprint}


def extremes(name):
    dtype = numpy_dtype(name)
    if dtype.kind == "b":
        return np.array([True, False, True, True])
    if dtype.kind in "iu":
        return np.array([np.iinfo(dtype).min, np.iinfo(dtype).max, 0, 1], dtype)
    return np.array([-0.0, np.nan, -np.inf, ml_dtypes.finfo(dtype).smallest_subnormal], dtype)


def test_every_type_comes_back_unchanged(server):
    inputs = {name: extremes(name) for name in DATATYPES}
    status, body = answer(send(server.port, serving_client.inference("echo", inputs)))
    assert status == 200
    result = triton.InferResult.from_response_body(body, header_length=body.index(b"}]}") + 3)
    for name, x in inputs.items():
        assert_same_bits(result.as_numpy(f"{name}_out").astype(x.dtype), x)
    listed = [{"name": k, "datatype": DATATYPES[k], "shape": [4], "data": x.tolist()} for k, x in inputs.items()]
    status, body = answer(send(server.port, serving_client.post("/v2/models/echo/infer", infer_json(*listed))))
    for output, x in zip(json.loads(body)["outputs"], inputs.values(), strict=True):
        assert_same_bits(np.array(output["data"], x.dtype), x)


@pytest.mark.parametrize("binary", [True, False])
def test_classification(client, binary):
    wanted = [triton.InferRequestedOutput("y", binary, class_count=2)]
    classes = client.infer("dense", tensors({"x": X}), outputs=wanted).as_numpy("y")
    assert classes.shape == (3, 2)
    for (best, _), scores in zip(classes, engine_of("dense").run({"x": X})["y"], strict=True):
        assert (best.decode() if binary else best) == f"{scores.max():f}:{scores.argmax()}"


def test_a_seed_is_that_of_a_run(client):
    for parameters in ({}, {"seed": 7}):
        result = client.infer("noise", tensors({"x": X}), parameters=parameters)
        assert_same_bits(result.as_numpy("y"), engine_of("noise").run({"x": X}, **parameters)["y"])


def test_64_clients_get_the_bits_of_their_own_requests(serve, target):
    engine = isobit.build(graphs.encoder(), target=target, precision="fp16", tune="none")
    lengths = [[1 + 7 * index % 60] * (1 + index % 2) for index in range(64)]
    requests = [graphs.encoder_inputs(length) for length in lengths]

    async def ask_all(port):
        async with triton_aio.InferenceServerClient(f"{HOST}:{port}") as client:

            async def ask(request):
                return [await client.infer("encoder", tensors(request)) for _ in range(3)]

            return await asyncio.gather(*map(ask, requests))

    with serve("encoder.onnx --precision fp16 --tune none --pad-mask mask --batch-wait 0.02", target) as server:
        for request, results in zip(requests, asyncio.run(ask_all(server.port)), strict=True):
            expected = engine.run(request)
            for result in results:
                assert_same_bits({name: result.as_numpy(name) for name in expected}, expected)
        assert metric(server.port, 'isobit_requests_total{model="encoder",status="200"}') == 192
        assert metric(server.port, "isobit_batch_requests_count") < 96


def infer_json(*inputs, **more):
    return json.dumps({"inputs": inputs, **more}).encode()


ROW = {"name": "x", "datatype": "FP32", "shape": [1, 8], "data": [0] * 8}
BINARY_ROW = infer_json(ROW | {"parameters": {"binary_data_size": 32}})
LENGTH = "inference-header-content-length"
REFUSED = {
    "not JSON": (400, b"{"),
    "not UTF-8": (400, b'{"\xff": 1}'),
    "too deep": (400, b"[" * 100000),
    "no object": (400, b"[]"),
    "no inputs": (400, b"{}"),
    "a missing input": (400, infer_json()),
    "an input that is no object": (400, infer_json(1)),
    "an unknown input": (400, infer_json(ROW | {"name": "z"})),
    "a repeated input": (400, infer_json(ROW, ROW)),
    "another type": (400, infer_json(ROW | {"datatype": "FP64"})),
    "another shape": (400, infer_json(ROW | {"shape": [2, 4]})),
    "negative sizes": (400, infer_json(ROW | {"shape": [-1, -8]})),
    "vast and empty": (400, infer_json(ROW | {"shape": [0, 2**62, 2**62], "data": []})),
    "too few numbers": (400, infer_json(ROW | {"data": [0]})),
    "texts": (400, infer_json(ROW | {"data": ["0"] * 8})),
    "an unknown output": (400, infer_json(ROW, outputs=[{"name": "z"}])),
    "a negative seed": (400, infer_json(ROW, parameters={"seed": -1})),
    "shared memory": (400, infer_json(ROW | {"parameters": {"shared_memory_region": "r"}})),
    "a sequence": (400, infer_json(ROW, parameters={"sequence_id": 1})),
    "too few bytes": (400, BINARY_ROW + bytes(31), {LENGTH: len(BINARY_ROW)}),
    "too many bytes": (400, BINARY_ROW + bytes(33), {LENGTH: len(BINARY_ROW)}),
    "a header beyond the body": (400, BINARY_ROW, {LENGTH: 1000}),
    "a header of no length": (400, BINARY_ROW, {LENGTH: "-1"}),
    "announced as too large": (413, b"", {"content-length": 2**20 + 1}),
    "too large": (413, bytes(2**21)),
    "too large once decompressed": (413, gzip.compress(bytes(2**21)), {"content-encoding": "gzip"}),
    "badly compressed": (400, gzip.compress(infer_json(ROW))[:-9], {"content-encoding": "gzip"}),
    "an unknown encoding": (415, b"", {"content-encoding": "br"}),
}


@pytest.mark.parametrize("case", REFUSED)
def test_a_bad_request_gets_the_protocol_s_error(server, client, case):
    expected, *request = REFUSED[case]
    status, body = answer(send(server.port, serving_client.post("/v2/models/dense/infer", *request)))
    assert status == expected
    assert "; " in json.loads(body)["error"] or ". " in json.loads(body)["error"], "a cause, and then a remedy"
    assert client.infer("dense", tensors({"x": X})).as_numpy("y").shape == (3, 5)


def test_what_the_clients_of_other_languages_send(server):
    """Java offers HTTP/2 with each request of a connection, and .NET may start a text with a byte order mark."""
    offer = {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c", "HTTP2-Settings": "AAEAAEAA"}
    body = b"\xef\xbb\xbf" + infer_json(ROW, id=None, outputs=None, parameters={"seed": None})
    expected = engine_of("dense").run({"x": np.zeros((1, 8), np.float32)})["y"]
    with contextlib.closing(http.client.HTTPConnection(HOST, server.port, timeout=60)) as connection:
        for _ in range(2):
            connection.request("POST", "/v2/models/dense/infer", body, offer)
            assert json.load(connection.getresponse())["outputs"][0]["data"] == expected[0].tolist()


def test_headers_without_an_end_are_cut_off(server):
    status, text = answer(send(server.port, b"GET /health HTTP/1.1\r\nname: ".ljust(2**16 + 1, b"a")))
    assert (status, b"headers exceed" in text) == (400, True)


def test_a_body_of_unknown_length_is_cut_off_at_the_limit(server):
    head = f"POST /v2/models/dense/infer HTTP/1.1\r\nhost: {HOST}\r\ntransfer-encoding: chunked\r\n\r\n100001\r\n"
    assert answer(send(server.port, head.encode() + bytes(2**20 + 1)))[0] == 413


def test_unknown_models_and_routes(server, client):
    with pytest.raises(InferenceServerException, match=r"404.*no model 'absent'"):
        client.infer("absent", tensors({"x": X}))
    for path, expected in (("/v3", 404), ("/v2/models/dense/infer", 405)):
        status, body = get(server.port, path)
        assert (status, "no route" in json.loads(body)["error"]) == (expected, True)


def test_a_key_guards_all_but_health(serve, monkeypatch):
    monkeypatch.setenv("ISOBIT_API_KEY", "sesame")
    with serve("dense.onnx") as server, triton.InferenceServerClient(f"{HOST}:{server.port}") as client:
        assert client.is_server_ready()
        assert get(server.port, "/metrics")[0] == 401
        for headers in ({}, {"Authorization": "Bearer sesam"}, {"Authorization": "sesame"}):
            with pytest.raises(InferenceServerException, match="401"):
                client.infer("dense", tensors({"x": X}), headers=headers)
        assert client.infer("dense", tensors({"x": X}), headers={"Authorization": "Bearer sesame"}).as_numpy("y").any()


def test_a_full_queue_and_a_client_that_leaves_disturb_no_other(serve):
    """The requests wait for a batch of three, which the last one completes."""
    request, expected = serving_client.inference("encoder", graphs.encoder_inputs([2])), engine_of("encoder")
    other_length = serving_client.inference("encoder", graphs.encoder_inputs([3]))
    with serve("encoder.onnx fixed.onnx --max-batch-size 3 --max-queue 3 --batch-wait 60") as server:
        port = server.port
        staying = [send(port, request) for _ in range(2)]
        wait_until(lambda: metric(port, "isobit_queued_requests") == 2)
        leaving = send(port, other_length)
        wait_until(lambda: metric(port, "isobit_queued_requests") == 3)
        status, body = answer(send(port, request))
        assert (status, "queue is full" in json.loads(body)["error"]) == (503, True)
        assert answer(send(port, serving_client.inference("fixed", {"x": X})))[0] == 200
        leaving.close()
        wait_until(lambda: metric(port, "isobit_queued_requests") == 2)
        send(port, request[:-1]).close()
        wait_until(lambda: metric(port, 'isobit_requests_total{model="encoder",status="499"}') == 2)
        for connection in [*staying, send(port, request)]:
            assert answer(connection)[1].endswith(expected.run(graphs.encoder_inputs([2]))["tokens"].tobytes())
        assert metric(port, 'isobit_batch_requests_sum{model="encoder"}') == 3


@pytest.mark.parametrize("finishes", [True, False])
def test_sigterm_drains(serve, finishes):
    request = serving_client.inference("dense", {"x": X})
    with serve("dense.onnx") as server, send(server.port, request[:-1]) as unfinished:
        assert get(server.port, "/v2/health/ready")[0] == 200
        server.process.send_signal(signal.SIGTERM)
        wait_until(lambda: get(server.port, "/v2/health/ready")[0] == 503)
        assert get(server.port, "/v2/health/live")[0] == 200
        assert answer(send(server.port, request))[0] == 503
        if finishes:
            unfinished.sendall(request[-1:])
            assert answer(unfinished)[1].endswith(engine_of("dense").run({"x": X})["y"].tobytes())
        else:
            server.process.send_signal(signal.SIGTERM)
        assert server.process.wait(60) == (0 if finishes else 1)


@pytest.mark.parametrize(("drain", "status"), [(0.3, 1), (60, 0)])
def test_the_drain_waits_for_an_unread_answer_until_it_runs_out(serve, drain, status):
    x = np.zeros((2**20, 8), np.float32)  # Its answer exceeds the kernel's buffers.
    request = serving_client.inference("dense", {"x": x})
    with serve(f"dense.onnx --drain {drain}") as server, send(server.port, request) as connection:
        wait_until(lambda: metric(server.port, "isobit_requests_total") == 1)
        server.process.send_signal(signal.SIGTERM)
        if status == 0:
            time.sleep(0.3)
            assert len(answer(connection)[1]) > 20 * len(x)
        assert server.process.wait(60) == status


def test_a_run_ends_when_its_client_has_left(serve, tmp_path):
    body = """y = Loop (turns, , x) <body = step (int64 i, bool go, float[1] before) => (bool on, float[1] after) {
        on = Identity(go) after = Neg(before) }>"""
    onnx.save(parse("(int64 turns, float[1] x) => (y)", body), tmp_path / "loop.onnx")
    endless, short = (serving_client.inference("loop", {"turns": np.array(n), "x": X[0, :1]}) for n in (10**15, 3))
    with serve(str(tmp_path / "loop.onnx")) as server:
        with send(server.port, endless):
            idle = metric(server.port, "process_cpu_seconds_total")
            wait_until(lambda: metric(server.port, "process_cpu_seconds_total") > idle + 0.3)
        assert answer(send(server.port, short))[1].endswith((-X[0, :1]).tobytes())


def test_models_in_a_repository_of_triton_s_keep_their_names(serve, tmp_path):
    (tmp_path / "ranker" / "1").mkdir(parents=True)
    onnx.save(graphs.dense(), file := tmp_path / "ranker" / "1" / "model.onnx")
    assert "pass its models" in native.run(sys.executable, "-m", "isobit", "serve", tmp_path, status=2).stderr
    with serve(f"{file} --shapes x=1x8,1x8,4x8") as server:
        assert json.loads(get(server.port, "/v2/models/ranker/config")[1])["max_batch_size"] == 4


@pytest.mark.parametrize(
    ("line", "message"),
    [("dense.onnx other/dense.isobit", "rename one"), ("dense.onnx --port {port}", "choose another")],
)
def test_a_server_that_cannot_start_says_why(server, line, message):
    arguments = line.format(port=server.port).split()
    assert message in native.run(sys.executable, "-m", "isobit", "serve", *arguments, status=2).stderr


@pytest.mark.full
def test_memory_is_flat_over_100000_requests(serve):
    engine, requests = engine_of("dense"), [{"x": seeded.normal(f"x{n}", (1 + n % 5, 8))} for n in range(64)]
    exchanges = [(serving_client.inference("dense", r), engine.run(r)["y"].tobytes()) for r in requests]
    with serve("dense.onnx") as server:
        serving_client.closed_loop(server.port, exchanges, 64, 5000)
        before = metric(server.port, "process_resident_memory_bytes")
        for _ in range(20):
            serving_client.closed_loop(server.port, exchanges, 64, 5000)
        assert metric(server.port, "process_resident_memory_bytes") - before < 2**21
