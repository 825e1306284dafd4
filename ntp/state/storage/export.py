"""`ntp export`: a checkpoint's weights as safetensors, with one output file in memory at a time."""

import json
import math
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file

from ntp.errors import UsageError
from ntp.state.storage.checkpoints import Checkpoints
from ntp.state.storage.parts import Parts, UnreadableError

FILE_BYTES = 1 << 30


def export(run_dir: Path, out: Path, warn: Callable[[str], None]) -> dict[str, Any]:
    """From the newest checkpoint that is whole. `out` appears only when it is complete."""
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise UsageError(f"{out} exists and is not an empty folder. Name a new one.")
    checkpoints = Checkpoints(run_dir)
    for archive in reversed(checkpoints.find()):
        try:
            out.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(prefix=f".{out.name}-", dir=out.parent) as scratch:
                staged = Path(scratch, "model")
                staged.mkdir()
                files = _write(checkpoints.open(archive), staged)
                if out.exists():
                    out.rmdir()
                shutil.move(staged, out)
            return {"step": archive.step, "dir": str(out), "files": files}
        except UnreadableError as error:
            warn(f"{checkpoints.folder(archive.step)} is damaged: {error}")
        except (OSError, SafetensorError) as error:
            raise UsageError(f"Cannot write {out}: {error}. Name another folder.") from None
    raise UsageError(
        f"{run_dir} has no whole checkpoint. Name the run.dir of a job that saved one."
    )


def _write(parts: Parts, folder: Path) -> list[str]:
    if "export" not in parts.about:
        raise UnreadableError("its description of the job is missing")
    plan, kinds = parts.about["export"], parts.about["job"]["tensors"]
    groups: list[list[str]] = [[]]
    size = total = 0
    for name in plan["tensors"]:
        dtype, shape = kinds[name]
        nbytes = math.prod(shape) * vars(torch)[dtype].itemsize
        # peft reads an adapter from one file only.
        if size and size + nbytes > FILE_BYTES and plan["stem"] == "model":
            groups.append([])
            size = 0
        groups[-1].append(name)
        size, total = size + nbytes, total + nbytes

    index = {}
    for number, names in enumerate(groups, 1):
        suffix = f"-{number:05d}-of-{len(groups):05d}" if len(groups) > 1 else ""
        file, tensors = Path(f"{plan['stem']}{suffix}.safetensors").name, {}
        for name in names:
            (dtype, shape), (exported, dim) = kinds[name], plan["tensors"][name]
            tensors[exported] = torch.empty(shape, dtype=vars(torch)[dtype])
            parts.read(name, tensors[exported], dim, () if dim is None else [(0, shape[dim])])
            index[exported] = file
        save_file(tensors, folder / file, {"format": "pt"})
    texts = dict(plan["files"])
    if len(groups) > 1:
        listing = {"metadata": {"total_size": total}, "weight_map": index}
        texts["model.safetensors.index.json"] = json.dumps(listing, indent=2)
    for name, text in texts.items():
        (folder / Path(name).name).write_text(text)
    return sorted(path.name for path in folder.iterdir())
