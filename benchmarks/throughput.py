"""Calls a second, beside other recording proxies: python -m benchmarks.throughput [--peers DIR]

DIR holds the virtual environments `mitmproxy` and `litellm`. They are run in a network namespace that
has only loopback, so they can contact nobody. tapeduck's clock stops when every call is in the tables.
"""

import argparse
import json
import os
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import median

from benchmarks.rig import processes, texts
from benchmarks.rig.load import send
from benchmarks.rig.processes import Server

ROUNDS, SECONDS, CONCURRENCY = 3, 10, 32
_OFFLINE = (
    "MODEL_COST_MAP",
    "ANTHROPIC_BETA_HEADERS",
    "AUTOROUTER_PRESETS",
    "BLOG_POSTS",
    "POLICY_TEMPLATES",
)
_KEY = "sk-bench-0123456789abcdefghijklmnopqrstuvwxyz"


@contextmanager
def mitmdump(peers: Path, upstream: Server, scratch: Path) -> Iterator[Server]:
    port, flows = processes.free_port(), scratch / "flows"
    settings = [f"confdir={scratch}", "stream_large_bodies=1", "store_streamed_bodies=true"]
    command = [peers / "mitmproxy/bin/mitmdump", "-q", "-w", flows, "--listen-host", "127.0.0.1", "-p", port]
    command += [
        "--mode",
        f"reverse:{upstream.url.removesuffix('/v1')}",
        *(f"--set={one}" for one in settings),
    ]
    with processes.running(command, port) as server:
        yield server
    assert b"chatcmpl-" in flows.read_bytes()[:100_000], "mitmdump recorded no body"


@contextmanager
def litellm(peers: Path, upstream: Server, scratch: Path) -> Iterator[Server]:
    port, config = processes.free_port(), scratch / "litellm.yaml"
    model = {"model": "openai/gpt-4o", "api_base": upstream.url, "api_key": "unused"}
    settings = {"litellm_settings": {"telemetry": False}, "general_settings": {"master_key": _KEY}}
    config.write_text(
        json.dumps({"model_list": [{"model_name": "gpt-4o", "litellm_params": model}], **settings})
    )
    command = [peers / "litellm/bin/litellm", "--config", config, "--host", "127.0.0.1", "--port", port]
    with processes.running(command, port, {f"LITELLM_LOCAL_{name}": "True" for name in _OFFLINE}) as server:
        yield server


def rate(server: Server, calls: int) -> float:
    began = time.perf_counter()
    tally = send(server.port, texts.small, calls, CONCURRENCY)
    server.settle()
    seconds = time.perf_counter() - began
    server.check_archived(tally.call_ids)
    return calls / seconds


def isolate() -> None:
    if not os.environ.get("BENCHMARK_ISOLATED"):
        again = ["sh", "-c", 'ip link set lo up && exec "$@"', "sh", *sys.orig_argv]
        os.execvpe(
            "unshare",
            ["unshare", "--map-root-user", "--net", *again],
            {**os.environ, "BENCHMARK_ISOLATED": "1"},
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", type=Path, default=os.environ.get("PEERS"))
    peers = parser.parse_args().peers
    if peers:
        isolate()
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        gateway = stack.enter_context(processes.gateway())
        starts = {"tapeduck": processes.tapeduck(gateway), "the baseline": processes.floor(gateway)}
        if peers:
            starts |= {"mitmdump, recording": mitmdump(peers, gateway, scratch)}
            starts |= {"LiteLLM, recording nothing": litellm(peers, gateway, scratch)}
        servers = {name: stack.enter_context(start) for name, start in starts.items()}
        for server in servers.values():
            rate(server, 64)
        sizes = {name: int(rate(server, 640) * SECONDS) for name, server in servers.items()}
        rounds = [
            {name: rate(server, sizes[name]) for name, server in servers.items()} for _ in range(ROUNDS)
        ]
    print("| Work | Other | tapeduck | Ratio |\n|---|---|---|---|")
    for name in list(servers)[1:]:
        theirs, ours = (median(one[who] for one in rounds) for who in (name, "tapeduck"))
        ratio = median(one["tapeduck"] / one[name] for one in rounds)
        print(f"| Calls a second, against {name} | {theirs:,.0f} | {ours:,.0f} | {ratio:.2f}× |")


if __name__ == "__main__":
    main()
