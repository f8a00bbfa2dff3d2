"""A real S3-compatible server on loopback: `weed`, from seaweedfs."""

import json
import shutil
import socket
import subprocess
from contextlib import ExitStack

import pytest

from tests.support.processes import wait_for

KEYS = {"accessKey": "tapeduck", "secretKey": "only-for-this-test"}
PORTS = [f"{server}.port{kind}" for server in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]


def free_ports(count):
    with ExitStack() as held:
        return [
            held.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)
        ]


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@pytest.fixture
def bucket(tmp_path, monkeypatch):
    """The file system of a server that has a bucket named `calls`. The AWS variables point at it."""
    weed = shutil.which("weed")
    assert weed, "weed is not on PATH: install seaweedfs, for example from conda-forge"
    ports = dict(zip(PORTS, free_ports(len(PORTS)), strict=True))
    variables = {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{ports['s3.port']}",
        "AWS_ACCESS_KEY_ID": KEYS["accessKey"],
        "AWS_SECRET_ACCESS_KEY": KEYS["secretKey"],
        "AWS_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
    }
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    for name in ("AWS_ENDPOINT_URL_S3", "AWS_PROFILE", "AWS_SESSION_TOKEN"):
        monkeypatch.delenv(name, raising=False)
    data = tmp_path / "weed"
    data.mkdir()
    identity = {"name": "test", "credentials": [KEYS], "actions": ["Admin", "Read", "Write", "List"]}
    (data / "s3.json").write_text(json.dumps({"identities": [identity]}))
    command = [weed, "server", "-s3", "-dir=.", "-s3.config=s3.json", "-master.telemetry=false"]
    command += ["-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-s3.ip.bind=127.0.0.1", "-s3.port.iceberg=0"]
    command += ["-filer.localSocket=filer.sock", "-s3.localSocket=s3.sock", "-master.volumeSizeLimitMB=64"]
    command += ["-volume.max=100", *(f"-{name}={port}" for name, port in ports.items())]
    with (
        (data / "log").open("w") as log,
        subprocess.Popen(command, cwd=data, stdout=log, stderr=log) as server,
    ):
        try:
            wait_for(lambda: server.poll() is not None or is_listening(ports["s3.port"]), timeout=120)
            assert server.poll() is None, (data / "log").read_text()
            from pyarrow.fs import S3FileSystem

            files = S3FileSystem(
                access_key=KEYS["accessKey"],
                secret_key=KEYS["secretKey"],
                region="us-east-1",
                endpoint_override=variables["AWS_ENDPOINT_URL"],
                allow_bucket_creation=True,
            )
            files.create_dir("calls")
            yield files
        finally:
            server.kill()
