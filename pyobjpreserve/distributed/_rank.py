"""Which rank the calling thread is."""

from __future__ import annotations

import os
import stat
import threading
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ._groups import Group
    from ._link import Link

# Set by the launchers of MPICH and its relatives, of Open MPI, and by those that speak PMIx.
_LAUNCHER_VARIABLES = ("PMI_RANK", "OMPI_COMM_WORLD_SIZE", "PMIX_RANK")
_CLAIM = "PYOBJPRESERVE_MPI_PROCESS"


def _process_of_rank() -> int | None:
    """A rank's subprocesses inherit the launcher's variables, and MPI would abort in them.

    So the first process to get here leaves its id for them to find. If the rank never imports this
    package, they can still tell under MPICH: they lack its socket to the launcher.
    """
    if not any(name in os.environ for name in _LAUNCHER_VARIABLES):
        return None
    try:
        if "PMI_FD" in os.environ and not stat.S_ISSOCK(os.stat(int(os.environ["PMI_FD"])).st_mode):
            return None
    except OSError:
        return None
    return int(os.environ.setdefault(_CLAIM, str(os.getpid())))


_PROCESS_OF_RANK = _process_of_rank()


def is_mpi_rank() -> bool:
    """Whether ``mpiexec`` started this very process."""
    return os.getpid() == _PROCESS_OF_RANK


class _Running(threading.local):
    link: Link | None = None


running = _Running()
launches: set[object] = set()  # a token for each that is running in this process


def mpi() -> Any:
    try:
        from mpi4py import MPI
    except ImportError as error:
        raise ImportError("ranks that are MPI processes need mpi4py: pip install mpi4py") from error
    return MPI


def get_rank(group: Group | None = None) -> int:
    """This rank's number, or its position in a group. Outside ``launch`` it is 0, or MPI's rank."""
    if group is not None:
        return group.rank
    if (link := running.link) is not None:
        return link.rank
    return int(mpi().COMM_WORLD.rank) if is_mpi_rank() else 0


def get_world_size(group: Group | None = None) -> int:
    """The number of ranks, or of a group's. Outside ``launch`` it is 1, or MPI's world size."""
    if group is not None:
        return group.nranks
    if (link := running.link) is not None:
        return link.size
    return int(mpi().COMM_WORLD.size) if is_mpi_rank() else 1


def check_owner(rank: int) -> None:
    """Refuse another rank's shard, which would pass for this rank's and give wrong values."""
    link = running.link
    if link is not None and link.rank != rank:
        raise RuntimeError(
            f"rank {link.rank} cannot use a distributed tensor that holds rank {rank}'s shard: "
            "call shard_tensor() on each rank, inside the function given to launch()"
        )


def link_for(group: tuple[int, ...]) -> Link:
    link = running.link
    if link is None:
        raise RuntimeError(
            f"this needs ranks {list(group)} to communicate, which they can do only inside "
            "launch(), on the thread that runs its function"
        )
    if max(group) >= link.size:
        raise ValueError(f"there is no rank {max(group)} among the {link.size} that were launched")
    return link
