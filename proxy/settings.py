"""The proxy's settings."""

from typing import Any, Literal

from pydantic import Field

from tapeduck.store.settings import ConfigPath, Seconds, Section, Size
from tapeduck.wire.metadata import Tier


class ProxySettings(Section):
    host: str = "127.0.0.1"
    port: int = Field(default=8484, ge=0, le=65535)
    workers: int = Field(default=1, ge=1, le=256)
    token_env: str | None = None
    allowed_hosts: tuple[str, ...] = ()

    connect_seconds: Seconds = 10.0
    idle_seconds: Seconds = 660.0
    client_idle_seconds: Seconds = 120.0
    drain_seconds: float = Field(default=30.0, ge=0)
    max_request_size: Size = 64 << 20
    max_capture_size: Size = Field(default=64 << 20, le=512 << 20)

    record: Tier = "full"
    record_routes: dict[str, Tier] = {}
    on_record_failure: Literal["relay", "refuse"] = "relay"
    log: Literal["text", "json", "off"] = "text"


class AppSettings(Section):
    """What to record for calls that do not say it in their own headers."""

    code_version: str | None = None
    git_dir: ConfigPath | None = None
    window: dict[str, Any] | None = None
