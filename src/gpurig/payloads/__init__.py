"""Code that runs in the user's environment, never in gpurig's process. It keeps to Python 3.6 and its library."""

import os


def source(name: str) -> str:
    with open(os.path.join(os.path.dirname(__file__), name + ".py"), encoding="utf-8") as file:
        return file.read()
