"""Process 1 goes wrong in the way that is named, while the others work on the torch backend."""

import os
import sys
import time

import numpy as np

import spmd

fault, odd = sys.argv[1], os.environ["RANK"] == "1"
mesh = spmd.ProcessMesh.of(x=2)
if odd and fault == "leaves at once":
    sys.exit(0)


def look_up_then_gather(ids, table):
    return spmd.reshard(spmd.reshard(spmd.ops.embedding(ids, table), mesh, dims_mapping=[0, -1]), mesh)


with spmd.backend("torch"):
    table = spmd.shard_tensor(np.ones((4, 3), "float32"), mesh)
    ids = spmd.DistTensor.from_blocks(
        spmd.TensorSpec.parse("i64[2@x]", mesh), lambda rank: [9 * rank * (fault == "raises in a plan")]
    )
    plan = spmd.plan(look_up_then_gather, ids, table, strict=True)
    if odd and fault == "leaves":
        sys.exit(0)
    if odd and fault == "vanishes":
        os._exit(0)
    plan.run(ids, table)
    time.sleep(600)
