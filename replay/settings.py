"""Replay's settings."""

from pydantic import Field

from tapeduck.store.settings import BaseUrl, Section


class ReplaySettings(Section):
    upstream: BaseUrl | None = None
    key_env: str = "OPENAI_API_KEY"
    concurrency: int = Field(default=8, ge=1, le=1024)
