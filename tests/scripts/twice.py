"""Two jobs in one script. In an override, `{job}` is first or second, and `{rank}` the task's."""

import os
import sys

import ntp
from tests.scripts.loop import train

if __name__ == "__main__":
    rank = os.environ.get("OMPI_COMM_WORLD_RANK", os.environ.get("SLURM_PROCID", ""))
    for job in ("first", "second"):
        words = (word for word in sys.argv[1:] if not word.startswith("--"))
        ntp.run(train, [word.replace("{rank}", rank).replace("{job}", job) for word in words])
