"""echo_party.py ADDRESS [PUBLIC KEY...]: rank 0 of 2, which sends a message of lane 5 back on lane 7."""

import ctypes
import sys
from ctypes import byref, c_uint64

from harness.c_api import Library
from harness.drivers.base import Failed

library, data, size = Library(), ctypes.create_string_buffer(100_000), c_uint64()
try:
    comm = library.create(0, 2, name="auction", creation=9, address=sys.argv[1], public_keys=sys.argv[2:])
    library.call("recv", comm, data, c_uint64(len(data)), 1, 5, None, byref(size))
    library.call("send", comm, data, size, 1, 7, None)
    library.call("comm_destroy", comm)
except Failed as failure:
    sys.exit("status {1}: {2}".format(*failure.args))
