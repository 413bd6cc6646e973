"""A real two-node Ray cluster on loopback."""

import pytest


@pytest.fixture(scope="session")
def ray_cluster():
    """The address of a cluster with one CPU on each of two nodes."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        patch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # on any system, this keeps nodes on loopback
        cluster_utils = pytest.importorskip("ray.cluster_utils")
        patch.setattr("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False)
        # Even with the dashboard and usage statistics off, this process queries cloud metadata addresses.
        patch.setattr("ray._private.node.Node.start_api_server", lambda *args, **kwargs: None)
        cluster = cluster_utils.Cluster()
        try:
            for _ in range(2):
                cluster.add_node(num_cpus=1, include_dashboard=False, node_ip_address="127.0.0.1")
            yield cluster.address
        finally:
            cluster.shutdown()
