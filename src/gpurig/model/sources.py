"""Where packages come from, as the user has set it up."""

import re

from msgspec import Struct

# The addresses that each mirror setting replaces. PyPI's and conda-forge's are left to uv and rattler.
UPSTREAM: dict[str, tuple[str, ...]] = {
    "pypi": (),
    "conda-forge": (),
    "pytorch": ("https://download.pytorch.org/whl",),
    "amd": (
        "https://repo.radeon.com",
        "https://repo.amd.com",
        "https://stable.repo.amd.com",
        "https://rocm.frameworks.amd.com",
    ),
    "nvidia": ("https://developer.download.nvidia.com", "https://download.nvidia.com"),
    "github": ("https://github.com",),
}

MASK = "****"
ADDRESS = r'https?://[^\s"\\#]+'  # up to its fragment, or to the end of its JSON string

# Not compiled here: that would cost every command a millisecond, and most output needs none of them.
_USERINFO = r"(?<=://)(?:(?<!ssh://)|(?=[^/\s@]*:))[^/\s]*@"  # ssh's user alone is no secret
_QUERY_TOKEN = r"(?i)([?&](?:[\w-]*(?:token|signature|credential)|key|sig|password)=)([^&#\s]+)"
_PATH_TOKEN = r"(?i)(/t/)([^/&\s]+)"  # conda's form
# What stands before /t/ in an address: a scheme, a host, an HTTP library's "url: ", or nothing. Else t is a folder.
_ADDRESS_START = r"(?i)(?:(?<!file)://|url: |(?<![\w/.-])[\w-]+(?:\.[\w-]+)+(?=[:/]|\Z))\S*\Z|(?<!\S)\Z"
# Archives shelve their files by first letter, as in pool/main/t/tzdata.
_SHELVED = r"(?i)/(?:packages|pool|simple)/(?:[^/\s]+/)?t/t\Z"
_LONGEST_ADDRESS_START = 2000
_CLOSERS = "\\\"',;)]}"


class Sources(Struct, frozen=True, kw_only=True):
    """May hold credentials, so it is never stored, and is shown only through `redact`."""

    mirrors: dict[str, str] = {}
    index: str | None = None  # None: PyPI
    first_index: str | None = None  # asked before all others
    extra_indexes: tuple[str, ...] = ()
    find_links: tuple[str, ...] = ()
    no_index: bool = False
    best_match: bool = False  # pip's rule: the best version on any index, not the first index that has the name
    insecure_hosts: tuple[str, ...] = ()
    certificates: str | None = None  # a CA bundle
    proxy: str | None = None  # pip's own setting; the proxy variables are read where they are used
    offline: bool = False
    withheld: dict[str, str] = {}  # this run's addresses with their credentials, by their redacted form

    def mirrored(self, url: str) -> str:
        """A vendor's address, moved to the user's mirror of it."""
        for source, mirror in self.mirrors.items():
            for upstream in UPSTREAM[source]:
                if url == upstream or url.startswith(upstream + "/"):
                    return mirror.rstrip("/") + url.removeprefix(upstream)
        return url


def redact(text: str) -> str:
    """The text without the passwords and tokens of its URLs."""
    text = re.sub(_USERINFO, "", text) if "@" in text else text
    text = re.sub(_QUERY_TOKEN, _masked, text) if "=" in text else text
    return re.sub(_PATH_TOKEN, _masked_in_an_address, text) if "/t/" in text.lower() else text


def redact_addresses(text: str) -> str:
    """For what gpurig reads back and acts on: only whole addresses change, so that no path can."""
    return re.sub(ADDRESS, lambda found: redact(found[0]), text)


def _masked_in_an_address(found: re.Match[str]) -> str:
    earliest = max(0, found.start() - _LONGEST_ADDRESS_START)
    is_address = re.compile(_ADDRESS_START).search(found.string, earliest, found.start())
    is_shelved = re.compile(_SHELVED).search(found.string, earliest, found.start(2) + 1)
    return _masked(found) if is_address and not is_shelved else found[0]


def _masked(found: re.Match[str]) -> str:
    """A closing quote stays, since it belongs to the JSON or the script around the address."""
    tail = found[2][len(found[2].rstrip(_CLOSERS)) :]
    return found[1] + MASK + (tail if "'" in tail or '"' in tail else "")
