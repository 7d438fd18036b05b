"""run.toml: reading it, and writing one with a comment on every setting."""

import json
import tomllib
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, Field, ValidationError
from yarl import URL

from sparseloco.errors import InputError
from sparseloco.files import read_text
from sparseloco.protocol.settings import Settings
from sparseloco.protocol.wire import Model, Name, first_problem

_MAX_BYTES = 1 << 20
_HEADER = """\
# A sparseloco run. The coordinator's first start fixes everything here but [server] and [store]:
# from then on the ledger holds the settings."""
_SECTIONS = {
    "run": "",
    "server": "",
    "store": "S3 credentials come from AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, never from this file.",
    "data": "",
    "model": "A transformers config. vocab_size defaults to the tokenizer's.",
    "rounds": "",
    "inner": "What each node does alone.",
    "outer": "How the nodes' work is compressed and combined.",
}


def _require_url(text: str) -> str:
    url = URL(text)
    plain = text.isprintable() and not set(text) & set(" ?#") and text.startswith(("http://", "https://"))
    if text and not (plain and url.host and len(text) <= 1024):
        raise ValueError("expected a URL such as http://host:8700")
    return text


def _require_place(text: str) -> str:
    if not text or (text.lower().startswith("s3:") and not text.startswith("s3://")):
        raise ValueError("expected s3://BUCKET/PREFIX or a folder")
    return text


OptionalUrl = Annotated[str, AfterValidator(_require_url)]


class RunSection(Model):
    name: Name = Field(default="run", description="Shown to nodes and on the status page.")
    seed: int = Field(default=0, ge=0, lt=1 << 63, description="For the first weights.")


class ServerSection(Model):
    listen: str = Field(default="127.0.0.1:8700", description="HOST:PORT. Use 0.0.0.0 to let other machines in.")
    public_url: OptionalUrl = Field(
        default="", description="The address in invites, if nodes cannot use the one above."
    )


class StoreSection(Model):
    url: Annotated[str, AfterValidator(_require_place)] = Field(
        default="store", description="s3://BUCKET/PREFIX, or a folder that the coordinator serves."
    )
    endpoint: OptionalUrl = Field(default="", description="For S3 other than AWS. AWS_ENDPOINT_URL does the same.")
    public_endpoint: OptionalUrl = Field(default="", description="The endpoint as nodes reach it, if that differs.")
    region: str = Field(default="", description="Empty takes AWS_DEFAULT_REGION.")
    single_coordinator: bool = Field(
        default=False,
        description="Your promise never to start two coordinators. A store without create-if-absent needs it.",
    )


class DataSection(Model):
    path: str = Field(default="data", description="A folder from `sparseloco data prepare`.")
    sequence_length: int = Field(default=2048, ge=1, le=1 << 20, description="Tokens in a sample.")


class RunConfig(Settings):
    run: RunSection = RunSection()
    server: ServerSection = ServerSection()
    store: StoreSection = StoreSection()
    data: DataSection = DataSection()
    model: dict[str, Any] = Field(default_factory=dict)

    @property
    def settings(self) -> Settings:
        return Settings(rounds=self.rounds, inner=self.inner, outer=self.outer)

    def edits(self, in_force: Settings) -> list[str]:
        """The settings that this file states, and that differ from those in force."""
        return [
            f"{name}.{key}"
            for name, section in self.settings
            for key in sorted(section.model_fields_set)
            if getattr(section, key) != getattr(getattr(in_force, name), key)
        ]


def parse_config(tables: dict[str, Any], origin: object) -> RunConfig:
    try:
        return RunConfig.model_validate(tables)
    except ValidationError as error:
        raise InputError(f"{origin}: {first_problem(error)}") from None


def read_config(path: Path) -> RunConfig:
    try:
        return parse_config(tomllib.loads(read_text(path, _MAX_BYTES)), path)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InputError(f"{path} is not valid TOML: {error}") from None


def render_config(config: RunConfig) -> str:
    lines = [_HEADER]
    for name, comment in _SECTIONS.items():
        section = getattr(config, name)
        lines += ["", *([f"# {comment}"] if comment else []), f"[{name}]"]
        for key, value in dict(section).items():
            if isinstance(section, Model):
                lines.append(f"# {type(section).model_fields[key].description}")
            lines.append(f"{key} = {json.dumps(value, ensure_ascii=False)}")  # JSON's scalars are TOML's
    return "\n".join(lines) + "\n"
