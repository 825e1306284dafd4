import sys

import torch
from datasets import load_from_disk
from transformers import AutoModelForCausalLM

import ntp

NAME, DATA, OUT, STEPS = sys.argv[1], sys.argv[2], sys.argv[3], 8
dataset = load_from_disk(DATA).with_format("torch")


def train(job):
    model = job.parallelize(AutoModelForCausalLM.from_pretrained(NAME).train())
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)
    for step in job.steps(dataset, optimizer, scheduler=scheduler, count=STEPS, clip=1.0,
                          global_batch=8, micro_batch=4, shuffle=False):  # fmt: skip
        with step:
            for batch in step.batches:
                step.backward(model(**batch).loss)
    if weights := job.full_state_dict():
        model.save_pretrained(OUT, state_dict=weights)


ntp.run(train, sys.argv[4:])
