"""environment_driver.py VERSION NAME...: uses libnccl-env.so as NCCL does, and prints what came of it as JSON."""

import ctypes
import json
import os
import sys
from ctypes import CFUNCTYPE, c_char_p, c_int, c_uint8, c_void_p


class Table(ctypes.Structure):
    _fields_ = (
        ("name", c_char_p),
        ("init", CFUNCTYPE(c_int, c_uint8, c_uint8, c_uint8, c_char_p, c_void_p)),
        ("finalize", CFUNCTYPE(c_int)),
        ("get", CFUNCTYPE(c_char_p, c_char_p)),
    )


table = Table.in_dll(ctypes.CDLL("libnccl-env.so"), f"ncclEnvPlugin_v{sys.argv[1]}")
report = {"status": table.init(2, 30, 7, b"rc", None)}
for word in sys.argv[2:]:
    name, assigns, value = word.partition("=")
    if assigns:
        os.environ[name] = value
    report[name] = (answer := table.get(name.encode())) and answer.decode()
with open("/proc/self/maps") as maps:
    report["guarded"] = "libhushring-guard.so" in maps.read()
assert table.finalize() == 0
print(json.dumps(report))
