"""Keeps torch.compile out of the backend, whose Python it would try to trace when DDP's C++ calls it."""

import inspect
from typing import TypeVar

from torch._C._dynamo.eval_frame import _FrameAction, _FrameExecStrategy, set_code_exec_strategy

Class = TypeVar("Class", bound=type)


def uncompiled(cls: Class) -> Class:
    """Covers the methods and all that they call. torch.compiler.disable would take seconds to import the compiler."""
    for member in vars(cls).values():
        function = member.fget if isinstance(member, property) else member
        if inspect.isfunction(function):
            set_code_exec_strategy(function.__code__, _FrameExecStrategy(_FrameAction.SKIP, _FrameAction.SKIP))
    return cls
