"""hushring.h through ctypes, which releases the GIL for every call."""

import ctypes
import enum
import functools
from ctypes import CFUNCTYPE, POINTER, Structure, c_char_p, c_int, c_int64, c_size_t, c_uint64, c_void_p

from hushring._programs import LIB

ANY_PEER = -1


class Error(RuntimeError):
    """Any failure. Unless it is a call refused for its arguments, it is final for the process group."""


class UsageError(Error):
    """An argument, a setting or a key is wrong."""


class PeerError(Error):
    """Another rank failed, died, is absent or made another call."""


class AuthenticationError(Error):
    """Bytes were changed on the way, or the keys differ."""


class Type(enum.IntEnum):
    INT8, UINT8, INT32, UINT32, INT64, UINT64, FLOAT16, FLOAT32, FLOAT64, BFLOAT16 = range(10)


class Op(enum.IntEnum):
    SUM, PROD, MAX, MIN, AVG, AND, OR, XOR = range(8)


class Masking(enum.IntEnum):
    """How HEAR masks floats. docs/guide/hear.md says what each scheme hides."""

    SHARED_EXPONENTS, OWN_EXPONENTS, FIXED_POINT, HFP, HFP_V2, NOTHING = range(6)


StoreSet = CFUNCTYPE(c_int, c_void_p, c_char_p, c_void_p, c_size_t)
StoreGet = CFUNCTYPE(c_int, c_void_p, c_char_p, c_void_p, c_size_t, c_int)


class Store(Structure):
    _fields_ = (("context", c_void_p), ("set", StoreSet), ("get", StoreGet))


class Config(Structure):
    _fields_ = (
        ("struct_size", c_size_t),
        ("rank", c_int),
        ("size", c_int),
        ("device", c_int),
        ("name", c_char_p),
        ("creation", c_int64),
        ("address", c_char_p),
        ("store", POINTER(Store)),
        ("key_file", c_char_p),
        ("public_keys", POINTER(c_char_p)),
        ("host_id", c_char_p),
        ("party_file", c_char_p),
        ("parties", POINTER(c_int)),
        ("store_timeout_ms", c_uint64),
    )


_HANDLE, _COUNTS = POINTER(c_void_p), POINTER(c_uint64)
_FUNCTIONS: dict[str, tuple[type, ...]] = {
    "comm_create": (POINTER(Config), _HANDLE),
    "comm_destroy": (c_void_p,),
    "comm_abort": (c_void_p,),
    "comm_set_masking": (c_void_p, c_int, c_int),
    "test": (_HANDLE, POINTER(c_int), _COUNTS),
    "wait": (_HANDLE, _COUNTS),
    "isend": (c_void_p, c_void_p, c_uint64, c_int, c_int, c_void_p, _HANDLE),
    "irecv": (c_void_p, c_void_p, c_uint64, c_int, c_int, c_void_p, _HANDLE),
    "isend_tagged": (c_void_p, c_void_p, c_uint64, c_int, c_int, c_uint64, c_void_p, _HANDLE),
    "irecv_tagged": (c_void_p, c_void_p, c_uint64, c_int, c_int, c_uint64, POINTER(c_int), c_void_p, _HANDLE),
    "iallreduce": (c_void_p, c_void_p, c_void_p, c_uint64, c_int, c_int, c_void_p, _HANDLE),
    "ireduce_scatterv": (c_void_p, c_void_p, c_void_p, _COUNTS, c_int, c_int, c_void_p, _HANDLE),
    "iallgatherv": (c_void_p, c_void_p, c_void_p, _COUNTS, c_int, c_void_p, _HANDLE),
    "ibroadcast": (c_void_p, c_void_p, c_void_p, c_uint64, c_int, c_int, c_void_p, _HANDLE),
    "ibarrier": (c_void_p, _HANDLE),
}
_ERRORS = {1: UsageError, 3: PeerError, 4: AuthenticationError}


@functools.cache
def _library() -> ctypes.CDLL:
    library = ctypes.CDLL(str(LIB / "libhushring.so.0"))
    library.hushring_last_error.restype = library.hushring_version.restype = c_char_p
    for name, arguments in _FUNCTIONS.items():
        getattr(library, f"hushring_{name}").argtypes = arguments
    return library


def call(name: str, *arguments: object) -> None:
    """Calls hushring_NAME, and raises its error."""
    if status := getattr(_library(), f"hushring_{name}")(*arguments):
        raise _ERRORS.get(status, Error)(f"hushring: {_library().hushring_last_error().decode(errors='replace')}")


def version() -> str:
    """The library's release, as in "0.1.0"."""
    return str(_library().hushring_version().decode())
