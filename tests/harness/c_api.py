"""hushring.h through ctypes, on the Python package's structures.

The package's own `call` loads the library of its wheel and declares only the functions that PyTorch needs.
"""

import ctypes
import os
from ctypes import byref, c_char_p, c_void_p
from threading import Condition

from harness.drivers.base import Failed
from harness.paths import LIBRARY
from hushring._library import Config, Store, StoreGet, StoreSet

USAGE, PEER, AUTHENTICATION = 1, 3, 4  # statuses


class Library:
    """No argument types are declared, so pass pointers as c_void_p and counts as c_uint64."""

    def __init__(self):
        self.functions = ctypes.CDLL(str(LIBRARY))
        self.functions.hushring_last_error.restype = c_char_p

    def call(self, name, *arguments):
        """Calls hushring_NAME. An error is a Failed(name, status, message)."""
        if status := getattr(self.functions, f"hushring_{name}")(*arguments):
            raise Failed(name, status, self.functions.hushring_last_error().decode(errors="replace"))

    def start(self, name, *arguments):
        """Calls a function that ends in a stream and a request, with no stream, and gives the request."""
        self.call(name, *arguments, None, byref(request := c_void_p()))
        return request

    def create(self, rank, size, *, device=-1, creation=0, store=None, public_keys=None, **texts):
        """Gives a communicator. `texts` are hushring_config's strings, as bytes, str, Path or None."""
        config = Config(ctypes.sizeof(Config), rank, size, device, creation=creation)
        for field, text in texts.items():
            if text is not None:
                assert hasattr(Config, field), field
                setattr(config, field, os.fsencode(text))
        if store:
            config.store = ctypes.pointer(store)
        if public_keys:
            config.public_keys = (c_char_p * len(public_keys))(*map(os.fsencode, public_keys))
        self.call("comm_create", byref(config), byref(comm := c_void_p()))
        return comm


def new_store(put, get):
    """`put(key, value)` keeps a value. `get(key, seconds)` gives it, or None if it has not come in that time."""

    def set_value(_, key, value, size):
        put(key, ctypes.string_at(value, size))
        return 0

    def get_value(_, key, value, size, milliseconds):
        if (found := get(key, milliseconds / 1000)) is None:
            return 1
        ctypes.memmove(value, found, size)
        return 0

    return Store(None, StoreSet(set_value), StoreGet(get_value))


def memory_store():
    """For ranks that are threads of one process."""
    entries, changed = {}, Condition()

    def put(key, value):
        with changed:
            entries[key] = value
            changed.notify_all()

    def get(key, seconds):
        with changed:
            return changed.wait_for(lambda: entries.get(key), seconds)

    return new_store(put, get)


def file_store(folder, after_access=lambda: None):
    """For ranks that are processes. Its `get` never waits. `after_access` follows each write and successful read."""

    def put(key, value):
        (draft := folder / f"{key.hex()}.draft").write_bytes(value)
        draft.rename(folder / key.hex())
        after_access()

    def get(key, _):
        if not (folder / key.hex()).exists():
            return None
        after_access()
        return (folder / key.hex()).read_bytes()

    return new_store(put, get)
