"""Which password or token goes to which address."""

import netrc
import os
import re
from base64 import b64encode
from contextlib import suppress
from urllib.parse import unquote, urlsplit

from gpurig.model.sources import ADDRESS, MASK, Sources, redact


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
    return basic(_with_configured(url, sources)) or _from_netrc(urlsplit(url).hostname or "")


def withhold(url: str, sources: Sources) -> str:
    """The address as a plan may hold it. For the rest of this run, `restore` gives it back whole."""
    sources.withheld.update({redact(found): found for found in re.findall(ADDRESS, url) if redact(found) != found})
    return redact(url)


def restore(text: str, sources: Sources) -> str:
    """A plan's address, or a line that has one, with its credentials: those withheld, else those of the settings."""
    return re.sub(ADDRESS, lambda found: sources.withheld.get(found[0]) or _with_configured(found[0], sources), text)


def _with_configured(url: str, sources: Sources) -> str:
    """A token in a path serves all that lies under it, and a password its whole host."""
    for configured in (sources.index or "", *sources.extra_indexes, *sources.find_links, *sources.mirrors.values()):
        with suppress(ValueError):  # whoever opens a malformed address says what is wrong with it
            whole = without_credentials(configured)
            start, masked, _ = redact(whole).partition(MASK)
            if masked and url.startswith(start + MASK):
                url = start + re.split("[/&]", whole.removeprefix(start))[0] + url.removeprefix(start + MASK)
            url = with_credentials_of(url, configured)
    return url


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
