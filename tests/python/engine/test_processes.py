"""Engines among Python's threads and processes: pickling, fork, the GIL and Ctrl-C."""

import copy
import multiprocessing
import pickle
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ProcessPoolExecutor

import pytest

import graphs
import isobit
from benchmarks import seeded
from bits import assert_same_bits

INPUTS = {"x": seeded.normal("processes", (2, 8))}
IMAGES = {"x": seeded.normal("processes", (4, 3, 33, 31))}

forks_with_threads = pytest.mark.filterwarnings("ignore:This process .* is multi-threaded:DeprecationWarning")


def test_an_engine_pickles_into_a_fresh_process(target):
    engine = isobit.build(graphs.dense(), target=target, precision="fp16", tune="none")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        assert_same_bits(pool.submit(engine.run, INPUTS).result(), engine.run(INPUTS))
    twin = pickle.loads(pickle.dumps(engine))
    assert (twin.target, twin.fingerprint) == (engine.target, engine.fingerprint)
    assert copy.deepcopy(engine) is engine


@pytest.mark.filterwarnings("ignore:.*by emulating")
@pytest.mark.parametrize("options", [{"target": "cpu", "emulate": "sm_90"}, {"target": "sm_90"}])
def test_a_pickle_keeps_the_arithmetic(options):
    engine = isobit.build(graphs.dense(), **options, precision="fp16", tune="none")
    twin = pickle.loads(pickle.dumps(engine))
    assert (twin.target, twin.arithmetic, twin.fingerprint) == (engine.target, "sm_90", engine.fingerprint)


def in_a_forked_child(work):
    """What `work` returns, or the error that it raises. The child must also end well."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)

    def child():
        try:
            sender.send(work())
        except isobit.Error as error:
            sender.send(error)

    process = context.Process(target=child, daemon=True)
    process.start()
    sender.close()
    assert receiver.poll(60), "the child hangs"
    answer = receiver.recv()
    process.join(60)
    assert process.exitcode == 0
    return answer


@forks_with_threads
def test_a_cpu_engine_survives_a_fork_in_the_middle_of_another_threads_run():
    engines = [isobit.build(graphs.convnet(), target="cpu", threads=2)]
    expected = engines[0].run(IMAGES)
    stop = threading.Event()

    def keep_running():
        while not stop.is_set():
            engines[0].run(IMAGES)

    def run_drop_and_load():
        inherited, file = engines[0].run(IMAGES), engines.pop().serialize()
        return inherited, isobit.load(file, target="cpu", threads=2).run(IMAGES)

    thread = threading.Thread(target=keep_running)
    thread.start()
    try:
        for _ in range(5):
            for outputs in in_a_forked_child(run_drop_and_load):
                assert_same_bits(outputs, expected)
    finally:
        stop.set()
        thread.join()


@forks_with_threads
def test_a_gpu_engine_in_a_forked_child_names_the_remedy(gpu):
    engine = isobit.build(graphs.dense(), target=gpu, tune="none")
    expected, file = engine.run(INPUTS), engine.serialize()
    for work in (
        lambda: engine.run(INPUTS),
        lambda: isobit.load(file, target=gpu).target,
        lambda: isobit.load(file).target,
    ):
        answer = in_a_forked_child(work)
        assert isinstance(answer, isobit.Error)
        assert "spawn" in str(answer)
    assert_same_bits(in_a_forked_child(lambda: isobit.load(file, target="cpu").run(INPUTS)), expected)
    assert_same_bits(engine.run(INPUTS), expected)


@pytest.mark.parametrize("call", ["build", "load", "run"])
def test_other_threads_go_on_during(call, request):
    """With a switch interval of an hour, a thread runs only while the GIL is released on purpose."""
    model = graphs.convnet().SerializeToString()
    engine = isobit.build(model, target="cpu", threads=1)
    file, build, load = engine.serialize(), isobit._core.BuildOptions(), isobit._core.LoadOptions()
    for options in (build, load):
        options.target, options.use_cache = "cpu", False
    work = {
        "build": lambda: isobit._core.build(model, build, lambda *_: None, None),
        "load": lambda: isobit._core.load(file, load, lambda *_: None, None),
        "run": lambda: engine.run(IMAGES),
    }[call]
    work()
    interval = sys.getswitchinterval()
    request.addfinalizer(lambda: sys.setswitchinterval(interval))
    sys.setswitchinterval(3600)
    go, went = threading.Event(), threading.Event()
    threading.Thread(target=lambda: go.wait() and went.set()).start()
    go.set()
    assert any(work() and went.is_set() for _ in range(200))


@pytest.mark.parametrize("delay", [0, 0.01])
def test_ctrl_c_ends_a_build_while_it_compiles(tmp_path, delay):
    """The delays fall where NVRTC, left to itself, has its own handler in place."""
    (tmp_path / "model.onnx").write_bytes(graphs.convnet().SerializeToString())
    script = """
import signal, sys, isobit
signal.signal(signal.SIGINT, signal.default_int_handler)
isobit.build(sys.argv[1], target="sm_90", cache=False, threads=2, progress=lambda stage, *_: print(stage, flush=True))
print("built")
"""
    command = [sys.executable, "-c", script, tmp_path / "model.onnx"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        assert "compiling kernels\n" in process.stdout
        time.sleep(delay)
        process.send_signal(signal.SIGINT)
        output, errors = process.communicate(timeout=120)
    assert "built" not in output
    assert errors.endswith("KeyboardInterrupt\n")


@pytest.mark.parametrize("work", ["engine.run({'x': x})", "isobit.build(model, target='cpu', cache=False)"])
def test_the_process_exits_cleanly_with_a_daemon_thread_at_work(work, tmp_path):
    path = tmp_path / "dense.onnx"
    path.write_bytes(graphs.dense().SerializeToString())
    script = f"""
import sys, threading, numpy, isobit
model, x, busy = sys.argv[1], numpy.ones((20000, 8), "f"), threading.Event()
engine = isobit.build(model, target="cpu")
def serve():
    while True:
        {work}
        busy.set()
threading.Thread(target=serve, daemon=True).start()
busy.wait()
"""
    ended = subprocess.run([sys.executable, "-c", script, path], capture_output=True, text=True, timeout=60)
    assert (ended.returncode, ended.stderr) == (0, "")
