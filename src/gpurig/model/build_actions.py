"""What a build step does, as data."""

from gpurig.model.actions import Action
from gpurig.model.build import Build


class Compile(Action, frozen=True, kw_only=True, tag="compile"):
    build: Build


BuildAction = Compile
