"""Starts Ray so that it asks nothing of the outside. The switches are internals of the pinned version."""

import contextlib
import os
import socket
import tempfile
from pathlib import Path


@contextlib.contextmanager
def local_ray():
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        raise SystemExit("start this inside a loopback-only network namespace")
    with tempfile.TemporaryDirectory(
        prefix="ray", dir="/tmp", ignore_cleanup_errors=True
    ) as home:  # sockets' paths are short
        Path(home, "ray_bootstrap_config.yaml").write_text("min_workers: 0\n")  # or Ray asks cloud metadata services
        os.environ.update(HOME=home, RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0", RAY_USAGE_STATS_ENABLED="0")
        import ray

        options = {"include_dashboard": False, "_node_ip_address": "127.0.0.1", "object_store_memory": 100 * 2**20}
        ray.init(num_cpus=4, num_gpus=0, _temp_dir=home, **options)
        try:
            yield ray
        finally:
            ray.shutdown()


@contextlib.contextmanager
def second_node(ray):
    """Inside `local_ray`, whose switches hold for this node too."""
    from ray.cluster_utils import Cluster

    cluster = Cluster(shutdown_at_exit=False)
    cluster.head_node = ray._private.worker._global_node
    options = {"include_dashboard": False, "node_ip_address": "127.0.0.1", "object_store_memory": 100 * 2**20}
    cluster.redis_address = cluster.head_node.redis_address
    node = cluster.add_node(wait=False, num_cpus=2, num_gpus=0, temp_dir=os.environ["HOME"], **options)
    try:
        yield
    finally:
        node.kill_all_processes(check_alive=False, allow_graceful=True)
