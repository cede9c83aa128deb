"""What a GPU engine asks of the driver, counted by one that needs no GPU."""

import json
import os
import sys

import pytest

import custom_nodes
import graphs
import isobit
import native

PRELUDE = """
import concurrent.futures, ctypes, json, sys
driver = ctypes.CDLL(sys.argv[1])
driver.bytes_held.restype = driver.most_bytes_held.restype = driver.allocations_made.restype = ctypes.c_size_t
import isobit, numpy as np, test_gpu_memory

engine = isobit.load(sys.argv[2], target="cuda", strict=True, cache=False, plugins=test_gpu_memory.WIDEN)
built = driver.bytes_held()

def run(batch):
    engine.run({"x": np.zeros((batch, 2), np.float32)})

def run_in_a_thread(batch):
    with concurrent.futures.ThreadPoolExecutor() as thread:
        thread.submit(run, batch).result()
"""
ROW = 4 * 8192
"""The bytes of the one inner tensor, for each sample."""
PORTS = 8192
"""More than the copies of the inputs and outputs take."""
WIDEN = isobit.Plugin(
    "test::Widen", lambda inputs, given: [(inputs[0].dtype, (inputs[0].shape[0], given["to"]))], cuda=lambda *_: None
)


def of_kernels():
    g = graphs.Graph()
    inner = g.Relu(g.MatMul(g.input("x", ["n", 2]), g.weights(2, ROW // 4)))
    return g.model(y=g.MatMul(inner, g.weights(ROW // 4, 2)))


def of_plugins_alone():
    g = custom_nodes.Graph()
    return g.model(y=g.custom("test::Widen", g.custom("test::Widen", g.input("x", ["n", 2]), to=ROW // 4), to=2))


@pytest.fixture
def result_of(tmp_path):
    """Runs a script after the prelude, and returns its `result`."""
    driver, file = native.built(native.COUNTING_DRIVER), tmp_path / "wide.isobit"

    def result_of(script, model=of_kernels, **options):
        isobit.build(model(), target="sm_90", plugins=WIDEN, **options).save(file)
        command = [sys.executable, "-c", f"{PRELUDE}\n{script}\nprint(json.dumps(result))", driver, file]
        return json.loads(
            native.run(*command, env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}, timeout=60).stdout
        )

    return result_of


def test_an_engine_takes_the_memory_that_it_describes(result_of):
    script = """
run(65), run(65)
result = engine.describe()["memory"] | {"built": built, "runs": driver.most_bytes_held() - built}
"""
    memory = result_of(script, shapes={"x": [65, 2]})
    assert memory["weights"] <= memory["built"] <= memory["weights"] + 1024
    assert 65 * ROW <= memory["workspace"] <= memory["runs"] <= memory["workspace"] + PORTS


@pytest.mark.parametrize("batches", [[65], [3, 10, 33, 50, 65, 2]])
def test_the_workspace_limit_bounds_what_the_driver_hands_out(result_of, batches):
    script = f"""
for batch in {batches}:
    run(batch)
result = driver.most_bytes_held() - built
"""
    assert 65 * ROW <= result_of(script, workspace=66 * ROW) <= 66 * ROW + PORTS


def test_short_lived_threads_at_similar_shapes_allocate_once(result_of):
    script = """
result = []
for batch in (64, 63, 60, 58, 64):
    run_in_a_thread(batch)
    result.append(driver.allocations_made())
"""
    first, *later = result_of(script)
    assert later == [first] * 4


@pytest.mark.parametrize("model", [of_kernels, of_plugins_alone])
@pytest.mark.parametrize("captured", ["run", "run_in_a_thread"])
def test_a_captured_workspace_stays_until_the_graph_is_gone_and_the_engine_allocates(result_of, model, captured):
    script = f"""
driver.capture(True)
{captured}(10)
driver.capture(False)
run(20)
result = [driver.bytes_held() - built]
driver.destroy_graphs()
run(40)
result.append(driver.bytes_held() - built)
"""
    with_the_graph, without_it = result_of(script, model, workspace=66 * ROW)
    assert [with_the_graph // ROW, without_it // ROW] == [10 + 20, 40]


def test_a_graph_that_outlives_its_engine_keeps_no_memory(result_of):
    script = """
driver.capture(True)
run(10)
del engine
result = driver.bytes_held()
driver.destroy_graphs()
"""
    assert result_of(script) == 0


COUNTS = """
def counts():
    return [driver.allocations_made(), driver.graphs_made(), driver.kernels_launched(), driver.nodes_updated()]
def cost_of(batches):
    before = counts()
    for batch in batches:
        run(batch)
    return dict(zip(["allocations", "graphs", "launches", "updates"], np.subtract(counts(), before).tolist()))
"""
NOTHING = {"allocations": 0, "graphs": 0, "launches": 0, "updates": 0}


def batches(*ranges):
    return [{"x": [(batch, 2) for batch in each]} for each in ranges]


def test_a_new_shape_only_updates_the_graph_of_its_profile(result_of):
    script = """
cost_of([1, 1, 100, 100])
result = cost_of([*range(2, 100), *range(200, 100, -1)]), built, driver.bytes_held() - built, engine.describe()
"""
    cost, weights, held, description = result_of(COUNTS + script, shapes=batches((1, 1, 99), (100, 100, 200)))
    assert cost == NOTHING | {"updates": 198 * len(description["kernels"]) // 2}
    memory = description["memory"]
    assert memory["weights"] <= weights <= memory["weights"] + 1024
    assert 200 * ROW <= memory["reserved"] <= held <= memory["reserved"] + PORTS


@pytest.mark.parametrize("options", [{}, {"shapes": batches((1, 1, 1 << 30))}, {"workspace": 1001 * ROW}])
def test_sizes_without_useful_bounds_grow_the_memory_rarely(result_of, options):
    script = "cost_of([100, 100]); result = cost_of(range(101, 1001)), driver.bytes_held() - built"
    cost, held = result_of(COUNTS + script, **options)
    # Six steps of a half reach ten times the size, for the workspace and for the copies of both ports.
    assert cost["allocations"] <= 3 * 6
    assert cost["graphs"] == cost["launches"] == 0
    assert held < 4000 * ROW


def test_shapes_that_take_turns_soon_need_no_update(result_of):
    script = "cost_of([1, 0, 3, 5, 7] * 6); result = cost_of([7, 3, 1, 0, 5] * 3)"
    assert result_of(COUNTS + script, shapes=batches((0, 1, 8))) == NOTHING


def test_a_graph_that_lacks_kernels_is_made_again_once(result_of):
    script = "cost_of([0, 0, 1]); result = cost_of([2, 3, 4, 5])"
    assert result_of(COUNTS + script, shapes=batches((0, 1, 8))) | {"updates": 0} == NOTHING


def of_a_loop():
    g = graphs.Graph()
    weights = g.weights(1, 8, 2)
    return g.model(y=g.LSTM(g.Unsqueeze(g.input("x", ["n", 2]), [1]), weights, weights, hidden_size=2))


def test_a_counted_loop_is_a_few_graphs_that_serve_other_lengths_too(result_of):
    script = """
cost_of([300, 300])
before = driver.graphs_launched()
result = [cost_of([300]), driver.graphs_launched() - before, cost_of([257, 260]), cost_of([300] * 2)]
"""
    same, graphs_in_a_run, shorter, again = result_of(COUNTS + script, of_a_loop, shapes=batches((1, 8, 300)))
    assert same == NOTHING
    # One before the loop, and one for each 128 turns of two kernels.
    assert graphs_in_a_run == 1 + 3
    assert shorter | {"updates": 0} == NOTHING | {"launches": 2 * (1 + 4)}
    assert again | {"updates": 0} == NOTHING


def test_blocks_are_spread_only_while_no_other_stream_runs(result_of):
    """Each change shows as an update of the graphs."""
    script = """
import time
def updates(streams):
    time.sleep(0.01)
    before, inputs = driver.nodes_updated(), {"x": np.zeros((1, 2), np.float32)}
    for stream in streams * 200:
        engine.run(inputs, stream=stream)
    return driver.nodes_updated() - before
result = [updates(streams) > 0 for streams in ([16], [32], [16, 32], [16], [16])]
"""
    assert result_of(script) == [False, False, True, True, False]


def test_ctrl_c_ends_a_wait_for_the_gpu(result_of):
    script = """
import signal
signal.signal(signal.SIGALRM, signal.default_int_handler)
result = 0
for work in (lambda: run(3), lambda: engine.time({"x": np.zeros((3, 2), np.float32)})):
    driver.be_busy(True)
    signal.setitimer(signal.ITIMER_REAL, 0.05)
    try:
        work()
    except KeyboardInterrupt:
        result += 1
    driver.be_busy(False)
    run(3)
"""
    assert result_of(script) == 2
