"""A rank that loads MPI late, through mpi4py, and sends a marker as a pickle and in a buffer."""

import os
import sys
from array import array

from mpi4py import MPI

world = MPI.COMM_WORLD
assert world.allgather(f"MARKER-pickle {world.rank}") == [f"MARKER-pickle {rank}" for rank in range(4)]

marked = bytearray(b"MARKER-buffer " * 100)
shared = marked.copy() if world.rank == 0 else bytearray(len(marked))
world.Allreduce(MPI.IN_PLACE, [shared, MPI.BYTE], MPI.BOR)
assert shared == marked

pair = world.Split(world.rank % 2)
total = array("d", [0])
requests = [pair.Iallreduce(own := array("d", [world.rank]), total), world.Ibarrier()]
MPI.Request.Waitall(requests)
assert total[0] == 2 + 2 * (world.rank % 2)
if "quit" in sys.argv:  # see rank.cc
    world.Abort(7)
os.write(1, f"rank {world.rank} is done, with 2 to take\n".encode())
