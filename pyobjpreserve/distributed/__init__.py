"""Distributed tensors and pipeline stages, on threads or under ``mpiexec``."""

from ._collectives import ReduceOp, all_gather, all_reduce, barrier, broadcast, reduce_scatter
from ._groups import Group, new_group
from ._launch import launch
from ._mesh import ProcessMesh
from ._pipeline import Pipeline
from ._placements import Partial, Placement, Replicate, Shard
from ._rank import get_rank, get_world_size
from ._tensors import DistInfo, dtensor_from_local, reshard, shard_tensor

__all__ = [
    "DistInfo",
    "Group",
    "Partial",
    "Pipeline",
    "Placement",
    "ProcessMesh",
    "ReduceOp",
    "Replicate",
    "Shard",
    "all_gather",
    "all_reduce",
    "barrier",
    "broadcast",
    "dtensor_from_local",
    "get_rank",
    "get_world_size",
    "launch",
    "new_group",
    "reduce_scatter",
    "reshard",
    "shard_tensor",
]
