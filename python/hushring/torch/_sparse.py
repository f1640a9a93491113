"""The allreduce of sparse tensors: every rank gets all ranks' entries, and adds them up in the order of the ranks."""

import zlib

import torch
import torch.distributed as dist
from torch import Tensor

from hushring._library import Op, UsageError
from hushring.torch._collectives import Collectives, reduction
from hushring.torch._work import Work


def allreduce_sparse(do: Collectives, work: Work, tensor: Tensor, op: dist.ReduceOp) -> None:
    """The entries can be received only once their counts have come. Tags keep later calls from overtaking them."""
    if reduction(tensor, op)[1] != Op.SUM:
        raise UsageError("hushring: sparse tensors of numbers can only be summed")
    own, tag = tensor.detach().coalesce().cpu(), do.take_tag()
    kind = f"{own.dtype} of shape {list(own.shape)} with {own.sparse_dim()} sparse dimensions"
    digest = zlib.crc32(kind.encode())
    headers = [torch.tensor([own._nnz(), digest], device="cpu") for _ in range(do.size)]
    indices, values = [own.indices()] * do.size, [own.values()] * do.size
    do.exchange(work, headers, tag)

    def exchange_entries() -> None:
        for rank, (count, their_digest) in enumerate(header.tolist() for header in headers):
            if their_digest != digest:
                raise UsageError(f"hushring: rank {rank}'s sparse tensor is not {kind}, as this rank's is")
            if rank != do.rank:
                indices[rank] = indices[rank].new_empty(own.sparse_dim(), count)
                values[rank] = values[rank].new_empty(count, *own.shape[own.sparse_dim() :])
        do.exchange(work, indices, tag)
        do.exchange(work, values, tag)

    def add_up() -> None:
        with torch.inference_mode(tensor.is_inference()), torch.no_grad():
            entries = torch.cat(indices, dim=1), torch.cat(values)
            total = torch.sparse_coo_tensor(*entries, own.shape, device="cpu", check_invariants=True).coalesce()
            tensor.copy_(total.to(tensor.device))

    work.later += exchange_entries, add_up
