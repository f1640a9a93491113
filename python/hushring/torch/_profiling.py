"""Shows each call in torch.profiler as `hushring:NAME`, from its start to its end."""

from collections.abc import Callable, Sequence

import torch
from torch.futures import Future

_outlived: list[object] = []


def is_recording() -> bool:
    return bool(torch.autograd._profiler_enabled())


def begin_range(name: str, tensors: Sequence[torch.Tensor]) -> Callable[[], None]:
    """Returns what ends it. The future takes this thread's profiler to whichever thread does that."""
    record = torch.autograd._record_function_with_args_enter(f"hushring:{name}", *tensors)
    ended: Future[None] = Future()
    torch.ops.profiler._call_end_callbacks_on_jit_fut._RecordFunction(record, ended)

    def end() -> None:
        if torch.autograd.profiler._is_profiler_enabled:
            ended.set_result(None)
        else:  # the profiler has stopped, and freed the event that ending or dropping the range would write to
            _outlived.append(ended)

    return end
