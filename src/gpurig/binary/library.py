"""Read one shared library or program."""

from typing import BinaryIO

from gpurig.binary import limits
from gpurig.binary.data import FileData
from gpurig.binary.elf import GPU_MACHINES, Elf
from gpurig.binary.elf_file import read_whole
from gpurig.binary.limits import MalformedError
from gpurig.binary.metadata import Package
from gpurig.binary.summary import summarise


def read_library(file: BinaryIO, filename: str = "library") -> Package:
    """`filename` matters: a suffix such as .cpython-311-x86_64-linux-gnu.so gives the Python."""
    with limits.blaming(filename):
        header = Elf(FileData(file))
        if header.machine in GPU_MACHINES:
            raise MalformedError("it is a bare GPU code object, not a library")
        return summarise(Package(name=filename), [filename], {}, [read_whole(header, filename)])
