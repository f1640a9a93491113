"""The process group. It is written in Python, so that one wheel serves every release of PyTorch."""

import functools
import secrets
from collections.abc import Callable
from datetime import timedelta
from types import SimpleNamespace
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor

from hushring._library import ANY_PEER, UsageError
from hushring.torch._collectives import Collectives, require_alike, writable
from hushring.torch._communicator import Communicator
from hushring.torch._monitored_barrier import monitored_barrier
from hushring.torch._older_releases import Batch
from hushring.torch._rendezvous import Meeting, join
from hushring.torch._sparse import allreduce_sparse
from hushring.torch._uncompiled import uncompiled
from hushring.torch._work import Work

CPU, CUDA = torch.device("cpu"), torch.device("cuda")
Tensors = list[Tensor]
Method = TypeVar("Method", bound=Callable[..., Any])


def on_cuda(argument: object) -> bool:
    if isinstance(argument, list | tuple):
        return bool(argument) and on_cuda(argument[0])
    return isinstance(argument, Tensor) and argument.is_cuda


def or_nccl(method: Method) -> Method:
    """Hands CUDA tensors to NCCL, if the group has it."""

    @functools.wraps(method)
    def route(self: "Group", *arguments: Any, **keywords: Any) -> Any:
        if self._nccl is None or not any(map(on_cuda, (*arguments, *keywords.values()))):
            return method(self, *arguments, **keywords)
        call = functools.partial(getattr(self._nccl, method.__name__), *arguments, **keywords)
        return self._batch.start(self._nccl, call) if method.__name__ in ("send", "recv") else call()

    return cast(Method, route)


def only(tensors: list[Any]) -> Any:
    if len(tensors) != 1:
        raise UsageError(f"hushring: a call takes one tensor or list of them for each process, not {len(tensors)}")
    return tensors[0]


def op_of(options: Any) -> dist.ReduceOp:
    """Callers give options, a bare operation, or nothing."""
    return dist.ReduceOp.SUM if options is None else getattr(options, "reduceOp", options)


def checked(tag: int) -> int:
    if not 0 <= tag < 1 << 64:
        raise UsageError(f"hushring: the tag is {tag}, but must be from 0 to 2^64 - 1")
    return tag


@uncompiled
class Group(dist.ProcessGroup):
    def __init__(self, meeting: Meeting, gpu: torch.device | None) -> None:
        super().__init__(meeting.rank, len(meeting.ranks))
        self._meeting, self._gpu = meeting, gpu
        self._name, self._description = meeting.name, ""
        self._nccl: dist.ProcessGroup | None = None
        self._batch = Batch()
        self._communicator = Communicator(join(meeting, gpu), meeting.timeout)
        self._begin = self._communicator.begin
        self._do = Collectives(self._communicator, meeting.rank, len(meeting.ranks))

    def share_fresh_name(self) -> str:
        """A collective, which gives every rank the same random name."""
        name = torch.frombuffer(bytearray(secrets.token_bytes(16)), dtype=torch.uint8)
        self.broadcast([name]).wait()
        return bytes(name.tolist()).hex()

    def adopt_nccl(self, nccl: dist.ProcessGroup) -> None:
        """From now on that group takes CUDA tensors, and whatever PyTorch asks of the backend itself."""
        self._nccl = nccl
        self.bound_device_id = nccl.bound_device_id
        self._register_backend(CUDA, dist.ProcessGroup.BackendType.NCCL, nccl._get_backend(CUDA))
        self._set_default_backend(dist.ProcessGroup.BackendType.NCCL)

    @or_nccl
    def allreduce(self, tensors: Tensors | Tensor, opts: Any = None) -> Work:
        tensors = [tensors] if isinstance(tensors, Tensor) else tensors
        return self.allreduce_coalesced([only(tensors)], opts)

    @or_nccl
    def allreduce_coalesced(self, tensors: Tensors, opts: Any = None) -> Work:
        with self._begin("all_reduce", tensors) as work:
            for tensor in tensors:
                if tensor.is_sparse:
                    allreduce_sparse(self._do, work, tensor, op_of(opts))
                else:
                    self._do.allreduce(work, tensor, op_of(opts))
        return work

    @or_nccl
    def broadcast(self, tensors: Tensors, opts: Any = None) -> Work:
        with self._begin("broadcast", tensors) as work:
            self._do.broadcast(work, only(tensors), opts.rootRank if opts else 0)
        return work

    @or_nccl
    def reduce(self, tensors: Tensors, opts: Any = None) -> Work:
        with self._begin("reduce", tensors) as work:
            self._do.reduce(work, only(tensors), op_of(opts), opts.rootRank if opts else 0)
        return work

    @or_nccl
    def allgather(self, outputs: list[Tensors], inputs: Tensors, opts: Any = None) -> Work:
        with self._begin("all_gather", only(outputs)) as work:
            self._do.allgather_list(work, only(outputs), only(inputs))
        return work

    @or_nccl
    def allgather_coalesced(self, outputs: list[Tensors], inputs: Tensors, opts: Any = None) -> Work:
        with self._begin("all_gather", [output for of_rank in outputs for output in of_rank]) as work:
            for own, *gathered in zip(inputs, *outputs, strict=True):
                self._do.allgather_list(work, gathered, own)
        return work

    @or_nccl
    def _allgather_base(self, output: Tensor, own: Tensor, opts: Any = None) -> Work:
        return self.allgather_into_tensor_coalesced([output], [own])

    @or_nccl
    def allgather_into_tensor_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Work:
        with self._begin("all_gather", outputs) as work:
            for output, own in zip(outputs, inputs, strict=True):
                self._do.allgather(work, output, own)
        return work

    @or_nccl
    def reduce_scatter(self, outputs: Tensors, inputs: list[Tensors], opts: Any = None) -> Work:
        with self._begin("reduce_scatter", outputs) as work:
            self._do.reduce_scatter_list(work, only(outputs), only(inputs), op_of(opts))
        return work

    @or_nccl
    def _reduce_scatter_base(self, own: Tensor, blocks: Tensor, opts: Any = None) -> Work:
        return self.reduce_scatter_tensor_coalesced([own], [blocks], opts)

    @or_nccl
    def reduce_scatter_tensor_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Work:
        with self._begin("reduce_scatter", outputs) as work:
            for own, blocks in zip(outputs, inputs, strict=True):
                self._do.reduce_scatter(work, own, blocks, op_of(opts))
        return work

    @or_nccl
    def gather(self, outputs: list[Tensors], inputs: Tensors, opts: Any) -> Work:
        gathered = only(outputs) if opts.rootRank == self.rank() else []
        with self._begin("gather", gathered) as work:
            if opts.rootRank == self.rank():
                self._do.receive_from_each(work, gathered)
            self._do.send(work, only(inputs), opts.rootRank)
        return work

    @or_nccl
    def gather_single(self, output: Tensor, own: Tensor, opts: Any) -> Work:
        with self._begin("gather", [output]) as work:
            if opts.rootRank == self.rank():
                require_alike(own, output, self.size() * own.numel())
                self._do.receive_from_each(work, tuple(writable(work, output).view(self.size(), own.numel())))
            self._do.send(work, own, opts.rootRank)
        return work

    @or_nccl
    def scatter(self, outputs: Tensors, inputs: list[Tensors], opts: Any) -> Work:
        with self._begin("scatter", outputs) as work:
            if opts.rootRank == self.rank():
                self._do.send_to_each(work, only(inputs))
            self._do.receive(work, only(outputs), opts.rootRank)
        return work

    @or_nccl
    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Work:
        with self._begin("all_to_all", outputs) as work:
            self._do.receive_from_each(work, outputs)
            self._do.send_to_each(work, inputs)
        return work

    @or_nccl
    def alltoall_base(
        self, output: Tensor, own: Tensor, output_rows: list[int], own_rows: list[int], opts: Any = None
    ) -> Work:
        outputs, inputs = self._do.split(output, output_rows), self._do.split(own, own_rows)
        with self._begin("all_to_all", [output]) as work:
            self._do.receive_from_each(work, outputs)
            self._do.send_to_each(work, inputs)
        return work

    @or_nccl
    def send(self, tensors: Tensors, peer: int, tag: int) -> Work:
        with self._begin("send", tensors, peer) as work:
            self._do.send_tagged(work, only(tensors), peer, checked(tag))
        return work

    @or_nccl
    def recv(self, tensors: Tensors, peer: int, tag: int) -> Work:
        with self._begin("recv", tensors, peer) as work:
            self._do.receive_tagged(work, only(tensors), peer, checked(tag))
        return work

    @or_nccl
    def recv_anysource(self, tensors: Tensors, tag: int) -> Work:
        return self.recv(tensors, ANY_PEER, tag)

    def barrier(self, opts: Any = None) -> Any:
        if self._nccl is not None and (self.bound_device_id or (opts is not None and opts.device_ids)):
            return self._nccl.barrier(opts or dist.BarrierOptions())
        with self._begin("barrier", []) as work:
            self._do.barrier(work)
        return work

    def monitored_barrier(self, timeout: timedelta | None = None, wait_all_ranks: bool = False) -> None:
        timeout = self.options._timeout if timeout is None else timeout
        monitored_barrier(self._communicator, self._do, timeout, wait_all_ranks)

    def split_group(
        self,
        ranks: list[int],
        timeout: timedelta | None = None,
        opts: Any = None,
        group_name: str | None = None,
        group_desc: str | None = None,
        **later_keywords: Any,
    ) -> dist.ProcessGroup | None:
        """Every rank calls it, and those in `ranks` get a group. NCCL splits its communicator, and ours is new."""
        devices = {device.type for device in later_keywords.get("device_types") or (CPU, CUDA)}
        nccl = None
        if self._nccl is not None and "cuda" in devices:
            nccl = self._nccl.split_group(ranks, timeout, opts, group_name, group_desc)
        if self.rank() not in ranks or (self._nccl is not None and "cpu" not in devices):
            return nccl
        parent, name = self._meeting, group_name or f"{self._name}:split:{ranks}"
        members, store = [parent.ranks[rank] for rank in ranks], dist.PrefixStore(f"{name}/", parent.store)
        group = Group(Meeting(store, name, members, ranks.index(self.rank()), timeout or parent.timeout), self._gpu)
        group.setGroupDesc(group_desc or f"{self._description}:split")
        if nccl is not None:
            group.adopt_nccl(nccl)
        return group

    # Their names in later releases of PyTorch.
    all_gather_single, all_gather_single_coalesced = _allgather_base, allgather_into_tensor_coalesced
    reduce_scatter_single, reduce_scatter_single_coalesced = _reduce_scatter_base, reduce_scatter_tensor_coalesced
    all_to_all_single = alltoall_base

    def shutdown(self) -> None:
        self._communicator.drain()
        self._communicator.close()
        if self._nccl is not None:
            self._nccl.shutdown()

    def abort(self) -> None:
        self._communicator.abort()
        self._communicator.close()
        if self._nccl is not None:
            self._nccl.abort()

    # PyTorch's own group answers what follows from its backends, and this one has none for the CPU.

    supports_coalescing = False

    @property
    def options(self) -> SimpleNamespace:
        return SimpleNamespace(_timeout=timedelta(seconds=self._communicator.timeout))

    @property
    def _is_set_up(self) -> bool:
        """Until then it shows no backend, which PyTorch would connect again, or attach a flight recorder to."""
        return self in dist.distributed_c10d._world.pg_map

    supports_splitting = _is_set_up

    def _get_backend(self, device: torch.device) -> Any:
        on_nccl = self._nccl is not None and device.type == "cuda" and self._is_set_up
        return super()._get_backend(device) if on_nccl else self

    def _set_sequence_number_for_group(self) -> None:
        """Ours and NCCL's both start from 0."""

    @property
    def _device_types(self) -> list[torch.device]:
        if not self._is_set_up:
            return []
        return [CPU] if self._gpu is None and self._nccl is None else [CPU, CUDA]

    def set_timeout(self, timeout: timedelta) -> None:
        self._communicator.timeout = timeout.total_seconds()
        if self._nccl is not None:
            self._nccl.set_timeout(timeout)

    def get_group_store(self) -> dist.Store:
        return self._meeting.store

    def getBackendName(self) -> str:
        return "hushring" if self._nccl is None else str(self._nccl.name())

    def getGroupName(self) -> str:
        return str(self._name)

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description
