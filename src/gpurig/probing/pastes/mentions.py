"""A GPU that is only named on a labelled line, as in an issue form, neofetch, inxi or lshw. The last resort."""

import re
from collections.abc import Iterator

from gpurig.catalog.gpu_names import chips_named, vendor_named
from gpurig.model.machine import Gpu
from gpurig.probing.merge import Sighting, View
from gpurig.probing.pastes.sightings import product, runs

_LABELLED = re.compile(
    r"(?im)^ *(?:[-*] )?(?:GPU(?: ?\d| model[\w ]{0,12})?|Graphics(?: card)?|Device[- ]\d|product|model)"
    r" *:[ \t]*(\S.{0,120})"
)
_CLUTTER = re.compile(r' (?:vendor|driver):.*|"|^(?:NVIDIA|AMD|Advanced Micro Devices \[AMD/ATI\]) ')


def read(text: str) -> Iterator[View]:
    gpus = []
    for line in list(dict.fromkeys(_LABELLED.findall(text)))[:100]:
        name = product(_CLUTTER.sub("", line)) or ""
        named = {chip.vendor for chip in chips_named(name, vendor_named(line))}
        # Without a brand, a label such as "model:" is too common to trust.
        if len(named) == 1 and vendor_named(line) and not re.search(r"(?i)ryzen|epyc|audio", line):
            gpus.append(Sighting(Gpu(vendor=named.pop(), name=name)))
    return runs(enumerate(dict.fromkeys(gpus)))
