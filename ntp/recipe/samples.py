"""From files of tokens to the samples that train: chats, mixtures, and their batches."""

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import ConcatDataset

import ntp
from ntp import UsageError
from ntp.recipe.settings import DataConfig
from ntp.recipe.tokens import IGNORED, STARTS, UNLABELLED, TokenFile, held_out, pack, sample_of

Sample = dict[str, Tensor]


class Chats:
    """Each sample is a run of whole chats from one file, and at most `seq_len` tokens of each."""

    def __init__(self, file: TokenFile, spans: np.ndarray, counts: np.ndarray, positions: bool):
        """`spans` has each chat's start and end, and `counts` the chats before each sample."""
        self._file, self._spans, self._counts, self._positions = file, spans, counts, positions

    def __len__(self) -> int:
        return len(self._counts) - 1

    def __getitem__(self, index: int) -> Sample:
        spans = self._spans[self._counts[index] : self._counts[index + 1]].tolist()
        marked = np.concatenate([self._file.read(start, stop) for start, stop in spans])
        return sample_of(marked, self._positions)

    def part(self, start: int, stop: int) -> "Chats":
        return Chats(self._file, self._spans, self._counts[start : stop + 1], self._positions)

    @property
    def tokens(self) -> int:
        return int(np.diff(self._spans[self._counts[0] : self._counts[-1]]).sum())


class FileSamples:
    """The samples of some files. The last part of its text, and of its chats, is held out."""

    def __init__(self, files: Sequence[TokenFile], data: DataConfig) -> None:
        self.notes: list[str] = []
        training, validation, self.tokens = list[Any](), list[Any](), 0
        if texts := [file for file in files if not file.chats]:
            first, last = pack(texts, data.seq_len, data.validation, data.position_ids)
            training, validation, self.tokens = [first], [last], len(first) * data.seq_len
        if chats := [self._chats(file, data) for file in files if file.chats]:
            left = sum(map(len, chats))
            left -= held_out(left, data.validation)
            if left < 1:
                raise UsageError(
                    f"No chat is left to train on{': ' * bool(self.notes)}{'; '.join(self.notes)}. "
                    f"Raise data.seq_len{', or lower data.validation' * bool(data.validation)}."
                )
            for one in chats:
                training.append(one.part(0, min(left, len(one))))
                validation.append(one.part(len(training[-1]), len(one)))
                left, self.tokens = left - len(training[-1]), self.tokens + training[-1].tokens
        self.training: Any = ConcatDataset(training)
        self.validation: Any = ConcatDataset(validation)

    def _chats(self, file: TokenFile, data: DataConfig) -> Chats:
        starts, answers, unlabelled = list[np.ndarray](), list[np.ndarray](), True
        for offset, block in file.blocks():
            labelled = block & UNLABELLED == 0
            begins = labelled & np.r_[unlabelled, ~labelled[:-1]]
            starts.append(offset + np.flatnonzero(block & STARTS))
            answers.append(offset + np.flatnonzero(begins))
            unlabelled = not labelled[-1]
        start, answer = np.concatenate(starts), np.concatenate(answers)
        end, limit = np.r_[start[1:], file.length], start + data.seq_len
        kept = answer[np.searchsorted(answer, start)] < limit
        if long := int((end > limit).sum()):
            note = f"{long:,} of the {len(start):,} chats in {file.name} are cut to data.seq_len="
            dropped = f", and {(~kept).sum():,} of those are left out, with no answer by then"
            self.notes.append(f"{note}{data.seq_len}{dropped * (not kept.all())}")
        spans = np.stack([start, np.minimum(end, limit)], 1)[kept]
        counts = _packed(spans, data.seq_len) if data.position_ids else np.arange(len(spans) + 1)
        return Chats(file, spans, counts, data.position_ids)


def _packed(spans: np.ndarray, seq_len: int) -> np.ndarray:
    """As many chats in each sample as fit, in their order."""
    ends, counts = np.r_[0, np.cumsum(spans[:, 1] - spans[:, 0])], [0]
    while counts[-1] < len(spans):
        counts.append(int(np.searchsorted(ends, ends[counts[-1]] + seq_len, "right")) - 1)
    return np.array(counts)


class Mixture:
    """Endless. Every stretch of it has each dataset's share, to within a few samples.

    Each dataset is passed over again and again, in a new order each time.
    """

    def __init__(self, datasets: Sequence[Any], weights: Sequence[float], seed: int) -> None:
        self._datasets, self._seed = datasets, seed
        exact = [Fraction(str(weight)) for weight in weights]
        self._shares = [weight / sum(exact[index:]) for index, weight in enumerate(exact)]

    def __len__(self) -> int:
        return 2**62

    def __getitem__(self, index: int) -> Sample:
        for number, (dataset, share) in enumerate(zip(self._datasets, self._shares, strict=True)):
            before, after = (math.floor(n * share + Fraction(1, 2)) for n in (index, index + 1))
            if after > before:
                seed = self._seed * len(self._shares) + number
                return dataset[ntp.sample_order(len(dataset), before, 1, seed=seed)[0]]
            index -= before  # its place among the samples of the datasets that follow
        raise IndexError(index)


class Corpus:
    """All that a job trains on. An epoch has as many samples as its sources together."""

    def __init__(self, sources: Sequence[Sequence[TokenFile]], data: DataConfig, seed: int) -> None:
        parts = [FileSamples(files, data) for files in sources]
        weights = [weight for weight in data.weights if weight] or [1.0]
        self.shuffle = not data.weights  # a mixture shuffles each source by itself
        datasets = [part.training for part in parts]
        self.training = datasets[0] if self.shuffle else Mixture(datasets, weights, seed)
        self.validation: Any = ConcatDataset([part.validation for part in parts])
        self.epoch = sum(map(len, datasets))
        means = (Fraction(part.tokens, len(part.training)) for part in parts)
        shares = (Fraction(str(weight)) for weight in weights)
        total = sum(Fraction(str(weight)) for weight in weights)
        self.sample_tokens = Fraction(sum(x * y for x, y in zip(means, shares, strict=True)), total)
        self.notes = [note for part in parts for note in part.notes]


def collate(samples: list[Sample]) -> Sample:
    """Shorter samples are padded at their ends, where no token attends. Padding is a document."""
    batch = {
        key: pad_sequence([one[key] for one in samples], True, IGNORED if key == "labels" else 0)
        for key in samples[0]
    }
    for row, sample in zip(batch.get("position_ids", ()), samples, strict=False):
        length = len(sample["input_ids"])
        row[length:] = torch.arange(len(row) - length)
    return batch
