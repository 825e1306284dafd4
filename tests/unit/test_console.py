"""What the terminal says of power and health."""

from ntp.goodput import words
from ntp.goodput.console import Console


def test_a_boost_event_is_only_a_request():
    boost = {"workers": [1, 2], "requested_speed": 1.18, "requested_ratio": 1.3}
    assert words.request(boost | {"driver": "log"}) == "would ask for +18% speed on 2 workers"
    assert words.request(boost | {"driver": "nvml"}) == "asked for +18% speed on 2 workers"
    over = {"workers": [1], "requested_speed": 1, "requested_ratio": 1, "simulated": True}
    assert words.request(over) == "boost withdrawn (simulated)"


def test_power_stragglers_and_health():
    console = Console()

    def say(kind, **fields):
        return list(console.lines({"event": kind, "time": 0, **fields}))

    def power(*limits):
        return say("power", workers=[1, 2], usual_w=[500, 500], limit_w=limits, simulated=False)

    assert power(500, 500) == []
    assert power(650, 500) == ["1 worker boosted from 500 to 650 W"]
    assert power(640, 500) == []
    assert power(500, 500) == ["1 worker back at the usual power limit"]
    assert say("straggler", worker=3, speed=0.7) == ["worker 3 runs at 70% of its peers' speed"]
    assert say("straggler", worker=3, speed=1) == ["worker 3 has caught up"]
    health = say("health", worker=3, reading="xid_79", detail="Xid 79", verdict="evict")
    assert health == ["the GPU of worker 3: Xid 79 (evict)"]
