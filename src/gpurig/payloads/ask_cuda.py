"""Ask whichever libcuda the loader finds for its version, and start it."""

import ctypes

from .protocol import emit


def main() -> None:
    try:
        cuda = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return
    version = ctypes.c_int()
    cuda.cuDriverGetVersion(ctypes.byref(version))
    with open("/proc/self/maps", errors="replace") as maps:
        paths = [line.split(None, 5)[-1].strip() for line in maps if "/libcuda.so" in line]
    emit("loaded", version=version.value, path=paths[0] if paths else "libcuda.so.1")
    code, name = cuda.cuInit(0), ctypes.c_char_p()
    if code and hasattr(cuda, "cuGetErrorName"):
        cuda.cuGetErrorName(code, ctypes.byref(name))
    emit("started", code=code, name=(name.value or b"").decode("ascii", "replace"))
