"""What all the tests share: a Ray cluster, one GPU, and how they are sharded over two cores."""

import gc
import os
import sys

import pytest
from ray_nodes import ray_cluster, ray_head  # noqa: F401

COSTLY_FIXTURES = ("smollm2", "ray_head")
MAX_KEPT_GPU_BYTES = 2**30

# A process that misses a test's own settings for S3 must still stay on loopback. Nothing listens on port 0.
os.environ |= {"AWS_ENDPOINT_URL": "http://127.0.0.1:0", "AWS_EC2_METADATA_DISABLED": "true"}


@pytest.fixture(autouse=True)
def _return_gpu_memory():
    """The workers share a card, and PyTorch would keep what each one's largest test took."""
    yield
    if (torch := sys.modules.get("torch")) and torch.cuda.memory_reserved() > MAX_KEPT_GPU_BYTES:
        gc.collect()
        torch.cuda.empty_cache()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """For `--dist loadgroup`: a file's tests stay together, and so do those of a costly fixture."""
    if not hasattr(config, "workerinput"):
        return
    groups = {
        item: next((name for name in COSTLY_FIXTURES if name in item.fixturenames), item.path.stem)
        for item in items
    }
    for item, group in groups.items():
        item.add_marker(pytest.mark.xdist_group(group))
    # The long groups go first, so that the short ones fill the end.
    slow = {group for item, group in groups.items() if item.get_closest_marker("slow")}
    items.sort(key=lambda item: (groups[item] not in COSTLY_FIXTURES, groups[item] not in slow))
