"""Running Python functions in a process with the guard, and opening sockets there as a named library would."""

import ctypes
import errno
import os
import select
import shutil
import socket
import stat
import struct
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

from harness.environment import environment
from harness.paths import GUARD, TEST_LIB
from harness.processes import CAPTURED, MIB
from harness.waiting import PATIENCE

PYTHONS_SOCKETS = "_socket,program"  # the module is built into some interpreters
NCCL_ONLY, EVERYTHING = 1, 2


def guarded(**variables):
    return environment(**{"LD_PRELOAD": GUARD} | variables)


def command_for(function, *arguments):
    """The arguments must survive repr()."""
    folder = str(Path(function.__code__.co_filename).resolve().parent)
    code = f"from {function.__module__} import {function.__name__} as call; call(*{arguments!r})"
    return [sys.executable, "-c", f"import sys; sys.path.append({folder!r}); {code}"]


def run(function, *arguments, **variables):
    """Calls the function in a guarded process, where it must not raise. Gives what it printed."""
    done = subprocess.run(
        command_for(function, *arguments), env=guarded(**variables), timeout=10 * PATIENCE, **CAPTURED
    )
    assert done.returncode == 0, done.stdout
    return done.stdout


@contextmanager
def failing(*numbers):
    try:
        yield
    except OSError as error:
        assert error.errno in numbers, error
    else:
        raise AssertionError("no error")


def fill(connection):
    """Writes until nothing more has been taken for a while, and gives the count."""
    connection.setblocking(False)
    total = 0
    while select.select([], [connection], [], 0.2)[1]:
        total += connection.send(bytes(MIB))
    connection.setblocking(True)
    return total


def in_child(function):
    if (child := os.fork()) == 0:
        status = 1
        try:
            function()
            status = 0
        finally:
            os._exit(status)
    return child


def load_guard(scope):
    guard = ctypes.CDLL(str(GUARD), os.RTLD_GLOBAL)
    guard.hushring_guard_start(scope)
    return guard


def is_sealed(connection):
    """Whether a stand-in has the socket's place. This asks the kernel in a way that the guard does not wrap."""
    assert stat.S_ISSOCK(os.fstat(connection.fileno()).st_mode)
    return os.getxattr(connection.fileno(), "system.sockprotoname").startswith(b"UNIX")


def receive_all(connection):
    return b"".join(iter(lambda: connection.recv(1 << 20), b""))


def receive_exactly(connection, size):
    data = bytearray()
    while len(data) < size:
        more = connection.recv(size - len(data))
        assert more, "the connection ended early"
        data += more
    return bytes(data)


class Library:
    """security/guard/caller.c, loaded under a file name."""

    def __init__(self, name, with_nccl=False, jumps=True, mode=os.RTLD_LOCAL):
        with tempfile.TemporaryDirectory() as folder:
            os.makedirs(os.path.dirname(path := f"{folder}/{name}"), exist_ok=True)
            shutil.copy(TEST_LIB / f"libguard_caller{'_with_nccl' * with_nccl}.so", path)
            self.handle = ctypes.CDLL(path, mode, use_errno=True)
        self.prefix = "call" if jumps else "check"

    def call(self, name, *arguments):
        if getattr(self.handle, f"{self.prefix}_{name}")(*arguments):
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))

    def listen(self, host="127.0.0.1", port=0):
        listener = socket.socket()
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind((host, port))
        self.call("listen", listener.fileno(), 64)
        listener.settimeout(PATIENCE)
        return listener

    def connect(self, port, host="127.0.0.1"):
        connection = socket.socket()
        address = struct.pack("=H", socket.AF_INET) + struct.pack(">H4s8x", port, socket.inet_aton(host))
        try:
            self.call("connect", connection.fileno(), address, len(address))
        except OSError:
            connection.close()
            raise
        connection.settimeout(PATIENCE)
        return connection


def port_of(listener):
    return listener.getsockname()[1]


def ask(port):
    """Prints the answer, or the name of the error."""
    try:
        connection = Library("libnccl.so.2").connect(port)
        connection.sendall(b"question")
        connection.shutdown(socket.SHUT_WR)
        print(receive_all(connection).decode())
    except OSError as error:
        print(errno.errorcode[error.errno])


def echo(library):
    """Prints a port, and then serves one caller after another. Prints the size of what each sent, or its errno."""
    listener = Library(library).listen("0.0.0.0" if "torch" in library else "127.0.0.1")
    listener.settimeout(None)
    print(port_of(listener), flush=True)
    while True:
        with listener.accept()[0] as connection:
            try:
                connection.sendall(data := receive_all(connection))
                print("accepted", len(data), flush=True)
            except OSError as error:
                print("accepted, then errno", error.errno, flush=True)
