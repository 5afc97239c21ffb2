from setuptools import setup
from torch.utils.cpp_extension import BuildExtension, CUDAExtension

setup(
    name="doubler",
    version="1.0",
    packages=["doubler"],
    ext_modules=[CUDAExtension("doubler._ops", ["operator.cpp", "kernel.cu"])],
    cmdclass={"build_ext": BuildExtension.with_options(no_python_abi_suffix=True)},
)
