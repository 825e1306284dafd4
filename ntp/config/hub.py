"""Names of models on the Hugging Face hub, and the one commit that each stands for in a run.

The first process to need a name asks the hub, and writes the answer in the run's folder. All others
read it there: the rest of the workers, their replacements, and a resumed job's.
"""

import contextlib
import fcntl
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ntp.decoding import decode, require_text
from ntp.errors import UsageError

FILE_NAME = "hub-commits.txt"
TOKENIZER_FOLDER = "tokenizer"  # in a run's folder, for `ntp export`
_OF_A_TOKENIZER = re.compile(
    r"(tokenizer.*|special_tokens_map|added_tokens|vocab|merges|chat_template|spiece)"
    r"\.(json|model|txt|jinja)"
)
_NAME = re.compile(r"(\w[\w.-]*(?:/\w[\w.-]*)?)(?:@(\w[\w./-]*))?")
_COMMIT = re.compile(r"[0-9a-f]{40}")
_LIKELY_FILES = (
    *("config.json", "tokenizer_config.json", "tokenizer.json"),
    *("model.safetensors.index.json", "model.safetensors"),
)


def split(name: str | os.PathLike[str]) -> tuple[str, str | None] | None:
    """The repository and any revision of `owner/model@revision`. None for a path."""
    match = _NAME.fullmatch(str(name))
    return None if match is None or Path(name).exists() else (match[1], match[2])


def pinned(name: str | os.PathLike[str], run_dir: Path, commit: str | None = None) -> str:
    """`owner/model@commit`; a path stays as it is. `commit` is for a run that has none yet."""
    if (parts := split(name)) is None:
        return str(name)
    if (known := recorded(str(name), run_dir)) is None:
        commit = commit or ask(*parts)
        with (run_dir / FILE_NAME).open("a", encoding="utf-8") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            if (known := recorded(str(name), run_dir)) is None:
                file.write(f"{name} {commit}\n")
    return f"{parts[0]}@{known or commit}"


def recorded(name: str, run_dir: Path) -> str | None:
    path = run_dir / FILE_NAME
    with contextlib.suppress(OSError):
        for line in decode(path.read_bytes(), path).splitlines():
            require_text(line, path)
            key, _, commit = line.partition(" ")
            if key == name and _COMMIT.fullmatch(commit):
                return commit
    return None


def local_folder(name: str) -> Path | None:
    """The folder of that name, or the cache's with a config.json of that model."""
    if (parts := split(name)) is None:
        return Path(name).absolute() if name and Path(name).is_dir() else None
    cached = None
    with contextlib.suppress(UsageError), library(name) as hub:
        cached = hub.try_to_load_from_cache(parts[0], "config.json", revision=parts[1])
    return Path(cached).parent if isinstance(cached, str) else None


def tokenizer_files(folder: Path) -> list[Path]:
    return sorted(path for path in folder.glob("*") if _OF_A_TOKENIZER.fullmatch(path.name))


def ask(repository: str, revision: str | None) -> str:
    """The commit that it stands for now. By way of a download, which offline uses the cache."""
    if revision is not None and _COMMIT.fullmatch(revision):
        return revision
    with library(repository) as hub:
        for file in _LIKELY_FILES:
            try:
                return Path(hub.hf_hub_download(repository, file, revision=revision)).parent.name
            except hub.errors.EntryNotFoundError as error:
                missing = error
        raise missing


@contextlib.contextmanager
def library(name: str) -> Iterator[Any]:
    """`huggingface_hub`, with its errors as ours."""
    try:
        import huggingface_hub.errors
    except ImportError:
        raise UsageError(
            f"{name} is no folder here. To read it from the hub, install the transformers extra."
        ) from None
    try:
        yield huggingface_hub
    except Exception as error:
        first_line = str(error).strip().partition("\n")[0]
        raise UsageError(f"{name} is no folder here, and the hub said: {first_line}") from None
