"""Runs isobit on a local Ray cluster, and kills workers midway. test_ray.py starts it in a namespace of its own."""

import asyncio
import fcntl
import http.client
import itertools
import json
import os
import re
import signal
import socket
import struct
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import ray
import tritonclient.http.aio as triton
from ray import serve
from tritonclient.utils import InferenceServerException

import graphs
import isobit
import isobit.ray
from benchmarks import seeded
from bits import assert_same_bits
from paths import ROOT

SAMPLES = 96
PORT = 8000


def raise_loopback():
    """Ray looks for outside addresses when it starts, so there must be no way out."""
    assert [name for _, name in socket.if_nameindex()] == ["lo"]
    set_flags, up = 0x8914, 1
    with socket.socket() as handle:
        fcntl.ioctl(handle, set_flags, struct.pack("16sH22x", b"lo", up))


class DiesOnce(isobit.ray.Predictor):
    def __init__(self, engine, marker):
        super().__init__(engine)
        assert self._engine._load_options["threads"] == 1
        self.marker, self.batches = marker, 0

    def __call__(self, batch):
        self.batches += 1
        if self.batches == 3 and not self.marker.exists():
            self.marker.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return super().__call__(batch)


def run_snippet(index, **names):
    """Runs a block of the documentation, and returns what it defines."""
    page = (ROOT / "docs" / "production.md").read_text()
    names["isobit"] = isobit
    exec(re.findall(r"```python\n(.*?)```", page, re.DOTALL)[index], names)
    return names


def collect(dataset):
    rows = sorted(dataset.take_all(), key=lambda row: row["id"])
    assert [row["id"] for row in rows] == list(range(SAMPLES))
    return np.stack([row["y"] for row in rows])


def check_data(engine, x, expected, folder):
    dataset = ray.data.from_items([{"id": i, "x": sample} for i, sample in enumerate(x)], override_num_blocks=12)
    two = ray.data.ActorPoolStrategy(size=2)
    assert_same_bits(collect(run_snippet(0, dataset=dataset, engine=engine)["results"]), expected)
    marker = folder / "killed"
    survivors = dataset.map_batches(
        DiesOnce, fn_constructor_args=(engine, marker), batch_size=5, compute=two, num_cpus=1
    )
    assert_same_bits(collect(survivors), expected)
    assert marker.exists()
    engine.save(folder / "model.isobit")
    from_file = isobit.ray.predict(dataset, folder / "model.isobit", load_options={"target": "cpu"}, compute=two)
    assert_same_bits(collect(from_file), expected)


def post(body):
    connection = http.client.HTTPConnection("127.0.0.1", PORT)
    connection.request("POST", "/", body)
    response = connection.getresponse()
    return response.status, json.loads(response.read())


def replicas():
    actors = ray.util.list_named_actors(all_namespaces=True)
    return [actor for actor in actors if actor["name"].startswith("SERVE_REPLICA")]


def check_serve(engine, x, expected):
    serve.start(http_options={"host": "127.0.0.1", "port": PORT})
    defined = run_snippet(1, engine=engine, x=x[:2])
    assert_same_bits(defined["y"], expected[:2])
    handle = defined["handle"]

    def ask(index):
        return handle.run.remote({"x": x[index : index + 1]})

    pending, bad = [ask(index) for index in range(SAMPLES)], handle.run.remote({"x": x[:1, :2]})
    assert_same_bits(np.concatenate([answer.result()["y"] for answer in pending]), expected)
    with pytest.raises(isobit.Error, match="input 'x'"):
        bad.result()
    assert any(handle.largest_batch.remote().result() > 1 for _ in range(20))

    status, answer = post(json.dumps({"x": x[:3].tolist()}))
    assert status == 200
    assert_same_bits(np.array(answer["y"], np.float32), expected[:3])
    for body in ("{", "[]", '{"x": [[1], []]}', '{"x": [null]}', '{"z": [1]}'):
        assert post(body)[0] == 400, body

    check_the_protocol_while_a_replica_dies(x, expected)

    pending = [ask(index) for index in range(SAMPLES // 2)]
    pending[0].result()
    victim = replicas()[0]
    ray.kill(ray.get_actor(**victim))
    pending += [ask(index) for index in range(SAMPLES // 2, SAMPLES)]
    for index, answer in enumerate(pending):
        assert_same_bits(retried(answer, lambda index=index: ask(index))["y"], expected[index : index + 1])
    assert victim not in replicas()


def check_the_protocol_while_a_replica_dies(x, expected):
    """64 of Triton's clients, which send a request again if it was lost with its replica."""
    victim, answered = replicas()[0], itertools.count()

    async def ask(client, index):
        tensor = triton.InferInput("x", [1, *x.shape[1:]], "FP32").set_data_from_numpy(x[index : index + 1])
        for _ in range(100):
            try:
                result = await client.infer("isobit", [tensor])
            except InferenceServerException as error:
                print("a request is sent again after", error.status())
                await asyncio.sleep(0.1)
                continue
            if next(answered) == 100:
                ray.kill(ray.get_actor(**victim))
            return assert_same_bits(result.as_numpy("y"), expected[index : index + 1])
        raise AssertionError("the deployment did not recover")

    async def one_client(number):
        async with triton.InferenceServerClient(f"127.0.0.1:{PORT}") as client:
            for turn in range(4):
                await ask(client, (number + 64 * turn) % SAMPLES)

    async def all_clients():
        await asyncio.gather(*map(one_client, range(64)))

    asyncio.run(all_clients())
    while victim in replicas() or len(replicas()) < 2:
        time.sleep(0.5)


def retried(answer, ask_again):
    """Ray fails the requests that a dying replica held."""
    for _ in range(100):
        try:
            return answer.result()
        except ray.exceptions.RayActorError:
            print("a request was lost with its replica, and is sent again")
            time.sleep(0.1)
            answer = ask_again()
    raise AssertionError("the deployment did not recover")


def main(folder):
    raise_loopback()
    engine = isobit.build(graphs.convnet(), target="cpu", precision="fp16")
    x = seeded.normal("ray", (SAMPLES, 3, 33, 31))
    expected = np.concatenate([engine.run({"x": sample[None]})["y"] for sample in x])
    ray.init("local", num_cpus=4, include_dashboard=False, object_store_memory=2**27, _node_ip_address="127.0.0.1")
    try:
        check_data(engine, x, expected, folder)
        check_serve(engine, x, expected)
    finally:
        ray.shutdown()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
