"""Sources of faults: traces in three formats, a rate, and their place in a job."""

import json
import statistics
from pathlib import Path

import pytest

from ntp.config.gpus import GPUS, gpu_named
from ntp.errors import UsageError
from ntp.outages.sources import DAY_S, Outage, Trace, at_rate, compress, merged, place, window
from ntp.outages.traces import read_trace

PUBLIC = Path(__file__).parents[3] / "shared/data/traces"
public = pytest.mark.skipif(not PUBLIC.exists(), reason="the public traces are absent")
EXPECTED = (Outage(1.5, 20, (11,)), Outage(1200, None, (2, 3, 4)))


@pytest.fixture
def read(tmp_path):
    def read(text, encoding="utf-8"):
        (tmp_path / "trace").write_bytes(text.encode(encoding))
        return read_trace(tmp_path / "trace")

    return read


def event(node, day, kind, cause="Fan"):
    fault = {"Class": cause}
    return {"node_id": node, "event_time": day, "event_type": f"fault_{kind}", "fault_type": fault}


def mean_down(outages, span_s):
    return sum(len(o.workers) * (min(o.end_s, span_s) - o.start_s) for o in outages) / span_s


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize(
    "text",
    [
        "start_s,duration_s,worker\n1.5,20,11\n1200,,2-4",
        "sep=;\r\nWorker;Start (s);Duration (s);why\r\n\r\n11;1,5;20;é\r\n;;;\r\n2 3 4;1.200;;\r\n",
        'Faults, May\n\n"start","end","workers",\n"1,200.0",never,"2,3, 4",\n1.5,21.5,11.0,\n',
        "duration_ms\tstart_min\tworker\r20000\t0.025\t11\r\t2e1\t2 - 4\r",
        'worker, start_s, duration_s\n# a remark\n11, "1,5", 20\n2;3;4, 1200\n',
    ],
)
def test_a_table_reads_alike_however_it_was_saved(read, text, encoding):
    assert read(text, encoding) == Trace("csv", EXPECTED, 1200)


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("", "none of the known formats"),
        ("start_s,worker\n1,2", "no column for duration or end"),
        ("start_weeks,duration,worker\n1,2,3", "a unit of"),
        ("start,start_h,duration,worker\n", "two columns for start"),
        ("start,duration,worker\n\n1,5,20,3", "line 3 has more cells"),
        ("start;duration;worker\n1,234;5;3", "line 2: '1,234' could have a decimal"),
        ("start;duration;worker\n1,5;5;3\n2.5;1;1", "line 3: '2.5' is not a number"),
        ("start,duration,worker\n-1,5,3", "line 2: '-1' is not a number"),
        ("start,duration,worker\n#VALUE!,5,3", "line 2: '#VALUE!' is not a number"),
        ("start,duration,worker\n1e999,5,3", "too large"),
        ("start,end,worker\n9,5,3", "ends before it starts"),
        ("start,duration,worker\n1,5,", "names no worker"),
        ("start,duration,worker\n1,5,03-Apr", "does not name workers"),
        ("start,duration,worker\n1,5,0-999999999", "workers are named"),
        ("0,add,a\n5,remove,b", "line 2: b is not in the fleet"),
        ("0,add,a\n5,drop,a", "line 2 is not milliseconds"),
        ('[{"node_id": "a"}]', "event 1 needs"),
        ('{"Hardware Failure": {}}', "a list of events"),
        pytest.param("[" * 100_000, "not valid JSON", id="nested"),
        ("PK\x03\x04", "Save it as CSV"),
    ],
)
def test_a_bad_trace_is_refused_by_name(read, text, complaint):
    with pytest.raises(UsageError, match=f"Cannot read the trace .*{complaint}"):
        read(text)


def test_infinitehbd_with_overlaps_instants_and_open_ends(read):
    events = [
        *(event("a", 1, "start", "GPU"), event("a", 2, "start"), event("a", 3, "end")),
        *(event("a", 5, "end", "GPU"), event("b", 4, "end"), event("b", 4, "start")),
        *(event("c", 6, "start"), event("d", 2, "end")),
    ]
    trace = read(json.dumps(events), "utf-8-sig")
    assert (trace.format, trace.fleet, trace.span_s) == ("infinitehbd", 400, 6 * DAY_S)
    assert compress(trace.outages, DAY_S) == [
        *(Outage(0, 2, (), "d"), Outage(1, 4, (), "a", True), Outage(2, 1, (), "a")),
        *(Outage(4, 0, (), "b"), Outage(6, None, (), "c")),
    ]

    def shapes(**options):
        placed = compress(place(trace, 3200, 8, **options), DAY_S)
        return [(o.start_s, o.duration_s, len(o.workers)) for o in placed]

    assert shapes() == [(0, 2, 8), (1, 4, 1), (2, 1, 7), (4, 0, 8), (6, None, 8)]
    assert shapes(whole_nodes=True) == [(0, 2, 8), (1, 4, 8), (4, 0, 8), (6, None, 8)]


def test_bamboos_new_names_take_vacant_places(read):
    lines = ["0,add,a", "1000,add,b", "3000,remove,a", "4000,add,c", "6000,add,d", "9000,remove,b"]
    outages = (Outage(0, 5, (), "2"), Outage(2, 1, (), "0"), Outage(8, None, (), "1"))
    assert read("\r\n".join(lines)) == Trace("bamboo", outages, 8, 3)


def test_a_tables_nodes_keep_their_numbers(read):
    head = "start,duration,node\n"
    assert place(read(head + "1,2,1"), 8, 4) == [Outage(1, 2, (4, 5, 6, 7))]
    named = place(read(head + "1,2,n10\n2,2,n9"), 4, 2)
    assert named == [Outage(1, 2, (2, 3)), Outage(2, 2, (0, 1))]
    with pytest.raises(UsageError, match="nodes 0 to 1"):
        place(read(head + "1,2,2"), 8, 4)
    with pytest.raises(UsageError, match="names worker 11"):
        place(Trace("csv", EXPECTED, 1200), 8, 4)


def test_a_job_of_any_size_is_down_as_much_as_the_fleet_was():
    trace = Trace("bamboo", (Outage(10, 60, (), "0"), Outage(80, None, (), "1")), 100, 4)
    large = place(trace, 80, 2, seed=1)
    assert mean_down(large, 100) / 80 == pytest.approx(0.2)
    assert len({outage.start_s for outage in large}) > 20
    assert large == place(trace, 80, 2, seed=1) != place(trace, 80, 2, seed=2)
    small = [mean_down(place(trace, 2, 2, seed=seed), 100) / 2 for seed in range(400)]
    assert statistics.fmean(small) == pytest.approx(0.2, abs=0.04)


def test_a_rate_is_seeded_and_spares_those_already_down():
    outages = at_rate(1000, 100 * DAY_S, 0.1, [(0.5, 20 * DAY_S), (0.5, 0.0)], seed=3)
    assert outages == merged(outages)
    assert outages != at_rate(1000, 100 * DAY_S, 0.1, [(0.5, 20 * DAY_S), (0.5, 0.0)], seed=4)
    # Up for 10 days on average, and down for as long.
    late = window(outages, 50 * DAY_S, 50 * DAY_S)
    assert mean_down(late, 50 * DAY_S) == pytest.approx(500, rel=0.05)
    for_good = at_rate(6, DAY_S, 100, [(1, None)], together=4)
    assert sorted(o.workers for o in for_good) == [(0, 1, 2, 3), (4, 5)]
    assert at_rate(8, DAY_S, 0) == []
    with pytest.raises(UsageError, match="Change the rate"):
        at_rate(8, DAY_S, 1e9)


def test_windows_and_compression():
    assert window(EXPECTED, 10, 100) == [Outage(0, 11.5, (11,))]
    assert window(EXPECTED, 2000, 100) == [Outage(0, None, (2, 3, 4))]
    assert compress(EXPECTED, 10) == [Outage(0.15, 2, (11,)), Outage(120, None, (2, 3, 4))]


@public
def test_the_public_traces():
    trace = read_trace(PUBLIC / "infinitehbd/fault_trace.json")
    assert (len(trace.outages), round(trace.span_s / DAY_S)) == (584, 349)
    assert sum(o.one_gpu for o in trace.outages) == 158
    assert sum(o.duration_s == 0 for o in trace.outages) == 14
    nodes = place(trace, 400, 1)
    assert sum(len(o.workers) for o in nodes) == 582
    assert mean_down(nodes, trace.span_s) == pytest.approx(9.3, abs=0.1)
    spot = read_trace(PUBLIC / "bamboo/p3-trace.csv")
    assert (spot.fleet, len(spot.outages), spot.outages[0].start_s) == (32, 167, 540)


def test_a_drivers_name_gives_the_gpu_type():
    names = {
        "NVIDIA H100 80GB HBM3": "h100",
        "NVIDIA A100-SXM4-40GB": "a100-40gb",
        "NVIDIA A100-SXM4-80GB": "a100",
        "NVIDIA GB200": "gb200",
        "NVIDIA B200": "b200",
    }
    assert [gpu_named(name) for name in names] == [GPUS[short] for short in names.values()]
    for name in (
        "NVIDIA H100 PCIe",
        "NVIDIA H100 NVL",
        "NVIDIA GH200 480GB",
        "NVIDIA RTX A1000",
        None,
    ):
        assert gpu_named(name) is None


def test_a_range_of_nodes_and_workers_numbered_within_nodes(read):
    trace = read("start,duration,node\n1,2,0-2\n5,1,3.0\n")
    assert [outage.workers for outage in place(trace, 8, 2)] == [(0, 1, 2, 3, 4, 5), (6, 7)]
    with pytest.raises(UsageError, match="line 3: worker 3 was in another node"):
        read("start,duration,node,worker\n1,2,0,3\n1,2,1,3\n")
