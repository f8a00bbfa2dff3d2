"""Loading the config. Flags beat `TAPEDUCK_*` variables, which beat the file."""

import difflib
import logging
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, Self, get_args, get_origin

from pydantic import BaseModel, Field, ValidationError, model_validator
from pydantic_core import ErrorDetails

from tapeduck.diagnose.settings import CheckSettings, DeclaredWindow
from tapeduck.network import Network, Upstream
from tapeduck.proxy.hosts import ExecSettings
from tapeduck.proxy.settings import AppSettings, ProxySettings
from tapeduck.replay.settings import ReplaySettings
from tapeduck.store.errors import UsageError
from tapeduck.store.folder import DEFAULT_NAME
from tapeduck.store.settings import BaseUrl, ConfigPath, StoreSettings
from tapeduck.transfer.text import invisible_hint, parse_toml, read_text

log = logging.getLogger(__name__)

OWN_FILE, SHARED_FILE = Path("tapeduck.toml"), Path("config.toml")

_SERVICE_LINK = ("tcp://", "udp://", "sctp://")
"""Kubernetes and Docker put such an address in NAME_PORT, for each service of that name."""
_SHORT_VARIABLES = {
    "TAPEDUCK_HOST": "proxy.host",
    "TAPEDUCK_PORT": "proxy.port",
    "TAPEDUCK_WORKERS": "proxy.workers",
    "TAPEDUCK_CODE_VERSION": "app.code_version",
}


class Config(StoreSettings):
    archive: ConfigPath = Path(DEFAULT_NAME)
    upstream: BaseUrl | None = None
    upstreams: dict[Annotated[str, Field(pattern=r"^[A-Za-z0-9_][\w.-]*$")], Upstream] = {}
    network: Network = Field(default_factory=Network)
    app: AppSettings = Field(default_factory=AppSettings)
    proxy: ProxySettings = Field(default_factory=ProxySettings)
    exec: ExecSettings = Field(default_factory=ExecSettings)
    replay: ReplaySettings = Field(default_factory=ReplaySettings)
    check: CheckSettings = Field(default_factory=CheckSettings)

    @model_validator(mode="after")
    def _window_covers_earlier_calls(self) -> Self:
        if self.app.window and (declared := DeclaredWindow(window=self.app.window)) not in self.check.windows:
            vars(self)["check"] = self.check.model_copy(update={"windows": (*self.check.windows, declared)})
        return self


def load_config(path: str | os.PathLike[str] | None = None, flags: Mapping[str, Any] | None = None) -> Config:
    """`flags` are keyed like `proxy.port`; None means not given. Paths in the file are relative to it."""
    if path == "":
        raise UsageError("--config is empty. Name a file, or leave the flag out.")
    named = path or os.environ.get("TAPEDUCK_CONFIG")
    file, values = (Path(named), read_toml(Path(named))) if named else _default_file()
    variables = {"TAPEDUCK_" + key.replace(".", "_").upper(): key for key in keys()} | _SHORT_VARIABLES
    _warn_of_misspelt(variables)
    sources: dict[str, str] = {}
    given = [(key, name, _variable(name)) for name, key in variables.items()]
    given += [
        (key, "--" + key.split(".")[-1].replace("_", "-"), value) for key, value in (flags or {}).items()
    ]
    for key, source, value in given:
        if value is not None:
            _put(values, key, value, source)
            sources[key] = source
    try:
        return Config.model_validate(values, context={"base": file.parent})
    except ValidationError as error:
        raise UsageError("\n".join(_explain(detail, file, sources) for detail in error.errors())) from None


def keys(model: type[BaseModel] = Config, prefix: str = "") -> Iterator[str]:
    """Every setting, such as `proxy.port`."""
    for name, field in model.model_fields.items():
        if isinstance(field.annotation, type) and issubclass(field.annotation, BaseModel):
            yield from keys(field.annotation, f"{prefix}{name}.")
        else:
            yield prefix + name


def _default_file() -> tuple[Path, dict[str, Any]]:
    if OWN_FILE.is_file():
        return OWN_FILE, read_toml(OWN_FILE)
    values = read_toml(SHARED_FILE) if SHARED_FILE.is_file() else {}
    if _is_foreign(values):
        log.warning(
            "%s seems to be another program's, and is ignored. Put settings in %s.", SHARED_FILE, OWN_FILE
        )
        values = {}
    return SHARED_FILE, values


def _is_foreign(values: Mapping[str, Any]) -> bool:
    """Whether most of its settings are nothing like ours. A privacy rule is never ignored, even misspelt."""
    meant = [
        _setting_like(name.lower(), inner.lower())
        for name, value in values.items()
        for inner in (value if isinstance(value, dict) else [""])
    ]
    has_privacy_rule = any(key and key.startswith(("privacy", "retention")) for key in meant)
    return 2 * meant.count(None) > len(meant) and not has_privacy_rule


def _setting_like(name: str, inner: str) -> str | None:
    """The setting that may be meant, though it is misspelt or in the wrong section."""
    known = {spelling: key for key in keys() for spelling in (key, key.rpartition(".")[2])}
    if name in known or (name in Config.model_fields and (not inner or inner in known)):
        return known.get(name) or known.get(inner, name)
    near = difflib.get_close_matches(f"{name}.{inner}".rstrip("."), known, n=1, cutoff=0.8)
    return known[near[0]] if near else None


def _variable(name: str) -> str | None:
    value = os.environ.get(name, "")
    return None if not value or value.startswith(_SERVICE_LINK) else value


def _warn_of_misspelt(variables: Mapping[str, str]) -> None:
    """A misspelt variable would leave a privacy rule off, and say nothing."""
    known = [name.removeprefix("TAPEDUCK_") for name in variables]
    for name in os.environ:
        # A secret may well be in TAPEDUCK_PROXY_TOKEN, which token_env names.
        if name.startswith("TAPEDUCK_") and name not in variables and f"{name}_ENV" not in variables:
            short = name.removeprefix("TAPEDUCK_")
            shuffled = [other for other in known if sorted(other) == sorted(short)]
            for near in shuffled[:1] or difflib.get_close_matches(short, known, n=1, cutoff=0.9):
                log.warning("%s is no setting, and is ignored. Did you mean TAPEDUCK_%s?", name, near)


def read_toml(file: Path) -> dict[str, Any]:
    text = read_text(file)
    try:
        return parse_toml(text)
    except (ValueError, RecursionError) as error:  # also a number that is too long, or nesting too deep
        hint = " Put a path or pattern with backslashes in 'single quotes'." if "\\" in str(error) else ""
        raise UsageError(f"{file} is not valid TOML: {error}.{hint}{invisible_hint(text)}") from None


def _put(values: dict[str, Any], key: str, value: Any, source: str) -> None:
    section, _, name = key.rpartition(".")
    table = values.setdefault(section, {}) if section else values
    if key in ("archive", "app.git_dir", "network.ca_file") and value:
        value = Path(value).expanduser().absolute()
    elif isinstance(value, str) and value.startswith(("[", "{")) and source.startswith("TAPEDUCK_"):
        try:
            value = parse_toml(f"value = {value}")["value"]
        except (ValueError, RecursionError) as error:
            raise UsageError(f"{source} is not a TOML array or inline table: {error}.") from None
    if isinstance(table, dict):
        table[name] = value


def _explain(detail: ErrorDetails, file: Path, sources: Mapping[str, str]) -> str:
    key = ".".join(str(part) for part in detail["loc"] if part != "[key]")
    if detail["type"] == "extra_forbidden":
        return f"{file}: there is no setting {key}.{_suggestion(detail['loc'])}"
    message = detail["msg"].removeprefix("Value error, ")
    if detail["type"] == "model_type":
        message = f"this is a section: write [{key}] and its settings below it"
    return f"{sources.get(key) or f'{file}: {key}'}: {message[0].lower()}{message[1:]}."


def _suggestion(location: tuple[int | str, ...]) -> str:
    """The nearest name in the same section, or else the section in which that name belongs."""
    kind: Any = Config
    for part in location[:-1]:
        kind = (
            get_args(kind)[get_origin(kind) is dict]
            if get_origin(kind)
            else kind.model_fields[part].annotation
        )
    name = str(location[-1]).lower().replace("-", "_")
    homes = [key for key in keys() if key.rpartition(".")[2] == name]
    if homes and name not in kind.model_fields:
        section = homes[0].rpartition(".")[0]
        return f" It belongs under [{section}]." if section else " It belongs at the top, before any section."
    near = difflib.get_close_matches(name, kind.model_fields, n=1)
    return f" Did you mean {near[0]}?" if near else " config.example.toml lists them all."
