"""A remote file that can be read in pieces, through HTTP Range requests."""

import io
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO, cast

from gpurig.model.errors import InputError
from gpurig.model.sources import Sources
from gpurig.model.wording import size as in_words
from gpurig.net.download import download
from gpurig.net.http import FetchError, get, local_path, retrying
from gpurig.net.simple import Link

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer


class NoRangesError(FetchError):
    """The server can only send the whole file, which has `size` bytes."""

    def __init__(self, url: str, size: int | None) -> None:
        super().__init__(url, "the server does not support Range requests")
        self.size = size


class RangeFile(io.RawIOBase):
    """Each read is one request for just those bytes. `read_at` may be called from several threads."""

    def __init__(self, url: str, sources: Sources) -> None:
        self._url, self._sources = url, sources
        self._position = 0
        self._counting = threading.Lock()
        self.fetched = self.requests = 0
        self.size = retrying(self._measure)

    def _measure(self) -> int:
        with get(self._url, self._sources, {"Range": "bytes=0-0"}) as response:
            if response.content_range is None:
                raise NoRangesError(self._url, response.length if response.status == 200 else None)
            response.body(1)
            self._url = response.url  # later requests skip the redirects
            self._tag = response.headers.get("ETag")
            return response.content_range[1]

    def read_at(self, offset: int, count: int) -> bytes:
        count = min(count, self.size - offset)
        return retrying(lambda: self._fetch(offset, count)) if count > 0 else b""

    def _fetch(self, offset: int, count: int) -> bytes:
        with get(self._url, self._sources, {"Range": f"bytes={offset}-{offset + count - 1}"}) as response:
            if response.content_range != (offset, self.size) or response.headers.get("ETag") != self._tag:
                raise FetchError(self._url, "the file changed, or the server sent the wrong part", passing=True)
            data = response.body(count)
        with self._counting:
            self.fetched += len(data)
            self.requests += 1
        if len(data) < count:
            raise FetchError(self._url, "the connection was cut", passing=True)
        return data

    def readinto(self, buffer: "WriteableBuffer") -> int:
        view = memoryview(buffer).cast("B")
        data = self.read_at(self._position, len(view))
        view[: len(data)] = data
        self._position += len(data)
        return len(data)

    def readall(self) -> bytes:
        return self.read(max(0, self.size - self._position))

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = (0, self._position, self.size)[whence] + offset
        if position < 0:
            raise OSError("seek before the start of the file")
        self._position = position
        return position

    def seekable(self) -> bool:
        return True

    def readable(self) -> bool:
        return True


@contextmanager
def open_link(
    link: Link, sources: Sources, say: Callable[[str], None] = lambda _: None, *, solid: bool = False
) -> Iterator[BinaryIO]:
    """A seekable file: local, read by Range, or downloaded whole after saying how large it is.

    A `solid` file has to be read from end to end, which one download does far faster than many requests.
    """
    if path := local_path(link.url):
        with _open_local(path) as file:
            yield file
        return
    try:
        remote = RangeFile(link.url, sources)
    except NoRangesError as refusal:
        why, size = "The server does not support Range requests", refusal.size or link.size
    else:
        if not solid:
            yield cast(BinaryIO, remote)
            return
        why, size = "This format cannot be read in part", remote.size
    amount = f"all {in_words(size)}" if size else "all"
    say(f"{why}: downloading {amount} of {link.filename}.")
    with tempfile.TemporaryDirectory(prefix="gpurig-") as folder:
        whole = download(link.url, Path(folder) / "package", sources, sha256=link.sha256)
        with whole.open("rb") as file:
            yield file


def _open_local(path: Path) -> BinaryIO:
    try:
        if path.exists() and not path.is_file():  # opening a pipe would wait for ever
            raise InputError(f"{path} is not a regular file.", "Save it to a file first.")
        return path.open("rb")
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.", "Check the path and its permissions.") from None
