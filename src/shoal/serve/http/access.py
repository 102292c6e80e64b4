"""Who may ask.

A web page can send requests to loopback: under its own origin, or under a name of its own that it
has pointed there. The first shows in `Origin`, and the second in `Host`.
"""

import hashlib
import hmac
import ipaddress
import re
from collections.abc import Mapping, Sequence
from functools import lru_cache

from shoal.serve.exchange import Refused

_HOST = re.compile(r"(?:\[([^]]+)\]|([^:]+))(?::\d*)?")


class AccessControl:
    """A server that `is_local` answers only to the names of loopback, and to those in `hosts`."""

    def __init__(self, key: str | None, hosts: Sequence[str], *, is_local: bool) -> None:
        self._key = _digest(key.encode(errors="surrogateescape")) if key else None
        self._hosts, self._is_local = {_name_in(host) for host in hosts}, is_local

    @property
    def has_key(self) -> bool:
        return self._key is not None

    def check_sender(self, headers: Mapping[str, str], client: str | None) -> None:
        host = headers.get("host", "").lower()
        if self._is_local and (name := _name_in(host)) not in self._hosts:
            if not is_loopback(name):
                raise Refused(403, "the Host is not this machine; allow it with --allow-host")
            if client and not is_loopback(client):
                raise Refused(403, "the server has no API key, so it answers only this machine")
        if (origin := headers.get("origin")) is not None:
            own = origin.lower().partition("://")[2]
            if not own or (own != host and _name_in(own) not in self._hosts):
                raise Refused(403, "a page from another origin may not use this server")

    def check_key(self, headers: Mapping[str, str]) -> None:
        if self._key is None:
            return
        scheme, _, token = headers.get("authorization", "").partition(" ")
        given = token.strip() if scheme.lower() == "bearer" else headers.get("x-api-key", "")
        # Digests have one length, so the time does not tell the key's.
        if not hmac.compare_digest(_digest(given.encode("latin-1")), self._key):
            message = "the API key is wrong or missing; send it as `Authorization: Bearer KEY`"
            raise Refused(401, message, code="invalid_api_key")


@lru_cache(64)
def is_loopback(name: str) -> bool:
    try:
        address = ipaddress.ip_address(name)
    except ValueError:
        return name.lower() == "localhost"
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


@lru_cache(64)
def _name_in(host: str) -> str:
    """Without its port."""
    found = _HOST.fullmatch(host.lower())
    return (found[1] or found[2]) if found else host


def _digest(key: bytes) -> bytes:
    return hashlib.sha256(key).digest()
