"""Bad bytes are an error that names the file, unless they are in a part that ntp skips."""

from pathlib import Path

import numpy as np
import pytest

from ntp.config import hub
from ntp.errors import UsageError
from ntp.hardware.topology import read_matrix
from ntp.outages.sources import Outage
from ntp.outages.traces import read_trace
from ntp.recipe.text import passages

MATRIX = "\tGPU0\tmlx5_0\tCPU Affinity\nGPU0\t X \tPXB\t0-7\n"
TABLE = "start_s,duration_s,worker,why\n1,2,3,{}\n"
COMMIT = "a" * 40
WIDE = ["utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be"]


def saved(data, name="file"):
    Path(name).write_bytes(data)
    return Path(name)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", *WIDE, "cp1252"])
def test_every_reader_of_small_files_takes_the_same_encodings(encoding):
    assert read_trace(saved(TABLE.format("Lüfter").encode(encoding))).outages[0].workers == (3,)
    assert read_matrix(saved(f"rené$ topo\n{MATRIX}".encode(encoding))).gpus[0].cpus == "0-7"
    saved(f"a/b {COMMIT}\r\n".encode(encoding), hub.FILE_NAME)
    assert hub.recorded("a/b", Path()) == COMMIT


@pytest.mark.parametrize(("why", "encoding"), [("故障、ノード", "shift_jis"), ("узел", "cp1251")])
def test_remarks_in_any_encoding_are_skipped(why, encoding):
    assert read_trace(saved(TABLE.format(why).encode(encoding))).outages == (Outage(1, 2, (3,)),)


def test_nodes_that_differ_in_one_accent_stay_apart():
    trace = read_trace(saved("start_s,duration_s,node\n1,2,né\n1,2,nè\n".encode("cp1252")))
    assert len({outage.node for outage in trace.outages}) == 2


@pytest.mark.parametrize(
    ("read", "data"),
    [
        (read_trace, TABLE.encode().replace(b"1,", b"1\xff,")),
        (read_trace, TABLE.encode("utf-16")[:-1]),
        (read_matrix, MATRIX.encode().replace(b"mlx", b"\xfflx")),
        (read_matrix, MATRIX.encode().replace(b"0-7", b"0\x967")),
        (read_matrix, MATRIX.encode("utf-16")[:-1]),
        (lambda _: hub.recorded("a/b", Path()), f"a/\xff {COMMIT}\n".encode("latin-1")),
    ],
    ids=range(6),
)
def test_bad_bytes_in_what_is_used_name_the_file(read, data):
    with pytest.raises(UsageError, match=hub.FILE_NAME):
        read(saved(data, hub.FILE_NAME))


@pytest.mark.parametrize("dtype", ["uint16", "int32"])
def test_token_ids_under_another_name_are_not_taken_for_wide_text(dtype):
    path = saved(np.arange(65, 91, dtype=dtype).tobytes(), "tokens.dat")
    with pytest.raises(UsageError, match=r"tokens\.dat, line 1: .*\.bin"):
        list(passages(path, "text", lambda _: None))
