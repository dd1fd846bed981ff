"""Who may use the server: those with the key or, without one, programs on this machine."""

import hmac
import re
import socket
from collections.abc import Mapping
from contextlib import suppress
from ipaddress import ip_address
from urllib.parse import urlsplit

from quantkit.errors import QuantkitError


class Refusal(Exception):
    """Becomes an error in OpenAI's shape."""

    def __init__(self, status: int, message: str, code: str | None = None, param: str | None = None) -> None:
        kind = "server_error" if status >= 500 else "rate_limit_error" if status == 429 else "invalid_request_error"
        self.status, self.body = status, {"error": {"message": message, "type": kind, "param": param, "code": code}}


class Access:
    def __init__(self, host: str, key: str | None) -> None:
        if key is not None and not re.fullmatch(r"[!-~]+", key):
            raise QuantkitError("The API key must be visible ASCII characters without spaces, and not empty.")
        self._host, self._key = host.strip("[]").lower(), key
        try:
            found = socket.getaddrinfo(self._host, None, type=socket.SOCK_STREAM)
        except (OSError, UnicodeError):
            raise QuantkitError(f"'{host}' is not an address. Give --host one such as 127.0.0.1.") from None
        first = min(found, key=lambda each: each[0] != socket.AF_INET)
        self._family, self._address = first[0], first[-1]
        if key is None and not _is_loopback(str(self._address[0])):
            raise QuantkitError(
                f"Other machines can reach {host}, so it needs a key. Set QUANTKIT_API_KEY, or leave out --host."
            )

    def listen(self, port: int) -> socket.socket:
        try:
            return socket.create_server((self._address[0], port, *self._address[2:]), family=self._family)
        except OSError as error:
            reason = str(error.strerror).partition(" (")[0]
            raise QuantkitError(f"Cannot listen on {self._host}, port {port}: {reason}. Choose another.") from None

    def check(self, headers: Mapping[str, str]) -> None:
        if self._key:
            scheme, _, given = headers.get("authorization", "").partition(" ")
            if scheme.lower() != "bearer" or not hmac.compare_digest(given.strip().encode(), self._key.encode()):
                raise Refusal(401, "Send the server's key as 'Authorization: Bearer KEY'.", "invalid_api_key")
        # A web page can send requests to loopback, and read the answers if its own name resolves there.
        elif "origin" in headers or not self._is_ours(headers.get("host", "")):
            raise Refusal(
                403, "Without a key, this server answers no web page and only to a loopback name. Start it with a key."
            )

    def _is_ours(self, header: str) -> bool:
        with suppress(ValueError):
            name = urlsplit(f"//{header}").hostname or ""
            return name in ("localhost", self._host) or _is_loopback(name)
        return False


def _is_loopback(address: str) -> bool:
    with suppress(ValueError):
        return ip_address(address).is_loopback
    return False
