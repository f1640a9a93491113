"""masked_job.py LIBRARY: a job whose ranks are threads, each a node. It reads requests and writes answers, pickled.

A request is a communicator's life: a list of (type, operation, count, each rank's input), to which a scheme and its
parameter may be added. The answer has a list for each rank, of (status, message, output), up to its first
failure. An output starts as UNTOUCHED bytes.
"""

import ctypes
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor
from ctypes import CFUNCTYPE, Structure, byref, c_char_p, c_int, c_int64, c_size_t, c_uint64, c_void_p
from threading import Condition

UNTOUCHED = b"\xee"
SET = CFUNCTYPE(c_int, c_void_p, c_char_p, c_void_p, c_size_t)
GET = CFUNCTYPE(c_int, c_void_p, c_char_p, c_void_p, c_size_t, c_int)


class Store(Structure):
    _fields_ = (("context", c_void_p), ("set", SET), ("get", GET))


class Config(Structure):
    _fields_ = (
        ("struct_size", c_size_t),
        *((name, c_int) for name in ("rank", "size", "device")),
        ("name", c_char_p),
        ("creation", c_int64),
        *((name, c_void_p) for name in ("address", "store", "key_file", "public_keys")),
        ("host_id", c_char_p),
    )


def new_store():
    entries, changed = {}, Condition()

    def put(_, key, value, size):
        with changed:
            entries[key] = ctypes.string_at(value, size)
            changed.notify_all()
        return 0

    def get(_, key, value, size, milliseconds):
        with changed:
            if not changed.wait_for(lambda: key in entries, milliseconds / 1000):
                return 1
        ctypes.memmove(value, entries[key], size)
        return 0

    return Store(None, SET(put), GET(get))


def play(library, store, calls, rank):
    # The same name and creation number every time: nothing that the caller gives may decide the masks.
    config = Config(ctypes.sizeof(Config), rank, len(calls[0][3]), -1, b"job", 0, host_id=b"node%d" % rank)
    config.store = ctypes.addressof(store)
    comm, answers = c_void_p(), []
    if status := library.hushring_comm_create(byref(config), byref(comm)):
        return [(status, library.hushring_last_error().decode(), None)]
    for kind, op, count, inputs, *masking in calls:
        assert not masking or library.hushring_comm_set_masking(comm, *masking) == 0
        output = ctypes.create_string_buffer(UNTOUCHED * len(inputs[rank]), len(inputs[rank]))
        source = ctypes.create_string_buffer(inputs[rank])
        status = library.hushring_allreduce(comm, source, output, c_uint64(count), kind, op, None)
        answers.append((status, library.hushring_last_error().decode() if status else "", output.raw))
        if status:
            break
    library.hushring_comm_destroy(comm)
    return answers


def main():
    library = ctypes.CDLL(sys.argv[1])
    library.hushring_last_error.restype = c_char_p
    with ThreadPoolExecutor(16) as threads:
        while sys.stdin.buffer.peek():
            calls, store = pickle.load(sys.stdin.buffer), new_store()
            ranks = [threads.submit(play, library, store, calls, rank) for rank in range(len(calls[0][3]))]
            pickle.dump([rank.result() for rank in ranks], sys.stdout.buffer)
            sys.stdout.buffer.flush()


if __name__ == "__main__":
    main()
