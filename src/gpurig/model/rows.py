"""A measured row of the catalog: one file of one release on an index."""

from msgspec import Struct

from gpurig.model.needs import Needs


class IndexFile(Struct, frozen=True, kw_only=True):
    """Keyed by name and hash, never by address, so that any mirror serves it."""

    filename: str
    version: str
    sha256: str | None = None
    size: int | None = None
    uploaded: str | None = None  # ISO date
    requires_python: str | None = None
    # The Requires-Dist lines that bear on a choice: frameworks, NumPy, protobuf, cuDNN and the CUDA runtime.
    requires: tuple[str, ...] = ()
    needs: Needs | None = None  # None where the file was not opened


class IndexProject(Struct, frozen=True, kw_only=True):
    schema: int = 1
    name: str
    generated: str  # ISO date
    files: tuple[IndexFile, ...] = ()


class CondaRecord(Struct, frozen=True):
    """One package of a conda channel."""

    name: str
    version: str
    build: str
    build_number: int
    depends: tuple[str, ...]
