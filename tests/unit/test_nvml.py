"""Readings, verdicts and power limits, through the real bindings and a fake library."""

import ast
import ctypes
import json
import os
import re
import sys
from pathlib import Path

import pynvml
import pytest
import torch

from ntp.cli.main import main
from ntp.config.loading import resolve
from ntp.config.verdicts import verdict_for
from ntp.errors import UsageError
from ntp.hardware import health, nvml
from ntp.hardware.health import Health, Sample, sample
from ntp.hardware.identity import bind, identify, nvml_gpus
from ntp.hardware.limits import state_dir
from ntp.hardware.supply import Supply
from tests.support.launching import ROOT, alive, descendants, kill_family, start, wait_until

CPU = torch.device("cpu")


def test_calls_constants_and_structs_are_the_bindings(make_gpus):
    sources = [path.read_text() for path in (ROOT / "ntp").glob("[hlc]*/*.py")]
    calls = [
        (f"nvmlDevice{'Get' * (node.func.attr == 'read')}{node.args[0].value}", len(node.args))
        for source in sources
        if "nvml" in source
        for node in ast.walk(ast.parse(source))
        if isinstance(node, ast.Call)
        and getattr(node.func, "attr", "") in ("read", "call")
        and re.fullmatch("[A-Z].*", str(getattr(node.args[0], "value", "")) if node.args else "")
    ]
    assert len(calls) > 30
    for name, count in calls:
        function = getattr(pynvml, name)
        code = getattr(function, "__wrapped__", function).__code__
        assert code.co_argcount - len(function.__defaults__ or ()) <= count <= code.co_argcount, (
            name
        )
    structs = ("FieldValue", "Temperature_v1", "MarginTemperature_v1", "GpuFabricInfo_v2")
    structs = [
        getattr(pynvml, f"c_nvml{name}_t") for name in (*structs, "EventData", "Utilization")
    ]
    sizes = (ctypes.c_uint * 7).in_dll(pynvml.nvmlLib, "fake_sizes")
    assert list(sizes) == list(map(ctypes.sizeof, (*structs, pynvml.nvmlPciInfo_t)))
    assert health._RECOVERY_FIELD == pynvml.NVML_FI_DEV_GET_GPU_RECOVERY_ACTION
    assert pynvml.nvmlClocksEventReasonSwThermalSlowdown == health.THERMAL_SLOWDOWN
    assert pynvml.nvmlEventTypeXidCriticalError == nvml._XID
    assert nvml._FIELD_MEMBERS[pynvml.NVML_VALUE_TYPE_UNSIGNED_INT] == "uiVal"
    assert set(nvml._FIELD_MEMBERS) <= {name for name, _ in pynvml.c_nvmlValue_t._fields_}


@pytest.mark.parametrize(
    ("change", "reading", "polls"),
    [
        ({"uncorrected": 4}, "ecc_uncorrected", 1),
        ({"remap_pending": 1}, "row_remap_pending", 1),
        ({"remap_failed": 1}, "row_remap_failed", 1),
        ({"recovery": 1}, "recovery_reset", 1),
        ({"recovery": 4}, "recovery_drain", 1),
        ({"margin": -1}, "hot", 5),
        ({"margin": None, "slowdown": 89, "degrees": 90}, "hot", 5),
        ({"reasons": 0x48}, "hardware_slowdown", 5),
        ({"reasons": 0x24}, "thermal_slowdown", 5),
        ({"nvlinks": 17}, "nvlink_down", 5),
        ({"pcie_lanes": 4}, "pcie_degraded", 5),
        ({"all": "!15"}, "unreachable", 5),
        ({"all": "!999"}, "unreachable", 5),
        ({"pcie_gen": 1, "pcie_lanes": 8, "busy": 0}, None, 0),
        ({"reasons": 0x617, "other_errors": 900}, None, 0),
        ({"uncorrected": 0}, None, 0),  # the driver was reloaded
        *(({"all": f"!{code}"}, None, 0) for code in (3, 4, 13, 25, 26)),
    ],
    ids=str,
)
def test_what_counts_as_wrong_and_how_soon(make_gpus, change, reading, polls):
    (fake,) = make_gpus(1, uncorrected=3, pcie_lanes=8)
    (gpu,), judge = nvml.open_gpus(5), Health()
    assert judge.findings(sample(gpu)) == {}, "what it began with is no fault"
    fake.set(**change)
    found = [list(judge.findings(sample(gpu))) for _ in range(polls or 6)]
    assert found[-1] == [reading] * bool(reading) and not any(found[:-1])


def test_a_blocked_call_ends_at_its_deadline_and_starts_no_more_threads(make_gpus):
    blocked, _ = make_gpus(2)
    first, second = nvml.open_gpus(0.5)
    blocked.set(all="block")
    errors = []
    first.on_read_error = lambda name, error: errors.append(str(error))
    assert sample(first) == Sample()
    assert errors[0] == "no answer in 0.5 s" and set(errors[1:]) == {
        "an earlier call has not returned"
    }
    assert sample(second).margin_c == 58
    blocked.set(all=None)
    wait_until(lambda: sample(first).margin_c == 58, "the call to return")


def test_the_table_can_be_overridden():
    table = resolve(["health.verdicts.xid_13=evict", "+health.verdicts.hot=drain"]).health.verdicts
    verdicts = [
        verdict_for(name, table) for name in ("xid_13", "hot", "xid_79", "xid_43", "xid_999")
    ]
    assert verdicts == ["evict", "drain", "evict", "ignore", "warn"]
    assert verdict_for("xid_109", {}) == "evict"
    for bad, words in (("warm=drain", "no reading warm"), ("hot=kill", "one of ignore")):
        with pytest.raises(UsageError, match=words):
            resolve([f"health.verdicts.{bad}"])


@pytest.mark.parametrize(
    ("visible", "indices"),
    [
        ("3,1", [3, 1]),
        ("GPU-00000003, GPU-00000001", [2, 0]),
        ("1,9,2", [1]),
        ("", []),
        ("GPU-0", []),
    ],
)
def test_workers_find_their_own_cards(make_gpus, monkeypatch, visible, indices):
    fakes = make_gpus(4)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    found = [identify(nvml_gpus(5), CPU, worker) for worker in range(4)]
    assert [x.uuid for x in found if x] == [fakes[index].uuid for index in indices]


def test_cudas_own_order_wins_and_domains_follow_nvlink_or_the_fabric(make_gpus, monkeypatch):
    fakes = make_gpus(5)
    for fake, group in zip(fakes, (0, 1, 0, 1, None), strict=True):
        fake.set(nvlink_group=group)

    def domains():
        return [identify(nvml_gpus(5), CPU, worker).domain for worker in range(5)]

    assert domains() == [fakes[0].uuid, fakes[1].uuid] * 2 + [""], "a cluster id of 0 joins nothing"
    for fake, clique in zip(fakes, (2, 2, 2, 32766, 32766), strict=True):
        fake.set(cluster=9, clique=clique)
    assert [domain[-4:] for domain in domains()] == ["09/2"] * 3 + ["2766"] * 2
    properties = type("Properties", (), {"uuid": fakes[3].uuid.removeprefix("GPU-")})
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: properties)
    assert identify(nvml_gpus(5), torch.device("cuda", 0), 0).uuid == fakes[3].uuid
    fakes[0].set(mig=1)
    with pytest.raises(UsageError, match="MIG"):
        identify(nvml_gpus(5), CPU, 0)


def test_binding_keeps_to_the_cpus_that_are_allowed():
    allowed = os.sched_getaffinity(0)
    if (pid := os.fork()) == 0:
        bind([4000])
        unchanged = os.sched_getaffinity(0) == allowed
        bind([max(allowed), 4000])
        os._exit(not (unchanged and os.sched_getaffinity(0) == {max(allowed)}))
    assert os.waitpid(pid, 0)[1] == 0


class Boosted:
    def __init__(self, *settings, driver="nvml"):
        self.said = []
        config = resolve([f"power.driver={driver}", *settings])
        self.supply = Supply(nvml.open_gpus(5)[0], config, self.said.append)
        self.ask(1)

    def ask(self, ratio, speed=1.1, **readings):
        self.supply.follow(ratio, speed, Sample(**readings))
        return self.supply.usual_w, self.supply.limit_w


@pytest.mark.parametrize(
    ("readings", "settings", "limits", "words"),
    [
        ({"limit_mw": 500_000}, [], (500, 600), None),
        ({"limit_mw": 650_000}, ["power.cap_w=690"], (650, 700), None),
        ({}, ["power.cap_w=500"], (500, 600), None),
        ({}, [], (700, 700), "no headroom: it runs at its maximum"),
        ({"site_cap_mw": 500_000}, ["power.cap_w=550"], (500, 500), "no headroom: an outside cap"),
        ({"limit_mw": 500_000, "may_set": "!4"}, [], (500, 500), "Insufficient Permissions"),
        ({"may_set": "!4"}, ["power.cap_w=500"], (700, 700), "Insufficient Permissions"),
        ({"most_mw": None}, [], (None, None), None),
    ],
    ids=str,
)
def test_only_what_is_read_back_is_claimed(make_gpus, readings, settings, limits, words):
    (fake,) = make_gpus(1, **readings)
    found_w, job = fake.limit_w, Boosted(*settings)
    assert job.ask(1.2) == limits
    assert words in job.said[0] if words else not job.said
    job.supply.restore()
    assert fake.limit_w == found_w and not list(state_dir(None).glob("*.json"))


def test_heat_withdraws_a_boost_until_the_gpu_is_well_cooler_and_clocks_follow(make_gpus):
    (fake,) = make_gpus(1, limit_mw=500_000)
    job = Boosted("power.locked_mhz=1500")
    limits = [job.ask(1.2, margin_c=margin)[1] for margin in (20, 4, 6, 9, 10)]
    assert limits == [600, 500, 500, 500, 600]
    assert job.ask(1.2, reasons=0x20)[1] == 500
    job.ask(1.3, speed=2)
    job.ask(1)
    assert fake.calls("mhz") == [1650, 1500, 1650, 1500, 1980, 1500]


def test_a_command_takes_the_requests(make_gpus):
    (fake,) = make_gpus(1, limit_mw=500_000, may_set="!4")
    Path("set limit").write_text(f'echo "$@" >> asked; printf %s000 $2 > {fake.folder}/limit_mw')
    job = Boosted("power.command=sh 'set limit'", driver="command")
    assert [job.ask(1.2), job.ask(1)] == [(500, 600), (500, 500)]
    Path("set limit").write_text("echo not today >&2; exit 3")
    assert job.ask(1.2) == (500, 500) and "code 3: not today" in job.said[0]
    assert Path("asked").read_text() == f"{fake.uuid} 600\n{fake.uuid} 500\n" and not fake.calls()


OWNER = """
import time
from ntp.hardware import limits, nvml
for gpu in nvml.open_gpus(5):
    owner = limits.Limits(gpu, limits.state_dir(None), None, 5)
    owner.set(600_000)
    vars(limits).setdefault("kept", []).append(owner)
time.sleep(100)
"""


def test_limits_that_outlived_their_guardians_come_back(make_gpus, capsys):
    """As after a crash of the host's software: at the next start, or by the command."""
    fakes = make_gpus(4, limit_mw=500_000)
    owner = start("-c", OWNER, python=sys.executable)
    wait_until(lambda: fakes[3].limit_w == 600, "the boost")
    with pytest.raises(SystemExit):
        main(["power", "restore"])
    assert capsys.readouterr().out.count("a running job") == 4
    guardians = descendants(owner.pid)
    kill_family(owner.pid)
    owner.communicate()
    wait_until(lambda: not any(map(alive, guardians)), "the guardians to go")
    assert Boosted().supply.usual_w == fakes[0].limit_w == 500
    fakes[2].set(limit_mw=450_000)
    note = state_dir(None) / f"{fakes[3].uuid}.json"
    note.write_text(json.dumps({**json.loads(note.read_text()), "format": 2}))
    with pytest.raises(SystemExit):
        main(["power", "restore", "--json"])
    restored, changed, newer = json.loads(capsys.readouterr().out).values()
    assert restored == "restored to 500 W" and "someone else" in changed and "format 2" in newer
    assert [fake.limit_w for fake in fakes] == [500, 500, 450, 600]


def test_failures_are_tried_again_and_other_hands_are_respected(make_gpus, monkeypatch):
    (fake,) = make_gpus(1)
    monkeypatch.setattr("ntp.hardware.supply._LONGEST_RETRY_S", 0)
    job = Boosted("power.cap_w=500", "power.locked_mhz=1500", "power.state_dir=notes")
    assert job.ask(8 / 7) == (500, 571)
    fake.set(may_set="!999")
    assert job.ask(1) == (500, 571)
    fake.set(may_set=1)
    assert job.ask(1) == (500, 500)
    fake.set(limit_mw=700_000)  # a reset
    assert [job.ask(1), job.ask(1.2)] == [(500, 500), (500, 600)]
    fake.set(limit_mw=400_000)  # the site
    assert job.ask(1.2) == (400, 400) and fake.calls("mhz")[-1] == 1500
    assert state_dir("notes").is_absolute() and not list(Path("notes").glob("*.json"))


def test_a_limit_that_the_command_rounds_comes_back(make_gpus):
    (fake,) = make_gpus(1, limit_mw=500_000)
    Path("set").write_text(f"printf %s000 $(($2 / 25 * 25)) > {fake.folder}/limit_mw")
    job = Boosted("power.command=sh set", driver="command")
    assert job.ask(8 / 7) == (500, 550)
    os.chdir("/")
    assert job.ask(1) == (500, 500)
