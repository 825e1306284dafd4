"""The `ntp` command, with the strict device and the stand-in for NCCL."""

from ntp.cli.main import main
from tests.support import nccl_rules

if __name__ == "__main__":
    nccl_rules.install(threads=True)
    main()
