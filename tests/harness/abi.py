"""NCCL's plugin tables for ctypes. They share nothing with the plugin's own declarations."""

from ctypes import CFUNCTYPE, Structure, c_char_p, c_float, c_int, c_int16, c_size_t, c_uint64, c_void_p

VERSIONS = range(6, 13)
HANDLE_BYTES = 128
HANDLE_PREFIX = bytes(64)  # before Hushring's part
MAX_REQUESTS = 32
OPTIONAL_COMPLETION = 0x1
HOST, CUDA = 1, 2
CUDA_ERROR, SYSTEM_ERROR, INTERNAL_ERROR, INVALID_ARGUMENT, INVALID_USAGE, REMOTE_ERROR = range(1, 7)

PROPERTIES_BYTES = {6: 48, 7: 56, 8: 64, 9: 104, 10: 104, 11: 112, 12: 128}
TABLE_BYTES = {6: 136, 7: 152, 8: 152, 9: 160, 10: 160, 11: 176, 12: 176}
COLLNET_TABLE_BYTES = {6: 120, 7: 120, 8: 136, 9: 144, 10: 144, 11: 152, 12: 152}
TUNER_TABLE_BYTES = {3: 32, 4: 32, 5: 32, 6: 40}

# hushring.h numbers the types and these operations as NCCL does.
INT8, UINT8, INT32, UINT32, INT64, UINT64, FLOAT16, FLOAT32, FLOAT64, BFLOAT16 = range(10)
TYPE_BYTES = [1, 1, 4, 4, 8, 8, 2, 4, 8, 2]
SUM, PROD, MAX, MIN = range(4)


def structure(fields):
    return type("Struct", (Structure,), {"_fields_": fields})


def function(*parameters):
    return CFUNCTYPE(c_int, *parameters)


def properties_type(version):
    fields = [
        (6, "name", c_char_p),
        (6, "pciPath", c_char_p),
        (6, "guid", c_uint64),
        (6, "ptrSupport", c_int),
        (8, "regIsGlobal", c_int),
        (9, "forceFlush", c_int),
        (6, "speed", c_int),
        (6, "port", c_int),
        (6, "latency", c_float),
        (6, "maxComms", c_int),
        (6, "maxRecvs", c_int),
        (7, "netDeviceType", c_int),
        (7, "netDeviceVersion", c_int),
        (9, "ndevs", c_int),
        (9, "devs", c_int * (8 if version >= 12 else 4)),
        (9, "maxP2pBytes", c_size_t),
        (9, "maxCollBytes", c_size_t),
        (11, "maxMultiRequestSize", c_int),
        (12, "railId", c_int16),
        (12, "planeId", c_int16),
    ]
    return structure([(name, kind) for since, name, kind in fields if version >= since])


def size_type(version):
    return c_size_t if version >= 9 else c_int


def table_type(version):
    p = c_void_p

    def since(first, *parameters):
        return parameters if version >= first else ()

    members = [
        (6, "init", [*since(11, p, c_uint64, p), p, *since(10, p)]),
        (6, "devices", [p]),
        (6, "getProperties", [c_int, p]),
        (6, "listen", [*since(11, p), c_int, p, p]),
        (6, "connect", [*since(11, p), c_int, *[p] * (version == 10), p, p, *since(7, p)]),
        (6, "accept", [p, p, *since(7, p)]),
        (6, "regMr", [p, p, c_size_t if version >= 8 else c_int, c_int, p]),
        (6, "regMrDmaBuf", [p, p, c_size_t, c_int, c_uint64, c_int, p]),
        (6, "deregMr", [p, p]),
        (6, "isend", [p, p, size_type(version), c_int, p, *since(10, p), p]),
        (6, "irecv", [p, c_int, p, p, p, p, *since(10, p), p]),
        (6, "iflush", [p, c_int, p, p, p, p]),
        (6, "test", [p, p, p]),
        (6, "closeSend", [p]),
        (6, "closeRecv", [p]),
        (6, "closeListen", [p]),
        (7, "getDeviceMr", [p, p, p]),
        (7, "irecvConsumed", [p, c_int, p]),
        (9, "makeVDevice", [p, p]),
        (11, "finalize", [p]),
        (11, "setNetAttr", [p, p]),
    ]
    return named_table(version, members)


def collnet_table_type(version):
    p = c_void_p
    context = [p] * (version >= 11)
    members = [
        (6, "init", [p, c_uint64, p] if context else [p]),
        (6, "devices", [p]),
        (6, "getProperties", [c_int, p]),
        (6, "listen", [*context, c_int, p, p]),
        (6, "connect", [p, c_int, c_int, p, p]),
        (6, "reduceSupport", [c_int, c_int, p]),
        (6, "regMr", [p, p, c_size_t if version >= 8 else c_int, c_int, p]),
        (6, "regMrDmaBuf", []),
        (6, "deregMr", [p, p]),
        (6, "iallreduce", [p, p, p, size_type(version), c_int, c_int, p, p, p]),
        (8, "iallgather", []),
        (8, "ireducescatter", []),
        (6, "iflush", [p, p, c_int, p, p]),
        (6, "test", [p, p, p]),
        (6, "closeColl", [p]),
        (6, "closeListen", [p]),
        (9, "makeVDevice", []),
        (11, "finalize", [p]),
    ]
    return named_table(version, members)


def tuner_table_type(version):
    p = c_void_p
    members = [
        (3, "init", [p, c_uint64, c_size_t, c_size_t, p, p, p] if version >= 5 else [c_size_t, c_size_t, p, p]),
        (3, "getCollInfo", [p, c_int, c_size_t, c_int, p, c_int, c_int, *[c_int] * (version >= 4), p]),
        (3, "finalize", [p]),
        (6, "getChunkSize", []),
    ]
    return named_table(version, members)


def named_table(version, members):
    return structure([("name", c_char_p)] + [(name, function(*of)) for first, name, of in members if version >= first])


ProfilerV5 = structure(
    [
        ("name", c_char_p),
        ("init", function(c_void_p, c_uint64, c_void_p, c_char_p, c_int, c_int, c_int, c_void_p)),
        ("startEvent", c_void_p),
        ("stopEvent", c_void_p),
        ("recordEventState", c_void_p),
        ("finalize", function(c_void_p)),
    ]
)
