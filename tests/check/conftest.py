from tests.net.server import server

__all__ = ["server"]
