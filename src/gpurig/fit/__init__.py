"""The one judge: does a build with these needs run on this machine?"""

from gpurig.fit.judge import fit
from gpurig.fit.verdict import Fit

__all__ = ["Fit", "fit"]
