"""Joins processes into one run, and lets them exchange and compare small values."""

import hashlib
import os
from collections.abc import Iterable

import numpy as np

from stackwise import fastmath
from stackwise.fastmath.backends.jax.lazy import jax, jnp, multihost_utils
from stackwise.fastmath.types import Array


def initialize(
    coordinator: str | None = None,
    num_processes: int | None = None,
    process_id: int | None = None,
    *,
    timeout: int = 60,
) -> None:
    """Joins this process to the others. Call it in each, before anything is computed.

    Without arguments, JAX finds them in the cluster: Slurm, Open MPI, TPUs, or with `jax[k8s]`
    Kubernetes. Under the first two, a process that is alone on its machine uses all its GPUs, and
    otherwise one, unless `JAX_LOCAL_DEVICE_IDS` lists others. It waits up to five minutes for all
    processes to start.

    Args:
        coordinator: `HOST:PORT`, where the host is that of process 0 and the port is free.
        num_processes: The number of processes.
        process_id: This process's number, from 0.
        timeout: The seconds after which a process that has died or left ends the others.
    """
    given = [x is not None for x in (coordinator, num_processes, process_id)]
    if any(given) and not all(given):
        raise ValueError("Give the coordinator, the number of processes and the process id, all.")
    host, _, port = (coordinator or "").rpartition(":")
    if coordinator is not None and not (host and port.isdecimal() and 0 < int(port) < 2**16):
        raise ValueError(f"The coordinator must be HOST:PORT; got {coordinator!r}.")
    # JAX's service would swallow SIGTERM, which `Loop` needs to stop all processes at one step.
    jax.config.update("jax_enable_preemption_service", False)
    uses_all_gpus = _is_alone_on_its_machine() and not os.environ.get("JAX_LOCAL_DEVICE_IDS")
    jax.distributed.initialize(
        coordinator,
        num_processes,
        process_id,
        local_device_ids=[] if uses_all_gpus else None,  # With None, JAX picks one; [] hides none.
        cluster_detection_method="deactivate" if all(given) else None,
        heartbeat_timeout_seconds=timeout,
        shutdown_timeout_seconds=timeout,
        # By default the coordinator listens on every interface.
        coordinator_bind_address=coordinator if host in ("127.0.0.1", "localhost") else None,
    )


def _is_alone_on_its_machine() -> bool:
    """Tells whether Open MPI or Slurm started no other process of this run here."""
    environment = os.environ
    # Open MPI comes first: inside a Slurm job, Slurm's variables describe its daemons.
    if "OMPI_COMM_WORLD_LOCAL_SIZE" in environment:
        return environment["OMPI_COMM_WORLD_LOCAL_SIZE"] == "1"
    n_machines = environment.get("SLURM_STEP_NUM_NODES")
    return n_machines is not None and n_machines == environment.get("SLURM_NTASKS")


def is_chief() -> bool:
    """Tells whether this is the process that writes logs."""
    return fastmath.process_index() == 0


def gather(message: bytes) -> list[bytes]:
    """Returns every process's message, in their order. It waits for all of them."""
    if fastmath.process_count() == 1:
        return [message]
    lengths = multihost_utils.process_allgather(np.int32(len(message))).tolist()
    # Padded to a power of two, because each new length costs a compilation.
    padded = np.frombuffer(message.ljust(1 << max(lengths).bit_length()), np.uint8)
    rows = multihost_utils.process_allgather(padded)
    return [row[:n].tobytes() for row, n in zip(rows, lengths, strict=True)]


def all_agree(value: object, arrays: Iterable[Array] = ()) -> bool:
    """Tells whether all processes have the same `repr(value)`, and the same bytes in `arrays`."""
    if fastmath.process_count() == 1:
        return True
    digest = hashlib.sha256(repr(value).encode())
    for array in arrays:
        digest.update(np.asarray(array).tobytes())
    rows = multihost_utils.process_allgather(np.frombuffer(digest.digest(), np.uint8))
    return bool((rows == rows[0]).all())


def from_chief(number: int) -> int:
    """Returns the number that process 0 passed."""
    return int(gather(str(number).encode())[0])


class Ballot:
    """Finds the largest of the numbers that the processes cast in each round.

    The result comes one round late, so that no process has to wait for its devices.
    """

    def __init__(self) -> None:
        mesh = jax.sharding.Mesh(np.array(jax.devices()), "devices")
        self._votes = jax.NamedSharding(mesh, jax.P("devices"))
        self._count = jax.jit(jnp.max, out_shardings=jax.NamedSharding(mesh, jax.P()))
        self._last: Array = 0

    def cast(self, number: int) -> int:
        """Casts this process's vote, and returns the result of the round before."""
        votes = np.full(jax.local_device_count(), number, np.int32)
        result = self._count(jax.make_array_from_process_local_data(self._votes, votes))
        previous, self._last = self._last, result
        return int(previous)
