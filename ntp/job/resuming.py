"""Goes back to a snapshot or a checkpoint, and says how this job differs from the one saved."""

import contextlib
import json
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from ntp.config.settings import Config
from ntp.control.protocol import messages as m
from ntp.control.protocol.commits import witnesses
from ntp.control.service.assignment import Assignment
from ntp.control.service.channel import Channel
from ntp.errors import UsageError
from ntp.job.data import Samples
from ntp.job.streams.positions import Cursors
from ntp.state.live.holdings import Holdings
from ntp.state.storage import contents, remote, snapshots
from ntp.state.storage.checkpoints import Checkpoints
from ntp.state.storage.parts import LocalPart, Parts


class ScriptSetup:
    """What a resumed job takes from its script, and not from the checkpoint."""

    def __init__(
        self,
        samples: Samples,
        shape: m.JobShape,
        global_batch: str,
        clip: float | None,
        fixed: bool,
        cursors: Cursors | None,
    ) -> None:
        """`fixed` is whether a sample is the same each time that it is read."""
        self._samples, self._fixed, self.count = samples, fixed, shape.count
        self.clip = clip
        self.cursors = cursors  # of an iterable dataset
        self.batches: tuple[int, int, bytes] | None = None  # the latest: where, how many, and what
        values = {"count": shape.count, "global_batch": global_batch, "clip": clip}
        values["run.seed"] = samples.seed
        if cursors is None:
            values |= {"shuffle": samples.shuffle, "the dataset's length": shape.dataset_size}
        self.values = {name: str(value) for name, value in values.items()}

    def describe(self) -> dict[str, Any]:
        data = None
        if self.batches is not None and self._fixed:
            start, count, encoded = self.batches
            samples = self._samples
            data = [start, count, samples.micro_batch, samples.seed, samples.shuffle]
            data.append(zlib.crc32(encoded))
        return {"values": self.values, "data": data} | ({"stream": True} if self.cursors else {})

    def check_kind(self, saved: Mapping[str, Any], where: str) -> None:
        kinds = ["a map-style", "an iterable"]
        then, now = kinds["stream" in saved], kinds[self.cursors is not None]
        if then != now:
            raise UsageError(
                f"{where} is of a job with {then} dataset, and this has {now} one. Run the same "
                "job; or `ntp export` those weights, and start from them in another run.dir."
            )

    def differences(self, saved: Mapping[str, Any]) -> Iterator[m.Difference]:
        for name, value in self.values.items():
            if (old := saved.get("values", {}).get(name, value)) != value:
                yield m.Difference(name, old, value, "script")
        if self.cursors is not None:  # a position means nothing in another order
            ours = self.cursors.scripted.settings()
            for name, old in self.cursors.committed.order.settings().items():
                if old != ours[name]:
                    yield m.Difference(name, old, ours[name], "checkpoint")
        if saved.get("data") and self._fixed:
            start, count, micro_batch, seed, shuffle, old = saved["data"]
            same = replace(self._samples, micro_batch=micro_batch, seed=seed, shuffle=shuffle)
            with contextlib.suppress(Exception):  # a step will meet it too, if it matters
                if (new := zlib.crc32(same.load(start, count))) != old:
                    yield m.Difference("the data's checksum", f"{old:08x}", f"{new:08x}", "script")


class Restorer:
    def __init__(
        self,
        config: Config,
        assignment: Assignment,
        channel: Channel,
        holdings: Holdings,
        setup: ScriptSetup,
    ) -> None:
        self._config, self._assignment, self._channel = config, assignment, channel
        self._holdings, self._setup = holdings, setup

    def restore(self, archive: m.Archive, record: m.Record) -> None:
        with contextlib.ExitStack() as held:
            self._restore(archive, record, held)

    def _restore(self, archive: m.Archive, record: m.Record, held: contextlib.ExitStack) -> None:
        assignment, model = self._assignment, self._holdings.model
        if archive.kind == m.SNAPSHOT:
            parts, where = self._open_snapshot(archive, record, held), "The snapshot"
        else:
            parts = Checkpoints(assignment.folder.path).open(archive)
            where = str(Checkpoints(Path(assignment.folder.name)).folder(archive.step))
            if "job" in parts.about:
                self._setup.check_kind(parts.about.get("setup", {}), where)
        wanted = record.layout.holding(model.geometry, assignment.worker)
        script_wins = self._config.resume.settings == "script"
        found = contents.restore(self._holdings, wanted, parts, where, script_wins, archive.step)
        resumes = archive.kind == m.CHECKPOINT and not record.progress.votes
        if resumes and assignment.worker in witnesses(record.layout):
            found += self._setup.differences(parts.about.get("setup", {}))
            rates = json.dumps(self._holdings.optimizer.rates())
            resumed = m.Resumed(
                *assignment.who, archive.step, self._setup.count, tuple(found), rates
            )
            self._channel.send(resumed)

    def _open_snapshot(
        self, archive: m.Archive, record: m.Record, held: contextlib.ExitStack
    ) -> Parts:
        """The nearest copy is read, so that the audit which follows compares independent ones."""
        worker, barred = self._assignment.worker, dict(record.barred)
        own, job = self._assignment.host, self._assignment.job_start.job
        peers = set(record.layout.group_of(worker).workers)
        hosts = [h for h in self._channel.facts.hosts() if h.first not in (own.first, *record.away)]
        hosts.sort(key=lambda host: peers.isdisjoint(host.workers))
        near = sorted(
            own.workers, key=lambda w: (barred.get(w) == m.QUARANTINED, w != worker, w not in peers)
        )
        local = map(LocalPart, snapshots.paths(self._channel.store, near, archive.slot))
        timeout_s = self._config.recovery.host_s
        ucx_address = own.address if self._config.reshard.transport == "ucx" else None
        clients = (remote.PartClient(h, job, archive.slot, timeout_s, ucx_address) for h in hosts)
        far = (part for x in clients for part in held.enter_context(contextlib.closing(x)).parts())
        identity = {"step": archive.step, "generation": archive.generation}
        return Parts(local, identity, far)
