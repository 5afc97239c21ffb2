from setuptools import Distribution, setup

_VERSION = "2.15.1"


class Compiled(Distribution):
    def has_ext_modules(self):
        return True


setup(name="tensorflow", version=_VERSION, packages=["tensorflow"], package_data={"": ["*.so"]}, distclass=Compiled)
