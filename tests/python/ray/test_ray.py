"""What workers ask of Ray, and a real local cluster."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import pytest

import graphs
import isobit
from paths import ROOT, SUPPORT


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
