"""`hushring run`, for a process that is already running."""

import contextlib
import ctypes
import os
import shlex
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path

from hushring import _guard
from hushring._library import UsageError
from hushring._programs import BIN

PLUGIN = "libnccl-net-hushring.so"
# The command that was on the path need not be this package's, nor its libraries the first in these.
PATHS = ("LD_LIBRARY_PATH", "LD_PRELOAD", "NCCL_ENV_PLUGIN", "HUSHRING_ENV_PLUGIN")


def enable(
    key_file: str | os.PathLike[str] | None = None,
    *,
    collnet: bool = False,
    seal: str | Iterable[str] = (),
    no_seal: str | Iterable[str] = (),
) -> None:
    """Encrypts what this process and its later children send through NCCL, Gloo, PyTorch's stores and RPC, and ZeroMQ.

    The key is `key_file`, else HUSHRING_KEY_FILE or HUSHRING_KEY. The others are the options of `hushring run`.
    A store that exists already, or that an unguarded torchrun holds, stays in clear and is named on standard error. A
    second call, or one under `hushring run`, changes nothing unless its arguments differ. Raises UsageError for a bad
    key or setting, or if NCCL has started with other settings.
    """
    options = ["--collnet"] if collnet else []
    for option, libraries in (("--seal", seal), ("--no-seal", no_seal)):
        options += [f"{option}={library}" for library in ([libraries] if isinstance(libraries, str) else libraries)]
    _enable(key_file, options, only_nccl=False)


def enable_for_nccl() -> None:
    """For a group of some ranks only, whose Gloo groups and stores must go on working with the other ranks'."""
    _enable(None, [], only_nccl=True)


def enable_beside_nccl() -> None:
    """For a process whose NCCL runs sealed already, and must keep its settings."""
    wanted, _ = _wanted_variables([], dict(os.environ))
    _start_guard(wanted, only_nccl=False)


def _wanted_variables(options: list[str], environment: dict[str, str]) -> tuple[dict[str, str], str]:
    """What `hushring env` would set, and its notes."""
    command = [str(BIN / "hushring"), "env", *options]
    done = subprocess.run(command, env=environment, stdin=subprocess.DEVNULL, capture_output=True)
    notes = os.fsdecode(done.stderr)
    if done.returncode:
        raise UsageError(notes.strip() or f"hushring: `hushring env` ended with status {done.returncode}")
    return dict(word.split("=", 1) for word in shlex.split(os.fsdecode(done.stdout)) if "=" in word), notes


def _library_folder(wanted: dict[str, str]) -> str:
    return wanted["LD_LIBRARY_PATH"].split(":")[0]


def _start_guard(wanted: dict[str, str], only_nccl: bool) -> None:
    if "LD_PRELOAD" not in wanted:  # the guard is off
        return
    if only_nccl:
        _guard.start_for_nccl(_library_folder(wanted))
    else:
        _guard.start(_library_folder(wanted))
        os.environ["LD_PRELOAD"] = wanted["LD_PRELOAD"]


def _enable(key_file: str | os.PathLike[str] | None, options: list[str], only_nccl: bool) -> None:
    before, environment = dict(os.environ), dict(os.environ)
    # Whatever fails below, a program that carries on must not fall back to plaintext.
    os.environ["NCCL_NET"] = "hushring"
    if key_file is not None:
        environment.pop("HUSHRING_KEY", None)
        environment["HUSHRING_KEY_FILE"] = os.fspath(key_file)
    wanted, notes = _wanted_variables(options, environment)
    changes = [name for name, value in wanted.items() if before.get(name) != value and name not in PATHS]

    if not environment.get("HUSHRING_KEY_FILE") and not environment.get("HUSHRING_KEY"):
        raise UsageError("hushring: no key: pass key_file, or set HUSHRING_KEY_FILE. `hushring keygen FILE` makes one")
    if has_started() and (changes or not _guard.is_loaded(PLUGIN)):
        raise UsageError(
            "hushring: NCCL has already started in this process, and would go on as it is. Call hushring.enable() "
            "before init_process_group, or start the job with `hushring run`"
        )

    if changes:
        sys.stderr.write(notes)
    if key_file is not None:
        os.environ.pop("HUSHRING_KEY", None)
    os.environ.update({name: value for name, value in wanted.items() if name != "LD_PRELOAD"})
    _start_guard(wanted, only_nccl)
    # The loader read LD_LIBRARY_PATH when the process began, but NCCL's dlopen also finds a loaded library by its name.
    if not _guard.is_loaded(PLUGIN):
        ctypes.CDLL(os.path.join(_library_folder(wanted), PLUGIN))


def is_enabled() -> bool:
    return os.environ.get("NCCL_NET") == "hushring" and _guard.is_loaded(PLUGIN)


def has_started() -> bool:
    """NCCL has no call that says so, but each communicator holds a Unix socket with this name, whoever made it."""
    rows = (line.split() for line in Path("/proc/self/net/unix").read_bytes().splitlines())
    sockets = {f"socket:[{row[6].decode()}]" for row in rows if b"/nccl-socket-" in row[-1]}
    for descriptor in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(OSError):  # closed meanwhile
            if os.readlink(descriptor) in sockets:
                return True
    return False
