"""The training loop of `ntp train`, written against ntp's public API."""

import contextlib
import functools
import itertools
import math
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from torch import Tensor, nn
from torch.optim.lr_scheduler import LambdaLR

import ntp
from ntp.config.hub import TOKENIZER_FOLDER
from ntp.config.loading import load
from ntp.config.rules import require
from ntp.recipe import corpus, data_files, outputs
from ntp.recipe.budget import Budget
from ntp.recipe.models import BuiltIn, HuggingFace
from ntp.recipe.samples import Corpus, collate
from ntp.recipe.settings import TrainConfig
from ntp.recipe.sources import Sources
from ntp.terminal import say

VERIFY_TOLERANCE = 1e-5
_MOST_NAMED = 20


class Recipe:
    """The built-in trainer: `configure` runs before the workers start, and `train` in each."""

    def configure(self, overrides: Sequence[str]) -> TrainConfig:
        """Everything that can be checked or prepared before the workers start."""
        self.config = config = load(TrainConfig, overrides, "train")
        self.sources = Sources(config.run.dir)
        kind = BuiltIn if config.model.name is None else HuggingFace
        self.model = kind(config, self.sources)
        data, loop = config.data, config.train
        if any(override.lstrip("+").startswith("train.steps=") for override in overrides):
            alone = loop.epochs is None and loop.tokens is None
            require(alone, "train.steps", loop.steps, "left out with train.epochs or train.tokens")
        run_dir = None if config.run.dir is None else Path(config.run.dir).expanduser()
        sources = self._find_data(run_dir)
        self._copies_tokenizer = data.tokenizer is not None  # for `ntp export`
        if run_dir is not None:
            self._check_outputs(run_dir, [path for paths in sources for path in paths])
        tokens = (lambda: self.model.tokenizer), self.model.vocab
        files = [corpus.prepare(data, paths, *tokens) for paths in sources]
        self.data = Corpus(files, data, config.run.seed)
        self.budget = Budget(loop, self.data.epoch, self.data.sample_tokens)
        loop.steps = self.budget.steps
        config.check_faults()
        return config

    def train(self, job: ntp.Job) -> None:
        config, loop = self.config, self.config.train
        self.sources.pin(job.run_dir)
        if job.is_leader and self._skipped:
            more = f" and {len(self._skipped) - _MOST_NAMED} more" * (
                len(self._skipped) > _MOST_NAMED
            )
            say(f"skipped as no data: {', '.join(map(str, self._skipped[:_MOST_NAMED]))}{more}")
        for note in self.data.notes[:_MOST_NAMED] if job.is_leader else ():
            say(note)
        if job.worker == 0 and self._copies_tokenizer:
            outputs.replace(
                job.run_dir / TOKENIZER_FOLDER, self.model.tokenizer.inner.save_pretrained
            )
        model = self.model.parallelize(job, whole=loop.verify)
        optimizer, scheduler = self._optimizer(model)

        def loss_of(batch: dict[str, Tensor]) -> Tensor:
            autocast = torch.autocast(job.device.type, torch.bfloat16, config.model.autocast)
            selective = config.model.selective_recomputation
            with autocast, ntp.selective_recomputation() if selective else contextlib.nullcontext():
                return model(**batch, **self.model.forward_options).loss

        for step in job.steps(
            self.data.training,
            optimizer,
            scheduler=scheduler,
            count=loop.steps,
            global_batch=self.budget.global_batch,
            micro_batch=loop.micro_batch,
            clip=config.optim.clip,
            shuffle=self.data.shuffle,
            collate=collate,
        ):
            with step:
                step.run(loss_of)
            if not step.committed:
                continue
            done = step.index + 1
            if job.is_leader and (step.index % loop.log_every == 0 or done == loop.steps):
                degrees = ",".join("/".join(map(str, stages)) for stages in job.stage_degrees)
                line = f"step {step.index:>4}/{loop.steps}  loss {step.loss:.4f}  degrees {degrees}"
                goodput = job.goodput
                _say(line if math.isnan(goodput) else f"{line}  goodput {goodput:.1%}")
            if len(self.data.validation) and (done % loop.eval_every == 0 or done == loop.steps):
                loss = job.evaluate(loss_of, self.data.validation, micro_batch=loop.micro_batch)
                if job.is_leader:
                    _say(f"step {step.index:>4}/{loop.steps}  validation loss {loss:.4f}")

        weights = job.full_state_dict() if loop.save or loop.verify else None
        if weights is not None and loop.save:
            try:
                folder = job.run_dir / outputs.MODEL_FOLDER
                outputs.replace(folder, functools.partial(self.model.save, model, weights))
            except (OSError, SafetensorError) as error:
                sys.exit(f"Cannot write the weights: {getattr(error, 'strerror', None) or error}.")
            _say(f"saved the weights in {folder}")
        if weights is not None and loop.verify:
            self._verify(weights)

    def _find_data(self, run_dir: Path | None) -> list[list[Path]]:
        """The files of each source that has a weight; without weights, of the one source."""
        data, sources = self.config.data, []
        self._skipped: list[Path] = []
        entries = [] if data.path is None else data_files.entries(data.path)
        wanted = f"one number for each of the {len(entries)} entries of data.path=[a,b]"
        require(len(data.weights) in (0, len(entries)), "data.weights", data.weights, wanted)
        weighted = list(itertools.compress(entries, data.weights))
        own = [folder.resolve() for folder in (run_dir, corpus.cache_dir(data)) if folder]
        for entry in weighted or ([] if data.path is None else [data.path]):
            paths, skipped = data_files.find(entry, own)
            sources.append(paths)
            self._skipped += skipped
        return sources or [[]]

    def _check_outputs(self, run_dir: Path, data: Sequence[Path]) -> None:
        config = self.config
        named = {config.model.name: "model.name", config.data.tokenizer: "data.tokenizer"}
        inputs = {Path(name).expanduser(): key for name, key in named.items() if name}
        inputs = {path: key for path, key in inputs.items() if path.exists()}
        copy = (run_dir / TOKENIZER_FOLDER).resolve()
        if any(key == "data.tokenizer" and path.resolve() == copy for path, key in inputs.items()):
            self._copies_tokenizer = False
        inputs |= dict.fromkeys(data, "data.path")
        if config.train.save:
            outputs.check(run_dir, outputs.MODEL_FOLDER, inputs)
        if self._copies_tokenizer:
            outputs.check(run_dir, TOKENIZER_FOLDER, inputs)

    def _optimizer(self, model: nn.Module) -> tuple[torch.optim.Optimizer, LambdaLR]:
        """Weight decay on matrices alone; a linear warm-up, then a cosine."""
        optim, steps = self.config.optim, self.config.train.steps
        trained = [p for p in model.parameters() if p.requires_grad]
        matrices, others = [p for p in trained if p.dim() > 1], [p for p in trained if p.dim() <= 1]
        groups: list[dict[str, Any]] = [
            {"params": matrices, "weight_decay": optim.weight_decay},
            {"params": others, "weight_decay": 0.0},
        ]
        optimizer: torch.optim.Optimizer
        if optim.name == "sgd":
            optimizer = torch.optim.SGD(groups, optim.lr, momentum=optim.beta1)
        else:
            optimizer = torch.optim.AdamW(groups, optim.lr, betas=(optim.beta1, optim.beta2))

        def factor(step: int) -> float:
            if step < optim.warmup_steps:
                return (step + 1) / optim.warmup_steps
            progress = (step - optim.warmup_steps) / max(1, steps - optim.warmup_steps)
            floor = optim.final_lr_ratio
            return floor + (1 - floor) * (1 + math.cos(math.pi * progress)) / 2

        return optimizer, LambdaLR(optimizer, factor)

    def _verify(self, weights: dict[str, Tensor]) -> None:
        """Train again in this one process, unsharded and with no fault."""
        config, data, start = self.config, self.data.training, 0
        torch.manual_seed(config.run.seed)
        seed = config.run.seed if self.data.shuffle else None
        model = self.model.build()
        optimizer, scheduler = self._optimizer(model)
        for step in range(config.train.steps):
            order = ntp.sample_order(len(data), start, self.budget.at(step), seed=seed)
            start += len(order)
            model(**collate([data[index] for index in order])).loss.backward()
            if config.optim.clip is not None:
                nn.utils.clip_grad_norm_(model.parameters(), config.optim.clip)
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
        gaps = [(weights[name] - value).abs().max() for name, value in model.state_dict().items()]
        gap = float(torch.stack(gaps).max())
        _say(f"the weights differ from one plain process's by at most {gap:.1e}")
        if not gap <= VERIFY_TOLERANCE:
            raise RuntimeError(f"train.verify allows a difference of {VERIFY_TOLERANCE:g}")


def _say(line: str) -> None:
    print(f"{line}\n", end="", flush=True)  # in one write, among other processes' lines
