"""`shoal serve`: loaded tasks behind the protocols that clients already speak.

http/        Checks who asks and how much, reads the body, and sends the reply.
workers/     With --workers, takes each `Invocation` to a process, or another if that one dies.
service      Gives an `Invocation` to the handler of its endpoint.
protocols/   One handler for each endpoint, which turns a body into rows and rows into a body.
models/      Runs those rows, together with other requests' where it can.
"""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from shoal.serve.api import application

__all__ = ["application"]


def __getattr__(name: str) -> Any:
    """A worker imports this package before it may import NumPy."""
    if name in __all__:
        from shoal.serve import api

        return getattr(api, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
