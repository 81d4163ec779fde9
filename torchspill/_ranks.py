"""How many processes train together, and which of them this is."""

import os

import torch.distributed as dist

# As torchrun, Open MPI, MPICH and Slurm set it.
_LOCAL_SIZES = ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS", "SLURM_NTASKS_PER_NODE")


def rank_count() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def own_rank() -> int:
    return dist.get_rank() if rank_count() > 1 else 0


def ranks_on_this_host() -> int:
    """Where no launcher says, all ranks are taken to be here: asking them would be a collective."""
    for size in (os.environ.get(name, "") for name in _LOCAL_SIZES):
        if size.isdecimal() and int(size):
            return int(size)
    return rank_count()
