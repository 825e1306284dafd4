"""From Hydra overrides to checked, typed settings."""

import dataclasses
import difflib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

from hydra import compose, initialize_config_dir
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from ntp.config.settings import Config
from ntp.errors import UsageError

C = TypeVar("C", bound=Config)

# Hydra's grammar would choke on, or interpolate, characters that are fine in a path.
_PATH_KEYS = (
    "run.dir",
    "cluster.store",
    "wandb.project",
    "prometheus.host",
    "power.command",
    "power.state_dir",
    "data.path",
    "data.cache_dir",
    "data.tokenizer",
    "data.field",
    "model.name",
)
_TABLE = "health.verdicts."  # its keys are the user's to add


def config_dir() -> Path:
    """The YAML files: inside the package when installed, beside it in a checkout."""
    package = Path(__file__).resolve().parents[1]
    return package / "configs" if (package / "configs").is_dir() else package.parent / "configs"


def resolve(config: Config | Sequence[str]) -> Config:
    if isinstance(config, Config):
        return _retyped(config)
    if isinstance(config, Sequence) and not isinstance(config, str):
        return load(Config, config)
    raise UsageError(
        f"ntp.run got {config!r} as its config: pass an ntp.Config, or a list of overrides such "
        'as ["layout.replicas=2", "layout.tp=8"].'
    )


def load(schema: type[C], overrides: Sequence[str], primary: str | None = None) -> C:
    """Compose `schema`, the YAML file `primary` that extends it, and the overrides."""
    schema_name = f"ntp_{schema.__name__}"
    ConfigStore.instance().store(name=schema_name, node=schema)
    known = list(_keys(OmegaConf.structured(schema)))
    paths: dict[str, str] = {}
    others = []
    for override in overrides:
        key, value = _split(override, known)
        if key in _PATH_KEYS and value != "null":
            quoted = len(value) > 1 and value[0] == value[-1] and value[0] in "'\""
            paths[key] = value[1:-1] if quoted else value
        else:
            others.append(f"++{key}={value}" if key.startswith(_TABLE) else override)
    try:
        return _finished(_compose(primary or schema_name, others), paths)
    except (HydraException, OmegaConfBaseException) as error:
        raise UsageError(_explain(error)) from None


def _retyped(config: C) -> C:
    """Give a config built in Python the checks that overrides get."""

    def plain(value: Any) -> Any:
        if dataclasses.is_dataclass(value):
            return {name: plain(item) for name, item in vars(value).items()}
        return [*map(plain, value)] if isinstance(value, list | tuple) else value

    values, paths = plain(config), {}
    for key in _PATH_KEYS:
        group, name = key.split(".")
        if isinstance(values.get(group), dict) and values[group].get(name) is not None:
            paths[key] = str(values[group].pop(name))
    try:
        return _finished(OmegaConf.merge(OmegaConf.structured(type(config)), values), paths)
    except OmegaConfBaseException as error:
        raise UsageError(_explain(error)) from None


def _finished(node: Any, paths: dict[str, str]) -> Any:
    config: Any = OmegaConf.to_object(node)
    for key, value in paths.items():
        group, name = key.split(".")
        setattr(getattr(config, group), name, value)
    config.validate()
    return config


def _keys(node: DictConfig, prefix: str = "") -> Iterator[str]:
    for name, child in node.items_ex(resolve=False):
        yield f"{prefix}{name!s}"
        if isinstance(child, DictConfig):
            yield from _keys(child, f"{prefix}{name!s}.")


def _split(override: Any, known: list[str]) -> tuple[str, str]:
    key, equals, value = str(override).partition("=")
    if not equals or not isinstance(override, str):
        raise UsageError(f"{override!r} is not a setting: write key=value, as in layout.tp=8.")
    if key.lstrip("+") not in known and not key.lstrip("+").startswith(_TABLE):
        close = difflib.get_close_matches(key, known, n=1)
        group = key.partition(".")[0]
        siblings = [k for k in known if k.startswith(f"{group}.")]
        listed = siblings or [k for k in known if "." not in k]
        hint = f"Did you mean {close[0]}? " if close else ""
        raise UsageError(f"Unknown setting {key}. {hint}Known here: {', '.join(listed)}.")
    return key.lstrip("+"), value


def _compose(name: str, overrides: list[str]) -> DictConfig:
    # Hydra is a singleton, and the user's script may be inside a Hydra app of its own.
    singleton = GlobalHydra.instance()
    outer, singleton.hydra = singleton.hydra, None
    try:
        with initialize_config_dir(str(config_dir()), version_base="1.3"):
            return compose(name, overrides)
    finally:
        GlobalHydra.instance().hydra = outer


def _explain(error: BaseException) -> str:
    """Hydra's message and its cause's, less search paths and type dumps."""
    lines: list[str] = []
    override = getattr(error, "override", None)
    if override:
        lines.append(f"cannot parse {override!r}:")
    for part in (error, error.__cause__):
        text = str(part or "").partition("Config search path")[0]
        for line in map(str.strip, text.splitlines()):
            noise = line.startswith(("object_type", "reference_type", "See https", "To append"))
            if line and not noise and line not in lines:
                lines.append(line)
    return "Bad setting: " + " ".join(lines)
