"""Real jobs, with delays of known lengths."""

import json
import math
import os
import signal
import time
from pathlib import Path

import pytest
import torch
from pytest import approx

from ntp.control.service.log_file import LogFile
from ntp.goodput.account import report
from ntp.goodput.folder import hold_folder
from ntp.job.flops import count_flops
from ntp.job.stopwatch import DATA, LOOP, STEP, Stopwatch
from ntp.layout.grid import Grid
from ntp.parallel.model import ShardedModel
from ntp.recipe.llama import Llama, Shape
from tests.support.launching import TIMEOUT_S, inject, launch, shape
from tests.support.logs import Log
from tests.support.tiny import Rows, steps

HANG_S = 3.0


def test_each_delay_lands_under_its_own_cause(monkeypatch, timed):
    """Workers 0 and 3 report the commits, so they feel these delays only as waits."""
    monkeypatch.setattr(os, "fsync", lambda _: None)  # a real disk's delay has no known length
    stall_s = 3.0 if timed else 0.5

    def train(job):
        rows = Rows(lambda index: time.sleep(stall_s * (index == 2 * 2 + 1)))  # in replica 1
        for step in steps(job, rows, count=8, batch=2):
            if step.committed and (job.worker, step.index) == (1, 3):
                time.sleep(stall_s / 2)
            if step.committed and step.index == 4:
                job.evaluate(lambda _: time.sleep(stall_s / 2) or 0.0, rows[:1], micro_batch=1)
                Path(f"goodput-{job.worker}").write_text(str(job.goodput))
            if step.committed and (job.worker, step.index) == (2, 5):
                os.kill(os.getpid(), signal.SIGSTOP)  # with no `fault` event to date it by

    slow_save = {"kind": "slow", "worker": 1, "step": 8, "phase": "save", "delay_s": stall_s}
    timeouts = [f"recovery.hang_timeout_s={HANG_S}", "recovery.heartbeat_s=0.1"]
    quiet = ["recovery.rejoin_after_s=null", "loader.prefetch=0", "snapshot.every=0"]
    settings = [*shape(2, 2), inject(slow_save), *timeouts, *quiet]
    run = launch(train, *settings, processes=True).succeeded(1)
    found = report(run.dir)
    known = {"data": stall_s, "checkpoint": stall_s, "detection": HANG_S}
    for cause, seconds in (known | {"loop": stall_s / 2, "evaluation": stall_s / 2}).items():
        assert found["badput_s"][cause] > seconds / 2, cause  # a busy machine adds to them
        assert not timed or found["badput_s"][cause] == approx(seconds, rel=0.1), cause
    assert not timed or found["badput_s"]["other"] < 0.02 * found["wall_s"]
    (start,), (end,) = run.events("start"), run.events("end")
    assert found["wall_s"] == approx(end["time"] - start["time"], abs=0.01)
    (incident,) = found["incidents"]
    assert incident["cause"] == "worker 2 lost (silent for 3 s)" and incident["lost_steps"] == 0
    assert f"goodput {found['goodput']:.1%}: 8 steps" in run.output

    # The loop saw the log's figure as of step 4, or of the evaluation.
    lines = (run.dir / "events.jsonl").read_text().splitlines(keepends=True)
    cut = next(i for i, line in enumerate(lines) if "evaluation_s" in json.loads(line))
    figures = []
    for count in (cut, cut + 1):
        Path("part").write_text("".join(lines[:count]))
        figures.append(approx(report("part")["goodput"]))
    assert all(float(Path(f"goodput-{worker}").read_text()) in figures for worker in range(4))


@pytest.mark.parametrize("others_s", [0.0, 0.002, 1.0, 5.0])
def test_a_vote_finds_the_longest_hold_up_among_many_workers(others_s):
    def watch(cause, seconds):
        now = [0.0]
        made = Stopwatch(lambda: now[0])
        with made.on(cause):
            now[0] += seconds
        return made

    watches = [watch(DATA, 5.0)] + [watch(DATA if others_s == 5 else LOOP, others_s)] * 1151
    watches[1].hear(list(map(math.fsum, zip(*(x.ballot() for x in watches), strict=True))))
    spent = watches[1].lap(STEP)
    assert (spent["data_s"], spent["loop_s"]) == approx((5, 0), abs=1e-5)


def test_a_long_log_is_taken_in_a_little_at_a_time(capfd):
    log = Log().start().steps(1200).end(code=75, reason="preempted")
    (log.dir / "lock").touch()
    config = {"layout": {"replicas": 2, "tp": 3}}
    with hold_folder(log.dir) as folder:
        file = LogFile(folder, lambda: None, print)

        def settled(event=None, **fields):
            file.write({"event": event, **fields}) if event else file.tick()
            assert file.tasks.drain(TIMEOUT_S)
            return file.goodput

        settled("start", time=log.now + 800, config=config, device="cpu", dir="run")
        assert [settled(), settled(), settled()] == [None, None, approx(1200 / 2004.5)]
        step = {"step": 1200, "skipped": False, "productive_s": 1.0}
        settled("step", time=log.now + 801, tokens=10**30, **step)  # no figure stops the job
        settled("end", time=log.now + 801, exit_code=0, reason="finished")
    assert "goodput 59.8%: 1200 steps and 6,000 tokens in 2005.5 s" in capfd.readouterr().out


def test_the_count_of_flops_against_torchs_own():
    from torch.nn.attention import SDPBackend, sdpa_kernel
    from torch.utils.flop_counter import FlopCounterMode

    model, ids = Llama(Shape(512, 128, 2, 8, 2, 256)), torch.randint(512, (1, 128))
    with FlopCounterMode(display=False) as counter, sdpa_kernel(SDPBackend.MATH):
        model(input_ids=ids, labels=ids).loss.backward()
    token, position = count_flops(ShardedModel(model, None, Grid(1, 2), torch.device("cpu")))
    assert 128 * (token + 128 * position) == approx(counter.get_total_flops(), rel=0.01)


def test_flops_count_the_experts_used_a_tied_head_and_frozen_weights():
    transformers = pytest.importorskip("transformers")

    def flops(frozen=False, **options):
        sizes = {"vocab_size": 64, "hidden_size": 16, "intermediate_size": 32}
        sizes |= {"num_hidden_layers": 1, "num_attention_heads": 4, "num_key_value_heads": 2}
        config = transformers.MixtralConfig(**sizes, num_local_experts=8, **options)
        model = transformers.MixtralForCausalLM(config).requires_grad_(not frozen)
        return count_flops(ShardedModel(model, None, Grid(1, 2), torch.device("cpu")))

    attention, expert, router, norms, head = 16 * 48, 3 * 16 * 32, 8 * 16, 3 * 16, 64 * 16
    weights = attention + 2 * expert + router + norms + head
    assert flops() == flops(tie_word_embeddings=True) == (6 * weights, 12 * 16)
    assert flops(frozen=True, num_experts_per_tok=3)[0] == 4 * (weights + expert)
