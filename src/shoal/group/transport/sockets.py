"""Addresses, and sockets that end with the process that made them."""

import ipaddress
import os
import socket
import struct
import sys
import weakref

from shoal.errors import InputError, ShoalError

_owned: weakref.WeakSet[socket.socket] = weakref.WeakSet()
_LAST_DATA_RECEIVED = struct.Struct("52xI")  # in Linux's tcp_info, in milliseconds


def _disown() -> None:
    """A forked child that kept the links open would hide its parent's death."""
    for link in list(_owned):
        link.close()


os.register_at_fork(after_in_child=_disown)


def own(link: socket.socket) -> socket.socket:
    _owned.add(link)
    link.setblocking(False)
    if link.family != socket.AF_UNIX:
        link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return link


def split(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":") if isinstance(address, str) else ("", "", "")
    if not (host and port.isdecimal() and len(port) < 6 and 0 < int(port) < 65536):
        raise InputError(
            f"{address!r} is not a member's address", hint="pass its `g.address`, as 'host:port'"
        )
    return host.strip("[]"), int(port)


def spell(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def is_wildcard(host: str) -> bool:
    return ipaddress.ip_address(host).is_unspecified


def listen(host: str, port: int) -> socket.socket:
    try:
        family, *_, where = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        return own(socket.create_server(where[:2], family=family, backlog=socket.SOMAXCONN))
    except (OSError, UnicodeError) as error:
        raise ShoalError(
            f"cannot listen on {spell(host, port)}: {error}",
            hint="give an address of this machine as `host`, and a free `port` or 0",
        ) from error


def local_name(member: str) -> str:
    """An abstract socket: it is no file, and only this network namespace can reach it."""
    return f"\0shoal-{member}"


def listen_locally(member: str) -> socket.socket:
    listener = own(socket.socket(socket.AF_UNIX))
    listener.bind(local_name(member))
    listener.listen(socket.SOMAXCONN)
    return listener


def silence(link: socket.socket) -> float:
    """Seconds since data last arrived, however late this process read it. 0 if unknown."""
    if sys.platform != "linux":
        return 0.0
    info = link.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _LAST_DATA_RECEIVED.size)
    return float(_LAST_DATA_RECEIVED.unpack(info)[0]) / 1000
