"""A distribution's identity, from the text of os-release."""

import re

from gpurig.model.machine import Os

_ASSIGNMENT = re.compile(r"""(?m)^[ \t]*([A-Z_]+)=["']?(.*?)["']?[ \t]*$""")


def assignments(text: str) -> dict[str, str]:
    return dict(_ASSIGNMENT.findall(text))


def parse(text: str) -> Os:
    fields = assignments(text)
    name = fields.get("ID", "").lower() or None
    like = tuple(fields.get("ID_LIKE", "").lower().split())
    # A derivative's VERSION_CODENAME is its own name for the release, which no vendor's repository knows.
    own = fields.get("VERSION_CODENAME") if name in ("ubuntu", "debian", "raspbian") else None
    codename = fields.get("UBUNTU_CODENAME") or fields.get("DEBIAN_CODENAME") or own
    return Os(id=name, version=fields.get("VERSION_ID") or None, like=like, codename=codename or None)
