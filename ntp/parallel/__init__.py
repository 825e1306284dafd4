"""Plans, sharded layers and loss, and gradient sync."""

import torch

from ntp.config.versions import refuse_older

refuse_older(torch)  # here, since every job imports this package before it starts a worker
