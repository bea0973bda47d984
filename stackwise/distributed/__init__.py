"""Training on several devices and machines: meshes, sharding rules, and moving arrays about."""

from stackwise.distributed.meshes import make_mesh
from stackwise.distributed.processes import initialize
from stackwise.distributed.replicas import (
    per_device_keys,
    replicate,
    shard_batch,
    to_host,
    unreplicate,
)
from stackwise.distributed.rules import FullyShard, Shard, ShardFirstAxis, TensorParallel

__all__ = [
    "FullyShard",
    "Shard",
    "ShardFirstAxis",
    "TensorParallel",
    "initialize",
    "make_mesh",
    "per_device_keys",
    "replicate",
    "shard_batch",
    "to_host",
    "unreplicate",
]
