"""Read what a wheel, a conda package or a library needs from its bytes. Nothing in it is ever executed.

The entry points are `wheel.read_wheel`, `conda.read_conda_package`, `folder.read_folder`,
`library.read_library` and `elf.read_linkage`.
"""
