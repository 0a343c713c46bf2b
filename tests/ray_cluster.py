"""A Ray cluster of two nodes on loopback, which looks for no other address."""

import contextlib
import os
import tempfile
import time
from pathlib import Path
from unittest import mock

import psutil

ROOT = Path(__file__).parent.parent
SETTINGS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Despite its name, this works on Linux. Without it, Ray finds its address by routing to a public one.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_health_check_initial_delay_ms": "0",
    "RAY_health_check_period_ms": "300",
    "RAY_enable_worker_prestart": "0",
    "RAY_worker_niceness": "0",  # At the default of 15, workers starve on a busy machine.
    "RAY_num_workers_soft_limit": "0",
    "OMP_NUM_THREADS": "1",
}


def add_node(cluster, name):
    """A node on which ``{"resources": {name: 1}}`` places an actor."""
    resources = {name: 4, "TPU": 0}  # On a machine with TPUs, Ray would ask the metadata server about them.
    quiet = {"include_dashboard": False, "include_log_monitor": False, "no_monitor": True}
    return cluster.add_node(node_ip_address="127.0.0.1", num_cpus=4, resources=resources, **quiet)


@contextlib.contextmanager
def local_cluster():
    """Starts the nodes "first" and "second", and connects this process to the first."""
    paths = [str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])]
    with (
        tempfile.TemporaryDirectory(prefix="ray") as folder,
        mock.patch.dict(os.environ, SETTINGS, PYTHONPATH=os.pathsep.join(paths), RAY_TMPDIR=folder),
    ):
        os.environ["RAY_AUTH_TOKEN"] = os.urandom(16).hex()  # Or Ray would write one into the home folder.
        import ray
        from ray.cluster_utils import Cluster

        ray._private.ray_constants.ENABLE_RAY_CLUSTER = False  # In case ray was imported earlier.
        # Even with the dashboard and usage reporting off, Ray's API server asks the clouds' metadata
        # addresses where it is, and reports that reporting is off. No setting stops that, so it never starts.
        with mock.patch.object(ray._private.node.Node, "start_api_server"):
            cluster = Cluster()
            try:
                add_node(cluster, "first")
                add_node(cluster, "second")
                ray.init(cluster.address, log_to_driver=False)
                yield cluster
            finally:
                ray.shutdown()
                cluster.shutdown()


def survivors(pids, seconds=30):
    """Those of the processes that still run after up to ``seconds``."""
    deadline = time.monotonic() + seconds
    while (running := [pid for pid in pids if _runs(pid)]) and time.monotonic() < deadline:
        time.sleep(0.05)
    return running


def _runs(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
