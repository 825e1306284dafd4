"""`ntp export`: a checkpoint's weights as safetensors, with one output file in memory at a time."""

import contextlib
import importlib
import json
import math
import shutil
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from ntp import private
from ntp.config.hub import TOKENIZER_FOLDER, tokenizer_files
from ntp.control.protocol.messages import Archive
from ntp.errors import UsageError
from ntp.goodput.events import last_step
from ntp.state.live.states import AVERAGE
from ntp.state.storage.checkpoints import Checkpoints
from ntp.state.storage.parts import Parts, UnreadableError

FILE_BYTES = 1 << 30
_MOST_TRIES = 10


@dataclass(frozen=True)
class _Exported:
    name: str
    key: str  # in the checkpoint
    dim: int | None
    shape: list[int]
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def read(self, parts: Parts) -> Tensor:
        whole, dim = torch.empty(self.shape, dtype=self.dtype), self.dim
        parts.read(self.key, whole, dim, () if dim is None else [(0, self.shape[dim])])
        return whole


def export(
    run_dir: Path, out: Path, warn: Callable[[str], None], ema: bool = False
) -> dict[str, Any]:
    """From the newest checkpoint that is whole. `out` appears only when it is complete."""
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise UsageError(f"{out} exists and is not an empty folder. Name a new one.")
    checkpoints, tried = Checkpoints(run_dir), list[Archive]()
    while left := [archive for archive in checkpoints.find() if archive not in tried]:
        tried.append(archive := left[-1])
        try:
            with contextlib.ExitStack() as held:
                parts = checkpoints.open(archive, held)
                out.parent.mkdir(parents=True, exist_ok=True)
                scratch = tempfile.TemporaryDirectory(prefix=f".{out.name}-", dir=out.parent)
                (staged := Path(held.enter_context(scratch), "model")).mkdir()
                _write(parts, staged, run_dir, ema)
                files = sorted(str(p.relative_to(staged)) for p in staged.rglob("*") if p.is_file())
                if out.exists():
                    out.rmdir()
                shutil.move(staged, out)
        except UnreadableError as error:
            if checkpoints.folder(archive.step).exists():
                warn(f"{checkpoints.folder(archive.step)} is damaged: {error}")
            elif len(tried) >= _MOST_TRIES:
                raise UsageError(
                    f"The job in {run_dir} deletes each checkpoint before it is read. Export on "
                    "its controller's host, or raise checkpoint.keep."
                ) from None
        except (OSError, SafetensorError) as error:
            raise UsageError(f"Cannot write {out}: {error}. Name another folder.") from None
        else:
            if (taken := last_step(run_dir) + 1) > archive.step:
                warn(f"the run has taken {taken} steps, and these weights are after {archive.step}")
            return {"step": archive.step, "dir": str(out), "files": files}
    raise UsageError(
        f"{run_dir} has no whole checkpoint. Name the run.dir of a job that saved one."
    )


def _write(parts: Parts, out: Path, run_dir: Path, ema: bool) -> None:
    if "export" not in parts.about:
        raise UnreadableError("its description of the job is missing")
    plan, kinds = parts.about["export"], parts.about["job"]["tensors"]
    averaged = set(parts.about.get("averaged", ())) if ema else set()
    if ema and not averaged:
        raise UsageError(
            f"The checkpoint in {run_dir} has no average of the weights. Train with ema= in "
            "job.steps, or leave out --ema."
        )
    for name, text in plan["files"].items():
        (_inside(out, name.rpartition("/")[0]) / Path(name).name).write_text(text)
    folders: dict[str, list[_Exported]] = {}
    own = [("", exported, key, dim) for key, (exported, dim) in plan["tensors"].items()]
    for folder, exported, key, dim in (*own, *plan.get("more", ())):
        (dtype, shape), plain = kinds[key], private.plain_name
        stored = f"{key}::{AVERAGE}" if key in averaged else plain(key)
        tensor = _Exported(plain(exported), stored, dim, shape, vars(torch)[dtype])
        folders.setdefault(folder, []).append(tensor)
    convert = _unstacking(out) if plan.get("stacked_experts") else dict
    for folder, tensors in folders.items():
        _write_tensors(parts, tensors, _inside(out, folder), Path(plan["stem"]).name, convert)
    sources = (run_dir / TOKENIZER_FOLDER, Path(plan.get("tokenizer", out)))
    for path in next(filter(None, map(tokenizer_files, sources)), ()):
        shutil.copyfile(path, out / path.name)


def _inside(out: Path, name: str) -> Path:
    (folder := out / Path(name).name.strip(".")).mkdir(exist_ok=True)
    return folder


def _write_tensors(
    parts: Parts, tensors: list[_Exported], folder: Path, stem: str, convert: Callable[..., Any]
) -> None:
    groups: list[list[_Exported]] = [[]]
    size = 0
    for tensor in tensors:
        if size and size + tensor.nbytes > FILE_BYTES and stem == "model":  # peft reads one file
            groups.append([])
            size = 0
        groups[-1].append(tensor)
        size += tensor.nbytes
    index: dict[str, str] = {}
    for number, group in enumerate(groups, 1):
        suffix = f"-{number:05d}-of-{len(groups):05d}" if len(groups) > 1 else ""
        file = f"{stem}{suffix}.safetensors"
        values = convert({tensor.name: tensor.read(parts) for tensor in group})
        save_file(values, folder / file, {"format": "pt"})
        index |= dict.fromkeys(values, file)
    if len(groups) > 1:
        listing = {"metadata": {"total_size": sum(x.nbytes for x in tensors)}, "weight_map": index}
        (folder / "model.safetensors.index.json").write_text(json.dumps(listing, indent=2))


def _unstacking(folder: Path) -> Callable[[dict[str, Tensor]], dict[str, Tensor]]:
    """transformers saves under the names of a model's first release, and each expert by itself."""
    try:
        transformers = importlib.import_module("transformers")
    except ImportError:
        raise UsageError("Exporting this model needs transformers: install it.") from None
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    with torch.device("meta"):
        own = getattr(transformers, (config.architectures or [""])[0] or "", None)
        model = own(config) if own else transformers.AutoModel.from_config(config)
    return lambda tensors: {
        name: values.clone(memory_format=torch.contiguous_format)
        for name, values in private.as_saved(model, tensors).items()
    }
