"""Lets ranks on several machines find each other: a store for each attempt, and an address that the others reach."""

import ipaddress
import os
import socket
import time
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import psutil
import torch.distributed as dist

from etude.distributed.group import PATIENCE
from etude.errors import RunError

_INTERFACE = "GLOO_SOCKET_IFNAME"
_SECONDS_BETWEEN_LOOKS = 0.05


def store_of_this_attempt(rank: int, size: int) -> Any:
    """Connects to torchrun's store, and returns a part of it that no earlier attempt has written to."""
    try:
        store, _, _ = next(dist.rendezvous("env://", rank, size, timeout=PATIENCE))  # type: ignore[attr-defined]
        return dist.PrefixStore(agree_on_prefix(store, rank, size), store)  # type: ignore[attr-defined]
    except (RuntimeError, TimeoutError) as error:
        raise RunError(f"The run's processes could not reach each other through torchrun: {error}") from error


def agree_on_prefix(store: Any, rank: int, size: int) -> str:
    """Returns a new name, the same on every rank, whatever earlier attempts have left in the store.

    torchrun keeps one store across restarts. Its restart count cannot tell them apart, since each machine counts only
    the failures of its own workers. So each rank posts a random name, and rank 0 answers under that name with its own.
    """
    own = uuid.uuid4().hex
    if rank:
        store.set(f"etude/asking/{rank}", own)
        prefix: str = store.get(f"etude/answer/{own}").decode()
        store.set(f"{prefix}/heard/{rank}", "")
        return prefix
    deadline = time.monotonic() + PATIENCE.total_seconds()
    waiting = list(range(1, size))
    while waiting := [other for other in waiting if not store.check([f"{own}/heard/{other}"])]:
        if time.monotonic() > deadline:
            raise TimeoutError(f"process {waiting[0]} never started")
        for other in waiting:
            store.set(f"etude/answer/{store.get(f'etude/asking/{other}').decode()}", own)
        time.sleep(_SECONDS_BETWEEN_LOOKS)
    return own


def addresses_of_all(store: Any, rank: int, size: int, master: str) -> list[str]:
    """Returns each rank's address on its route to the host `master`."""
    store.set(f"address/{rank}", _own_address_towards(master))
    return [store.get(f"address/{other}").decode() for other in range(size)]


@contextmanager
def gloo_listening_at(addresses: Sequence[str], rank: int) -> Iterator[None]:
    """Makes gloo listen where the other ranks reach this one, given all the ranks' addresses.

    By itself gloo listens at the address of the host's name, which Debian and Ubuntu make 127.0.1.1. An interface
    that the user has named, or a host name that has a real address, is left alone.
    """
    interface = None
    outward = [address for address in (addresses[rank], *addresses) if not _is_loopback(address)]
    if outward and _INTERFACE not in os.environ and _is_loopback(socket.gethostname()):
        own = _own_address_towards(outward[0]) if _is_loopback(addresses[rank]) else addresses[rank]
        interfaces = psutil.net_if_addrs().items()
        interface = next((name for name, held in interfaces if own in (one.address for one in held)), None)
    if interface:
        os.environ[_INTERFACE] = interface
    try:
        yield
    finally:
        if interface:
            del os.environ[_INTERFACE]


def _is_loopback(host: str) -> bool:
    """Returns whether only this machine could reach `host`. That includes a name with no address."""
    try:
        return ipaddress.ip_address(socket.getaddrinfo(host, None)[0][4][0]).is_loopback
    except OSError:
        return True


def _own_address_towards(host: str) -> str:
    """Returns this machine's address on its route to `host`. Connecting a UDP socket sends nothing."""
    try:
        family, kind, _, _, address = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, kind) as probe:
            probe.connect(address)
            return str(probe.getsockname()[0])
    except OSError:
        return "127.0.0.1"
