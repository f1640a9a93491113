"""echo_party.py LIBRARY ADDRESS [PUBLIC KEY...]: rank 0 of 2, which sends a message of lane 5 back on lane 7."""

import ctypes
import sys
from ctypes import POINTER, byref, c_char_p, c_int, c_int64, c_size_t, c_uint64, c_void_p


class Config(ctypes.Structure):
    _fields_ = (
        ("struct_size", c_size_t),
        ("rank", c_int),
        ("size", c_int),
        ("device", c_int),
        ("name", c_char_p),
        ("creation", c_int64),
        ("address", c_char_p),
        ("store", c_void_p),
        ("key_file", c_char_p),
        ("public_keys", POINTER(c_char_p)),
        ("host_id", c_char_p),
    )


def check(status):
    if status:
        sys.exit(f"status {status}: {library.hushring_last_error().decode()}")


library = ctypes.CDLL(sys.argv[1])
library.hushring_last_error.restype = c_char_p
config = Config(ctypes.sizeof(Config), 0, 2, -1, b"auction", 9, sys.argv[2].encode())
if keys := [key.encode() for key in sys.argv[3:]]:
    config.public_keys = (c_char_p * 2)(*keys)
comm, data, size = c_void_p(), ctypes.create_string_buffer(100_000), c_uint64()
check(library.hushring_comm_create(byref(config), byref(comm)))
check(library.hushring_recv(comm, data, c_uint64(len(data)), 1, 5, None, byref(size)))
check(library.hushring_send(comm, data, size, 1, 7, None))
check(library.hushring_comm_destroy(comm))
