"""Distributed tensors and pipeline stages, on threads or under ``mpiexec``."""

from ._launch import launch
from ._mesh import ProcessMesh
from ._pipeline import Pipeline
from ._placements import Partial, Placement, Replicate, Shard
from ._rank import get_rank, get_world_size
from ._tensors import DistInfo, reshard, shard_tensor

__all__ = [
    "DistInfo",
    "Partial",
    "Pipeline",
    "Placement",
    "ProcessMesh",
    "Replicate",
    "Shard",
    "get_rank",
    "get_world_size",
    "launch",
    "reshard",
    "shard_tensor",
]
