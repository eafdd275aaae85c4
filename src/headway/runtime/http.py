"""HTTP clients that use the environment's proxy, except for a server on this machine."""

from __future__ import annotations

import ipaddress
from typing import Any
from urllib.parse import urlsplit

import httpx

from headway.errors import InputError


def is_local(url: str) -> bool:
    """Return whether the URL names this machine. A proxy would take that name to mean its own."""
    host = urlsplit(url).hostname or ""
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost" or host.endswith(".localhost")
    return address.is_loopback or address.is_unspecified


def client(url: str, **options: Any) -> httpx.AsyncClient:
    """Return a client for requests to this URL's server. The options are httpx's. Raises InputError."""
    if is_local(url):  # httpx reads no proxy variable for a client that is given its transport
        limits = {"limits": options["limits"]} if "limits" in options else {}
        return httpx.AsyncClient(transport=httpx.AsyncHTTPTransport(**limits), **options)
    try:
        return httpx.AsyncClient(**options)
    except (ValueError, httpx.InvalidURL):  # its message would quote the proxy's password
        raise InputError(
            "http_proxy, https_proxy or all_proxy is not a proxy that can be used. "
            "Begin it with http://, https://, socks5:// or socks5h://, or unset it."
        ) from None
