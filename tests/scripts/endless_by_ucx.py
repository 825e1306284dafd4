"""The endless job, which notes how UCX moves its messages."""

import sys

import ntp
from tests.scripts.endless import train
from tests.support import ucx

if __name__ == "__main__":
    ucx.watch()
    ntp.run(train, [*ucx.UCX, *sys.argv[1:]])
