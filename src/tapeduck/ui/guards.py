"""Who may see the page, and what a browser may do with it.

With no token, only a loopback name may be in `Host`: another site can point its own name at this
machine, but cannot make a browser send ours. With a token any name will do, for a cookie is bound to it.
"""

import hmac
import secrets
from urllib.parse import urlsplit

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

from tapeduck.proxy.routing import is_loopback
from tapeduck.ui.rendering import render

_WAS_WRONG = "tapeduck-wrong-token"
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
        "form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "X-DNS-Prefetch-Control": "off",
    "Referrer-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
}


async def add_headers(request: web.Request, response: web.StreamResponse) -> None:
    response.headers.update(_HEADERS)
    # A browser's cache would keep users' words after `forget`.
    response.headers["Cache-Control"] = "no-cache" if _is_asset(request) else "no-store"


def is_from_elsewhere(request: web.Request) -> bool:
    """Whether another site made the browser ask."""
    return request.headers.get("Sec-Fetch-Site", "none") not in ("none", "same-origin")


def own_site_only(*, any_host: bool) -> Middleware:
    @web.middleware
    async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
        host = request.headers.get("Host", "").lower()
        if not (any_host or _names_loopback(host)):
            raise web.HTTPForbidden(
                text="This page answers only to localhost. To use another name, set TAPEDUCK_UI_TOKEN.\n"
            )
        origin = request.headers.get("Origin")
        is_link = request.headers.get("Sec-Fetch-Dest") == "document"
        if origin not in (None, f"http://{host}", f"https://{host}") or (
            is_from_elsewhere(request) and not is_link
        ):
            raise web.HTTPForbidden(text="This page does not answer requests from other sites.\n")
        return await handler(request)

    return guard


def token_holders_only(token: str) -> Middleware:
    """A script sends the token as a bearer. A browser posts it once, for a cookie that dies with us."""
    cookie, session = f"tapeduck-{secrets.token_hex(4)}", secrets.token_urlsafe()

    @web.middleware
    async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
        if request.method == "POST":
            # A path that starts with two slashes would name another host.
            onward = web.HTTPSeeOther("/" + request.rel_url.raw_path_qs.lstrip("/\\"))
            if _matches((await request.post()).get("token"), token):
                is_secure = request.headers.get("Origin", "").startswith("https:")
                onward.set_cookie(cookie, session, httponly=True, samesite="Lax", secure=is_secure or None)
                raise onward
            # A browser cannot go back to the answer to a POST, so it gets the form again by a redirect.
            if "text/html" in request.headers.get("Accept", ""):
                onward.set_cookie(_WAS_WRONG, "1", httponly=True, samesite="Lax")
                raise onward
        if (
            _is_asset(request)
            or _matches(request.cookies.get(cookie), session)
            or _matches(request.headers.get("Authorization"), f"Bearer {token}")
        ):
            return await handler(request)
        was_wrong = request.method == "POST" or _WAS_WRONG in request.cookies
        refusal = web.HTTPUnauthorized(
            text=render("login", {"was_wrong": was_wrong}),
            content_type="text/html",
            headers={"WWW-Authenticate": "Bearer"},
        )
        if _WAS_WRONG in request.cookies:
            refusal.del_cookie(_WAS_WRONG)
        raise refusal

    return guard


def _is_asset(request: web.Request) -> bool:
    return request.match_info.route.name == "asset"


def _names_loopback(host: str) -> bool:
    try:
        return "@" not in host and is_loopback(urlsplit(f"//{host}").hostname or "")
    except ValueError:
        return False


def _matches(given: object, secret: str) -> bool:
    return isinstance(given, str) and hmac.compare_digest(
        given.strip().encode(errors="surrogatepass"), secret.encode(errors="surrogatepass")
    )
