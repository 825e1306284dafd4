#!/usr/bin/env bash
# Two replicas of degree 8 on the CPU. Worker 11 is killed at step 30 and returns a little later.
# The last lines compare the weights with those of one plain process. Arguments are overrides:
# `layout.stages=2 layout.tp=4 train.micro_batch=1` makes two stages of the same workers.
exec "${PYTHON:-python3}" -m ntp train \
    layout.replicas=2 layout.tp=8 run.device=cpu \
    model.dtype=float64 train.steps=120 train.verify=true \
    'faults.inject=[{kind: kill, worker: 11, step: 30, phase: backward}]' \
    recovery.rejoin_after_s=6 "$@"
