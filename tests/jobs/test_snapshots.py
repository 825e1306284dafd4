"""The way from the device into shared memory, and what it may cost."""

import os
import tempfile
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from ntp.config.loading import resolve
from ntp.control.protocol import messages as m
from ntp.control.service.assignment import Host
from ntp.control.tuning.saving_overhead import SavingOverhead
from ntp.job import saving
from ntp.state.storage import mapping, remote
from ntp.state.storage.parts import LocalPart, Parts, StoredPiece, UnreadableError, map_part
from tests.support import nccl_rules, strict_device
from tests.support.launching import inject, launch, restores, saved_steps, shape, wait_until
from tests.support.nccl_rules import STRICT
from tests.support.parity import Case, llama, tokens

PAGE = 4096


def small_extents():
    nccl_rules.install()
    mapping.EXTENT_BYTES, mapping.TAIL_BYTES = 2 * PAGE, 256


def pieces_of(rows, device="cpu"):
    """Of lengths that align with nothing."""
    values = torch.arange(rows * 101.0).view(rows, 101)
    return [
        StoredPiece("bytes", torch.arange(13, dtype=torch.uint8)),
        StoredPiece("half", values.t().bfloat16().to(device)),
        StoredPiece("none", torch.zeros(0, 3).to(device)),
        StoredPiece("one", torch.tensor(7.0).to(device)),
        StoredPiece("rows", values.to(device), 0, [(0, rows)]),
    ]


def test_a_buffer_grows_and_shrinks_and_registers_only_what_is_new():
    def train(job):
        with tempfile.TemporaryFile(dir="/dev/shm") as file:
            buffer, before = mapping.Mapping(file.fileno(), job.device), {}
            for step, rows in enumerate((70, 70, 80, 70, 400, 1)):
                pieces = pieces_of(rows, job.device)
                strict_device.reads.clear()
                map_part(buffer, pieces, {"step": step, "text": "x" * 8 * step})
                now, status = dict(strict_device.registered), os.fstat(file.fileno())
                assert 0 <= status.st_size - sum(now.values()) < 512 + PAGE
                assert status.st_blocks * 512 < status.st_size + PAGE, "memory was not given back"
                assert step != 1 or now == before
                assert step != 2 or now.items() > before.items()
                assert step != 2 or len(strict_device.reads) <= 3, "the tail, and the checksums"
                before = now
                parts = Parts([LocalPart(Path(f"/proc/self/fd/{file.fileno()}"))], {"step": step})
                for piece in pieces_of(rows):
                    assert torch.equal(parts.whole(piece.key), piece.values)

    launch(train, *shape(1, 1), *STRICT, setup=small_extents).succeeded()


def test_a_damaged_piece_is_read_from_another_copy_here_or_on_another_host():
    pieces, paths = pieces_of(5), [Path("damaged"), Path("sound")]
    for path in paths:
        with path.open("w+b") as file:
            map_part(mapping.Mapping(file.fileno(), torch.device("cpu")), pieces, {})
    data = bytearray(paths[0].read_bytes())
    data[data.index(pieces[-1].values.numpy().tobytes()) + 500] ^= 1
    paths[0].write_bytes(data)
    host = Host(0, 2, "127.0.0.1", remote.serve_parts("127.0.0.1", "job", lambda slot: paths))

    for parts in (list(map(LocalPart, paths)), remote.PartClient(host, "job", 0, 60).parts()):
        into = torch.zeros(2, 101)
        Parts(parts, {}).read("rows", into, 0, [(1, 2)])
        assert torch.equal(into, pieces[-1].values[1:3])
        with pytest.raises(UnreadableError, match=r"fails its checksum|no sound copy"):
            Parts(parts[:1], {}).read("rows", into, 0, [(1, 2)])


def test_copies_that_the_device_garbles_are_never_used():
    def garble():
        small_extents()
        fill = mapping.Mapping.fill

        def garbled(self, start, tensors):
            copies, sums = fill(self, start, tensors)
            if Path("garble").exists():
                copies[0][0] ^= 1
            return copies, sums

        mapping.Mapping.fill = garbled

    def garble_from_step_2(job, step):
        if step.index == 1:
            Path("garble").touch()

    settings = [*shape(1, 2), *STRICT, "checkpoint.every=1", inject((1, 2, "commit"))]
    case = Case(steps=3, after_step=garble_from_step_2)
    case.compare(run := case.run(*settings, setup=garble))
    assert run.code == 1, "its last checkpoint is missing"
    assert restores(run) == [("snapshot", 2), ("snapshot", 1)]
    assert "garbled on its way from the device" in run.output
    assert saved_steps() == ["step-00000001"]


def test_memory_that_cannot_be_registered_is_slow_and_right():
    def refuse():
        small_extents()
        torch.strict.runtime.cudaHostRegister = lambda *arguments: 2

    settings = [*shape(1, 2), *STRICT, inject((1, 0, "commit"))]
    run = Case(steps=1).check(*settings, faults=1, setup=refuse)
    assert restores(run) == [("snapshot", 0)] and "cannot register its memory" in run.output


def test_a_buffer_that_changes_under_the_copy_is_saved_as_it_was():
    def train(job):
        model = llama()()
        model.register_buffer("passes", torch.zeros(1))
        model = job.parallelize(model)
        optimizer = torch.optim.SGD(model.parameters())
        for step in job.steps(tokens(), optimizer, count=1, global_batch=2, micro_batch=2):
            with step:
                model.passes += 1
                Path("changed").touch()
                step.backward(model(**step.batches[0]).loss)

    def copy_late():
        def late(buffer, pieces, about):
            wait_until(lambda: about["generation"] < 0 or Path("changed").exists(), "the pass")
            assert next(piece.values for piece in pieces if piece.key == "passes") == about["step"]
            map_part(buffer, pieces, about)

        saving.map_part = late

    launch(train, *shape(1, 1), setup=copy_late).succeeded()


def warnings_of(snapshot_s, checkpoint_s, snapshot_every=1, checkpoint_every=0):
    """Steps of 1 s. The first save into each buffer takes 30 s more."""
    settings = [f"snapshot.every={snapshot_every}", f"checkpoint.every={checkpoint_every}"]
    overhead, found = SavingOverhead(resolve(["layout.replicas=1", *settings])), []
    blank = m.StepResult(0, 0, 0, (1,), 0, 0, 0, 0, False, 1, 0, productive_s=1)
    for step in range(2000):
        taken = step - step % snapshot_every
        wait_s = (taken == step) * (snapshot_s + 30 * (step < 2 * snapshot_every))
        if checkpoint_every and step and step % checkpoint_every == 0:
            wait_s += checkpoint_s + 30 * (step == checkpoint_every)
        result = replace(blank, step=step, checkpoint_s=wait_s)
        for witness in (0, 1):
            message = m.Committed(witness, 0, result, m.Archive(m.SNAPSHOT, taken, 0))
            found.append(overhead.hear(message))
    return list(filter(None, found))


def test_costly_saving_is_warned_of_once_with_the_least_interval_that_will_do():
    assert warnings_of(0.05, 0) == []
    assert warnings_of(0.3, 0) == [
        "saving takes 23.1% of the steps' time. snapshot.every=6 would keep it under 5%"
    ]
    assert warnings_of(0.3, 0, 6) == [] != warnings_of(0.3, 0, 5)
    (warning,) = warnings_of(0.01, 4, 1, 50)
    assert "time. checkpoint.every=94 would" in warning
    assert warnings_of(0.01, 4, 1, 94) == []
    (warning,) = warnings_of(0.04, 4, 1, 100)
    assert "snapshot.every=2 and checkpoint.every=152" in warning
