"""Who may call: a client with the key, and no web page that the operator has not named.

A browser lets any page send requests to a server on its own machine or network. Such a request has the page's `Origin`
or, if the page's name was pointed at this address (DNS rebinding), the page's `Host`.
"""

import functools
import hmac
import ipaddress
from urllib.parse import urlsplit

from starlette.types import Scope

from jaxformers.serving.refusals import Refusal
from jaxformers.serving.settings import Settings


def header(scope: Scope, name: bytes) -> bytes:
    return next((value for key, value in scope["headers"] if key == name), b"")


def check_sender(scope: Scope, settings: Settings) -> None:
    host, origin = (header(scope, name).decode("latin-1").lower() for name in (b"host", b"origin"))
    if host and not _is_our_host(host, scope["server"][0], tuple(settings.allowed_hosts)):
        message = f"This server does not answer to the host {host!r:.100}. Start it with --allow-host to add that name."
        raise Refusal(403, message, code="host_not_allowed")
    is_own = origin.partition("://")[2] == host
    if origin and not is_own and {origin, "*"}.isdisjoint(settings.allowed_origins):
        message = f"Pages from {origin!r:.100} may not call this server. Start it with --allow-origin to let them."
        raise Refusal(403, message, code="origin_not_allowed")


def check_key(scope: Scope, key: str | None) -> None:
    if key is None:
        return
    scheme, _, given = header(scope, b"authorization").partition(b" ")
    if scheme.lower() != b"bearer" or not hmac.compare_digest(given.strip(), key.encode()):
        raise Refusal(401, "Give this server's key, as `Authorization: Bearer KEY`.", code="invalid_api_key")


def check_media_type(scope: Scope, is_upload: bool) -> None:
    """A page can send text or a form without the browser asking the server first, but not JSON.

    So an upload has only `check_sender` to guard it. A browser gives every form that it posts an `Origin`.
    """
    kind = header(scope, b"content-type").partition(b";")[0].strip().lower().decode("latin-1")
    wanted = "multipart/form-data" if is_upload else "application/json"
    if (kind or "application/json") != wanted:
        raise Refusal(415, f"Send the body as `Content-Type: {wanted}`.", code="unsupported_media_type")


@functools.lru_cache(maxsize=64)
def _is_our_host(host: str, own_address: str, allowed: tuple[str, ...]) -> bool:
    try:
        name = urlsplit(f"//{host}").hostname or ""
    except ValueError:
        return False
    if name == "localhost" or not {name, "*"}.isdisjoint(allowed):
        return True
    try:
        address = ipaddress.ip_address(name)
    except ValueError:
        return False
    # An address cannot be rebound. Behind a router or a container's port, it is not the one that the server listens on.
    return address.is_loopback or address.is_unspecified or not ipaddress.ip_address(own_address).is_loopback
