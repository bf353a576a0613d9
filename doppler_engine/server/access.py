"""Who may use the server."""

import hashlib
import hmac
import re
from ipaddress import ip_address
from pathlib import Path
from urllib.parse import urlsplit

from starlette.datastructures import Headers

from doppler_engine.errors import InputError, refuse
from doppler_engine.server.errors import ApiError
from doppler_engine.textfile import read_text


class Access:
    """Only the key's digest is kept, so no message or traceback can show the key."""

    def __init__(self, key_file: str | None) -> None:
        self._digest = _digest(_read_key(Path(key_file))) if key_file else None

    def check(self, headers: Headers) -> None:
        if self._digest:
            scheme, _, key = headers.get("authorization", "").partition(" ")
            if scheme.lower() != "bearer" or not hmac.compare_digest(_digest(key.strip()), self._digest):
                raise ApiError(
                    401, "invalid_api_key", "the API key is missing or wrong; send `Authorization: Bearer KEY`"
                )
            return
        # Any web page can make its reader's browser call loopback, directly or by a name that it points there.
        for header, prefix in (("host", "//"), ("origin", "")):
            if header in headers and not _is_loopback(prefix + headers[header]):
                problem = f"the {header} header names another machine; to allow that, set server.api_key_file"
                raise ApiError(403, "foreign_origin", problem)


def _read_key(path: Path) -> str:
    try:
        key = read_text(path).strip()
    except InputError as error:
        raise refuse("server.api_key_file", str(error)) from None
    if not re.fullmatch("[!-~]+", key):
        raise refuse("server.api_key_file", f"{path} must hold one key, in printable ASCII without spaces")
    return key


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode()).digest()


def _is_loopback(url: str) -> bool:
    try:
        host = urlsplit(url).hostname or ""
        return host == "localhost" or ip_address(host).is_loopback
    except ValueError:
        return False
