"""Which files `data.path` means. In a folder or a pattern, what is no data is skipped."""

import glob
import os
import re
from collections.abc import Collection
from pathlib import Path

from ntp import UsageError
from ntp.recipe.tables import TABLE_SUFFIXES, is_saved_dataset, saved_files
from ntp.recipe.text import JSON_SUFFIXES, suffix
from ntp.recipe.tokens import TOKEN_SUFFIXES

_NO_DATA = re.compile(
    r"(readme|licen[sc]e|copying|notice|citation|datasheet)([_-][^.]*)?(\.(txt|md|rst|cff|bib))?"
    r"|vocab\.(txt|json)|merges\.txt|tokenizer(_config)?\.(json|model)|special_tokens_map\.json"
    r"|nohup\.out|.*\.(bak|orig|old|tmp|swp|part|incomplete)"
    r"|_(success|metadata|common_metadata|started.*|committed.*)|thumbs\.db|desktop\.ini"
    r"|(dataset_(infos?|dict)|state|meta|metadata|manifest|index|stats|config)\.(json|ya?ml|pkl)"
    r"|(md5|sha1|sha256)sums?(\.txt)?|.*(\.(crc|md5|sha1|sha256|lock|idx)|~)",
    re.IGNORECASE,
)
_SPLIT = re.compile(r"(train|test|validation|valid|val|dev|eval)(?![a-z])")  # in a name


def entries(setting: str) -> list[str]:
    if setting.startswith("[") and setting.endswith("]") and not os.path.exists(setting):
        return [part.strip().strip("'\"") for part in setting[1:-1].split(",")]
    return [setting]


def find(setting: str, own: Collection[Path]) -> tuple[list[Path], list[Path]]:
    """The data and the skipped files. `own` are the folders that the job writes to."""
    paths, skipped = list[Path](), list[Path]()
    for part in map(os.path.expanduser, entries(setting)):
        stem = part.removesuffix(".idx")
        if os.path.isfile(f"{stem}.idx") and os.path.isfile(f"{stem}.bin"):  # as Megatron names it
            paths.append(Path(f"{stem}.bin"))
        elif os.path.isfile(part):
            paths.append(Path(part))
        elif is_saved_dataset(Path(part)):
            paths += saved_files(Path(part))
        else:
            found = _matches(part, own)
            data = _data_among(found)
            others = [path for path in found if path not in data]
            skipped += [path for path in others if not _is_index(path, data)]
            if not data:
                but = f" but {others[0]}, which is empty or no data" if others else ""
                raise UsageError(
                    f"data.path: there is no file at {part!r}{but}. Name a file, a folder or a "
                    "pattern, or leave data.path out to train on Python's manual."
                )
            paths += sorted(data)
    return paths, skipped


def _matches(part: str, own: Collection[Path]) -> list[Path]:
    pattern = os.path.join(glob.escape(part), "**") if os.path.isdir(part) else part
    files = sorted(Path(x) for x in glob.glob(pattern, recursive=True) if os.path.isfile(x))
    outside = [x for x in files if not any(x.resolve().is_relative_to(folder) for folder in own)]
    return outside or files


def _data_among(files: list[Path]) -> set[Path]:
    """Beside token ids, tables or JSON Lines, a script or a note is no data either."""
    kept = [path for path in files if path.stat().st_size and not _NO_DATA.fullmatch(path.name)]
    structured = (*TOKEN_SUFFIXES, *JSON_SUFFIXES, *TABLE_SUFFIXES)
    if any(suffix(path) in structured and suffix(path) != ".json" for path in kept):
        notes = (".md", ".rst", ".py", ".sh", ".ipynb", ".yaml", ".yml", ".toml", ".log")
        kept = [path for path in kept if suffix(path) not in notes]
    splits = {path: _SPLIT.match(path.name) for path in kept if suffix(path) in TABLE_SUFFIXES}
    names = {path: found[1] for path, found in splits.items() if found}
    if "train" in names.values():
        kept = [path for path in kept if names.get(path, "train") == "train"]
    return set(kept)


def _is_index(path: Path, data: Collection[Path]) -> bool:
    return path.suffix == ".idx" and path.with_suffix(".bin") in data
