"""Which password goes to which host."""

import netrc
import os
from base64 import b64encode
from urllib.parse import unquote, urlsplit

from gpurig.model.sources import Sources


def origin(url: str) -> tuple[str, str | None, int | None]:
    parts = urlsplit(url)
    return parts.scheme, parts.hostname, parts.port or {"http": 80, "https": 443}.get(parts.scheme)


def without_credentials(url: str) -> str:
    parts = urlsplit(url)
    return parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl()


def with_credentials_of(url: str, page: str) -> str:
    """A link or a redirect inherits its page's password, but only on the same scheme, host and port."""
    userinfo, at, _ = urlsplit(page).netloc.rpartition("@")
    parts = urlsplit(url)
    if not at or "@" in parts.netloc or origin(url) != origin(page):
        return url
    return parts._replace(netloc=f"{userinfo}@{parts.netloc}").geturl()


def authorization(url: str, sources: Sources) -> str | None:
    """The Authorization header: from the URL, else from a configured source on that host, else from netrc."""
    for configured in (sources.index, *sources.extra_indexes, *sources.find_links, *sources.mirrors.values()):
        url = with_credentials_of(url, configured or "")
    return basic(url) or _from_netrc(urlsplit(url).hostname or "")


def basic(url: str) -> str | None:
    parts = urlsplit(url)
    return None if parts.username is None else _header(unquote(parts.username), unquote(parts.password or ""))


def _from_netrc(host: str) -> str | None:
    try:
        # Not `authenticators`: its `default` entry would hand a password to any host that a redirect names.
        entry = netrc.netrc(os.environ.get("NETRC")).hosts.get(host)
    except (OSError, ValueError, netrc.NetrcParseError):
        return None
    return _header(entry[0], entry[2] or "") if entry else None


def _header(user: str, password: str) -> str:
    return "Basic " + b64encode(f"{user}:{password}".encode()).decode()
