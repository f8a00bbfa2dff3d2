import ssl
import subprocess

import pytest
from yarl import URL

from tapeduck.network import Network, Upstream
from tapeduck.proxy.routing import Router
from tapeduck.proxy.settings import ProxySettings
from tapeduck.store.errors import UsageError
from tests.proxy.test_forwarding import HELLO, send_raw
from tests.support.files import traces
from tests.support.gateway import Gateway


@pytest.fixture
def keyed(gateway, monkeypatch):
    monkeypatch.setenv("HELD_KEY", "held-key-0123456789")
    monkeypatch.setenv("CLIENT_TOKEN", "client-token-0123456789")
    return {"paid": Upstream(url=f"http://127.0.0.1:{gateway.port}/paid", key_env="HELD_KEY")}


async def test_a_named_upstream_gets_its_own_key_and_no_other_does(proxy, gateway, client, keyed, archive):
    started = await proxy(named=keyed)
    for path in ("/u/paid/v1/chat/completions", "/v1/chat/completions"):
        await client.post(started.url + path, json=HELLO, headers={"Authorization": "Bearer mine"})
    assert [(seen.path, seen.header("authorization")) for seen in gateway.seen] == [
        ("/paid/chat/completions", "Bearer held-key-0123456789"),
        ("/v1/chat/completions", "Bearer mine"),
    ]
    assert traces(archive.folder.root, "held-key") == []


def test_a_held_key_beyond_loopback_needs_a_token(keyed):
    with pytest.raises(UsageError, match="token_env"):
        Router(ProxySettings(host="0.0.0.0"), None, keyed)
    with pytest.raises(UsageError, match="NOT_SET"):
        Router(ProxySettings(host="0.0.0.0", token_env="NOT_SET"), None, keyed)


async def test_the_token_is_required_and_goes_no_further(proxy, gateway, client, keyed):
    started = await proxy(named=keyed, token_env="CLIENT_TOKEN")
    token = "client-token-0123456789"
    tries = [
        {},
        {"Authorization": "Bearer wrong"},
        {"Authorization": f"Bearer {token}"},
        {"X-Tapeduck-Token": token},
    ]
    assert [(await client.post(started.chat, json=HELLO, headers=h)).status for h in tries] == [
        401,
        401,
        200,
        200,
    ]
    assert len(gateway.seen) == 2
    assert token not in repr(gateway.seen)
    assert (await client.get(f"{started.url}/_tapeduck/metrics")).status == 401
    assert (await client.get(f"{started.url}/_tapeduck/health")).status == 200


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "rebound.example"}, 403),
        ({"Host": "localhost.example"}, 403),
        ({"Origin": "https://page.example"}, 403),
        ({"Origin": "null"}, 403),
        ({"Host": "localhost:1", "Origin": "http://[::1]:3000"}, 200),
        ({"Host": "front.example"}, 200),
    ],
)
async def test_a_web_page_cannot_spend_a_held_key(proxy, client, keyed, headers, status):
    started = await proxy(named=keyed, allowed_hosts=["front.example"])
    assert (await client.post(f"{started.url}/u/paid/chat/completions", headers=headers)).status == status


@pytest.mark.parametrize(
    "target",
    [
        "/v1/../admin",
        "/v1/a/%2e%2e/%2E%2E/admin",
        "/v1/..%2fadmin",
        "/v1/%252e%252e/x",
        "/v1/..\\x",
        "/u/x/v1",
    ],
)
async def test_no_path_leads_out_of_the_upstream(proxy, gateway, client, target):
    reply = await client.get(URL((await proxy()).url + target, encoded=True))
    assert (reply.status in (400, 404), gateway.seen) == (True, [])
    assert (await reply.json())["error"]["message"].startswith("tapeduck: ")


async def test_no_request_chooses_the_host(proxy, gateway):
    other = Gateway()
    started = await proxy(f"http://127.0.0.1:{gateway.port}")
    host = f"127.0.0.1:{other.port}"
    for target in (f"http://{host}/x", f"//{host}/x", f"/@{host}/x", f"/v1@{host}/x", "/x"):
        await send_raw(
            started.port, f"GET {target} HTTP/1.1\r\nHost: {host}\r\nConnection: close\r\n\r\n".encode()
        )
    other.close()
    assert (len(gateway.seen), other.seen) == (4, [])


async def test_a_private_ca_is_trusted_only_when_named(proxy, client, tmp_path):
    subject = ["-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1"]
    make = [
        "openssl",
        "req",
        "-x509",
        "-newkey",
        "rsa:2048",
        "-nodes",
        "-keyout",
        "key.pem",
        "-out",
        "ca.pem",
    ]
    subprocess.run([*make, *subject], check=True, capture_output=True)
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    tls.load_cert_chain("ca.pem", "key.pem")
    secure = Gateway(tls)

    refused = await client.post((await proxy(secure.url)).chat, json=HELLO)
    trusted = await client.post((await proxy(secure.url, network=Network(ca_file="ca.pem"))).chat, json=HELLO)

    assert (refused.status, trusted.status) == (502, 200)
    assert "ca_file" in (await refused.json())["error"]["message"]
    secure.close()


async def test_calls_go_through_the_outbound_http_proxy(proxy, gateway, client):
    middleman = Gateway()
    started = await proxy(network=Network(http_proxy=f"http://ann:pass@127.0.0.1:{middleman.port}"))
    for _ in range(2):  # on a new connection, and then on the same
        assert (await client.post(started.chat, json=HELLO)).status == 200
    middleman.close()
    assert [seen.path for seen in middleman.seen] == [f"{gateway.url}/chat/completions"] * 2
    assert all((b"Proxy-Authorization", b"Basic YW5uOnBhc3M=") in seen.headers for seen in middleman.seen)
    assert gateway.seen == []
