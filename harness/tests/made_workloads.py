"""Builds a workload's requests as a pass would, from fixed seeds."""

import numpy as np

from paceline_bench.checkpoints.locate import load_vocabulary
from paceline_bench.suite.workload import Workload
from paceline_bench.workloads.build import build_requests
from paceline_bench.workloads.factory import RequestFactory


def build(endpoint="completions", token_ids=False, vocabulary=None, content=1, notes=None, **keys):
    """`keys` are the workload's, and `content` seeds the tokens."""
    workload = Workload(**keys)
    factory = RequestFactory(
        workload=workload,
        count=workload.num_prompts,
        vocabulary=vocabulary or load_vocabulary("random:tiny"),
        shape_rng=np.random.default_rng(0),
        content_rng=np.random.default_rng(content),
        notes=[] if notes is None else notes,
    )
    return build_requests(factory, endpoint, token_ids)
