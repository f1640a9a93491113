"""PyTorch's collectives in terms of the C API's. Contiguous tensors are used where they lie."""

import ctypes
import itertools
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from hushring._library import Op, Type, UsageError
from hushring.torch._communicator import Communicator
from hushring.torch._work import Work

# For the collectives that are made of messages in order, for the caller's messages, and for tagged ones of our own.
OWN_LANE, CALLERS_LANE, INTERNAL_TAGS_LANE = range(3)
TYPES = {getattr(torch, name.lower()): number for name, number in Type.__members__.items()} | {torch.bool: Type.UINT8}
OPS = {"SUM": Op.SUM, "PRODUCT": Op.PROD, "MAX": Op.MAX, "MIN": Op.MIN, "AVG": Op.AVG}
OPS |= {"BAND": Op.AND, "BOR": Op.OR, "BXOR": Op.XOR}
LOGICAL = {Op.SUM: Op.MAX, Op.PROD: Op.MIN}  # a bool must stay 0 or 1


def reduction(tensor: Tensor, op: dist.ReduceOp) -> tuple[Type, Op]:
    name = getattr(op, "op", op).name
    if tensor.dtype not in TYPES or name not in OPS or (tensor.dtype == torch.bool and name == "AVG"):
        raise UsageError(f"hushring: there is no {name} of {tensor.dtype}")
    return TYPES[tensor.dtype], LOGICAL.get(OPS[name], OPS[name]) if tensor.dtype == torch.bool else OPS[name]


def stream_of(tensor: Tensor) -> int | None:
    return torch.cuda.current_stream(tensor.device).cuda_stream if tensor.is_cuda else None


def readable(work: Work, tensor: Tensor) -> Tensor:
    """The tensor, or a copy if its memory is not simply its elements in order."""
    if tensor.layout != torch.strided or tensor.device.type not in ("cpu", "cuda"):
        raise UsageError(
            f"hushring: tensors must be dense, on the CPU or a GPU, not {tensor.layout} on {tensor.device}"
        )
    if not tensor.is_contiguous() or tensor.is_conj() or tensor.is_neg():
        tensor = tensor.detach().clone(memory_format=torch.contiguous_format)
    elif tensor.numel() and not tensor.data_ptr():
        raise UsageError(f"hushring: this {type(tensor).__name__} has no memory of its own")
    work.buffers.append(tensor.detach())  # keeps the memory, even if the tensor is given another
    return tensor


def writable(work: Work, tensor: Tensor) -> Tensor:
    buffer = readable(work, tensor)
    if buffer is not tensor:
        work.copies.append((tensor, buffer))
    return buffer


def require_alike(first: Tensor, second: Tensor, elements: int) -> None:
    """The library takes addresses, so this is all that keeps it within the second tensor."""
    if second.dtype != first.dtype or second.device != first.device or second.numel() != elements:
        raise UsageError(
            f"hushring: expected {elements} elements of {first.dtype} on {first.device}, "
            f"and got {second.numel()} of {second.dtype} on {second.device}"
        )


class Collectives:
    """Each method starts its requests, and adds them to the work."""

    def __init__(self, communicator: Communicator, rank: int, size: int) -> None:
        self._start = communicator.start
        self.rank, self.size = rank, size
        self._tags = itertools.count()

    def take_tag(self) -> int:
        """A new tag for INTERNAL_TAGS_LANE. It is the same on every rank, if only collectives take one."""
        return next(self._tags)

    def _for_each_rank(self, counts: Sequence[int]) -> "ctypes.Array[ctypes.c_uint64]":
        if len(counts) != self.size:
            raise UsageError(f"hushring: there are {self.size} ranks, and {len(counts)} tensors or sizes were given")
        return (ctypes.c_uint64 * self.size)(*counts)

    def allreduce(self, work: Work, tensor: Tensor, op: dist.ReduceOp) -> None:
        how, address = reduction(tensor, op), writable(work, tensor).data_ptr()
        self._start(work, "iallreduce", address, address, tensor.numel(), *how, stream_of(tensor))

    def broadcast(self, work: Work, tensor: Tensor, root: int) -> None:
        address = (readable if root == self.rank else writable)(work, tensor).data_ptr()
        self._start(work, "ibroadcast", address, address, tensor.nbytes, Type.UINT8, root, stream_of(tensor))

    def allgather(self, work: Work, output: Tensor, own: Tensor, counts: Sequence[int] | None = None) -> None:
        counts = [own.numel()] * self.size if counts is None else counts
        sizes = self._for_each_rank([count * own.element_size() for count in counts])
        require_alike(output, own, counts[self.rank])
        require_alike(own, output, sum(counts))
        addresses = readable(work, own).data_ptr(), writable(work, output).data_ptr()
        self._start(work, "iallgatherv", *addresses, sizes, Type.UINT8, stream_of(own))

    def allgather_list(self, work: Work, outputs: Sequence[Tensor], own: Tensor) -> None:
        counts = [output.numel() for output in outputs]
        for output in outputs:
            require_alike(own, output, output.numel())
        together = own.new_empty(sum(counts))
        self.allgather(work, together, own, counts)
        work.copies += zip(outputs, together.split(counts), strict=True)

    def reduce_scatter(
        self, work: Work, own: Tensor, blocks: Tensor, op: dist.ReduceOp, counts: Sequence[int] | None = None
    ) -> None:
        counts = [own.numel()] * self.size if counts is None else counts
        sizes, how = self._for_each_rank(counts), reduction(own, op)
        require_alike(blocks, own, counts[self.rank])
        require_alike(own, blocks, sum(counts))
        addresses = readable(work, blocks).data_ptr(), writable(work, own).data_ptr()
        self._start(work, "ireduce_scatterv", *addresses, sizes, *how, stream_of(own))

    def reduce_scatter_list(self, work: Work, own: Tensor, blocks: Sequence[Tensor], op: dist.ReduceOp) -> None:
        together = torch.cat([block.detach().reshape(-1) for block in blocks])
        self.reduce_scatter(work, own, together, op, [block.numel() for block in blocks])

    def reduce(self, work: Work, tensor: Tensor, op: dist.ReduceOp, root: int) -> None:
        if not 0 <= root < self.size:
            raise UsageError(f"hushring: the root is {root}, and there are {self.size} ranks")
        counts = [tensor.numel() * (rank == root) for rank in range(self.size)]
        self.reduce_scatter(work, tensor if root == self.rank else tensor.new_empty(0), tensor, op, counts)

    def barrier(self, work: Work) -> None:
        self._start(work, "ibarrier")

    def send(self, work: Work, tensor: Tensor, peer: int) -> None:
        self._start(work, "isend", readable(work, tensor).data_ptr(), tensor.nbytes, peer, OWN_LANE, stream_of(tensor))

    def receive(self, work: Work, tensor: Tensor, peer: int) -> None:
        address, size = writable(work, tensor).data_ptr(), tensor.nbytes
        self._start(work, "irecv", address, size, peer, OWN_LANE, stream_of(tensor), expected_bytes=size)

    def send_tagged(self, work: Work, tensor: Tensor, peer: int, tag: int, lane: int = CALLERS_LANE) -> None:
        address = readable(work, tensor).data_ptr()
        self._start(work, "isend_tagged", address, tensor.nbytes, peer, lane, tag, stream_of(tensor))

    def receive_tagged(self, work: Work, tensor: Tensor, peer: int, tag: int, lane: int = CALLERS_LANE) -> None:
        address, size, stream = writable(work, tensor).data_ptr(), tensor.nbytes, stream_of(tensor)
        self._start(work, "irecv_tagged", address, size, peer, lane, tag, work.source, stream, expected_bytes=size)

    def exchange(self, work: Work, tensors: Sequence[Tensor], tag: int) -> None:
        """Sends this rank's tensor to every other rank, and receives each of theirs."""
        own = readable(work, tensors[self.rank])
        for peer, tensor in enumerate(tensors):
            if peer != self.rank:
                self.receive_tagged(work, tensor, peer, tag, INTERNAL_TAGS_LANE)
                self.send_tagged(work, own, peer, tag, INTERNAL_TAGS_LANE)

    def send_to_each(self, work: Work, tensors: Sequence[Tensor]) -> None:
        self._for_each_rank([tensor.numel() for tensor in tensors])
        for peer, tensor in enumerate(tensors):
            self.send(work, tensor, peer)

    def receive_from_each(self, work: Work, tensors: Sequence[Tensor]) -> None:
        self._for_each_rank([tensor.numel() for tensor in tensors])
        for peer, tensor in enumerate(tensors):
            self.receive(work, tensor, peer)

    def split(self, tensor: Tensor, rows: Sequence[int]) -> Sequence[Tensor]:
        """The parts for all_to_all_single, equal if no rows are given."""
        rows = rows or [len(tensor) // self.size] * self.size
        if len(rows) != self.size or sum(rows) != len(tensor):
            raise UsageError(f"hushring: {len(tensor)} rows do not split into {list(rows)} for {self.size} ranks")
        return tuple(tensor.detach().split(list(rows)))
