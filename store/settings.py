"""The archive's settings, and the building blocks that the other layers' settings share."""

import os
import re
import ssl
from pathlib import Path
from typing import Annotated, Any, Literal
from urllib.parse import urlsplit

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationInfo

from tapeduck.store.errors import UsageError

_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}
_BYTES = {"": 1, "k": 1 << 10, "m": 1 << 20, "g": 1 << 30}


def parse_duration(text: str) -> float | None:
    """The seconds in `30m`, `12h`, `7d` or `2w`."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?)\s*([smhdw])", text.strip().lower())
    return float(match[1]) * _SECONDS[match[2]] if match else None


def check_url(url: str) -> str:
    """The URL without a closing slash. Raises ValueError unless it can be an upstream's base URL."""
    url = url.strip()
    parts = urlsplit(url)
    if parts.username or parts.password or parts.query or parts.fragment:
        raise ValueError("a base URL cannot hold credentials or a query; clients send those with each call")
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0 or " " in url:
        raise ValueError(f"{url!r} is not a URL like https://api.openai.com/v1")
    return url.rstrip("/")


def _age(value: Any) -> float:
    if isinstance(value, str) and value.strip().endswith("M"):  # a guess would erase the archive
        raise ValueError('M could be months or minutes: write days, as in "180d", or a small m for minutes')
    if isinstance(value, str) and (seconds := parse_duration(value)):
        return seconds
    raise ValueError('write an age with its unit, such as "12h", "30d" or "8w"')


def _size(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    if match := re.fullmatch(r"(\d+(?:\.\d+)?)\s*([kmg]?)i?b?", value.strip().lower()):
        return int(float(match[1]) * _BYTES[match[2]])
    raise ValueError('write a size such as "64MB", or a number of bytes')


def _not_empty(path: Any) -> Any:
    if path == "":  # as an unset shell variable leaves it, and Path would take it for this folder
        raise ValueError("the path is empty")
    return path


def _beside_config(path: Path, info: ValidationInfo) -> Path:
    base: Path = (info.context or {}).get("base", Path())
    return base / path.expanduser()


def _proxy_url(url: str) -> str:
    """It may hold a password, so the message does not quote it."""
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0 or " " in url:
        raise ValueError("write a URL like http://proxy.internal:3128")
    return url


def _header_name(name: str) -> str:
    if not re.fullmatch(r"[\w.-]+", name, re.ASCII):
        raise ValueError('write just the name of a header, such as "api-key"')
    return name


def _pattern(text: str) -> str:
    try:
        if re.compile(text).fullmatch(""):
            raise ValueError("the pattern matches empty text")
    except re.error as error:
        raise ValueError(f"not a regular expression: {error}") from None
    return text


Age = Annotated[float, BeforeValidator(_age), Field(gt=0)]
Size = Annotated[int, BeforeValidator(_size), Field(gt=0)]
Seconds = Annotated[float, Field(gt=0)]
BaseUrl = Annotated[str, AfterValidator(check_url)]
ConfigPath = Annotated[Path, BeforeValidator(_not_empty), AfterValidator(_beside_config)]
Pattern = Annotated[str, AfterValidator(_pattern)]


class Section(BaseModel):
    """A table in the config file. Unknown keys are refused."""

    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True, allow_inf_nan=False)


class Upstream(Section):
    """A gateway that calls may be sent to."""

    url: BaseUrl
    key_env: str | None = None
    key_header: Annotated[str, AfterValidator(_header_name)] = "Authorization"

    def key(self) -> str | None:
        """The key that tapeduck holds for this upstream, if the config names one."""
        return None if self.key_env is None else read_secret(self.key_env, f"the key for {self.url}")


class Network(Section):
    """How to reach upstreams, for the proxy and for replay."""

    ca_file: ConfigPath | None = None
    http_proxy: Annotated[str, AfterValidator(_proxy_url)] | None = None

    def tls_context(self) -> ssl.SSLContext:
        """The system's authorities, and the private one that the config names."""
        context = ssl.create_default_context()
        if self.ca_file is not None:
            try:
                context.load_verify_locations(self.ca_file)
            except OSError as error:
                raise UsageError(f"Cannot use {self.ca_file} as ca_file: {error.strerror}.") from None
        return context


class ModelFacts(Section):
    """Prices in US dollars for a million tokens, and the window in tokens."""

    input: float | None = Field(default=None, ge=0)
    cached_input: float | None = Field(default=None, ge=0)
    output: float | None = Field(default=None, ge=0)
    window: int | None = Field(default=None, gt=0)


class Archiver(Section):
    seal_seconds: Seconds = 0.8
    move_seconds: Seconds = 60.0
    max_decoded_size: Size = 256 << 20


class Privacy(Section):
    redact: tuple[Literal["keys", "emails", "cards"], ...] = ()
    patterns: dict[Annotated[str, Field(pattern=r"^\w+$")], Pattern] = {}
    salt_env: str | None = None
    sample_rate: float = Field(default=1.0, ge=0, le=1)
    unsampled: Literal["metadata", "off"] = "metadata"


class Retention(Section):
    content: Age | None = None
    metadata: Age | None = None


class StoreSettings(Section):
    archiver: Archiver = Field(default_factory=Archiver)
    privacy: Privacy = Field(default_factory=Privacy)
    retention: Retention = Field(default_factory=Retention)
    models: dict[str, ModelFacts] = {}


def read_secret(variable: str, purpose: str) -> str:
    if value := os.environ.get(variable, "").strip():
        return value
    raise UsageError(f"The environment variable {variable} should hold {purpose}, but it is not set.")
