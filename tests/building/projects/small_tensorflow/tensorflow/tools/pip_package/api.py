import ctypes
from pathlib import Path

_core = ctypes.CDLL(str(Path(__file__).with_name("core.so")))
_core.dot.restype = ctypes.c_double
_core.describe.restype = ctypes.c_char_p


def dot(first, second):
    array = ctypes.c_double * len(first)
    return _core.dot(array(*first), array(*second), len(first))


def describe():
    return _core.describe().decode()
