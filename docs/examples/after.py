import sys

import torch
from datasets import load_from_disk
from transformers import AutoModelForCausalLM, default_data_collator

import ntp

NAME, DATA, OUT, STEPS = sys.argv[1], sys.argv[2], sys.argv[3], 8
dataset = load_from_disk(DATA)


def train(job):
    model = job.parallelize(AutoModelForCausalLM.from_pretrained(NAME).train())
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)
    for step in job.steps(dataset, optimizer, scheduler=scheduler, count=STEPS, global_batch=8, micro_batch=4, clip=1.0, shuffle=False, collate=default_data_collator):
        with step:
            for batch in step.batches: step.backward(model(**batch).loss)
        if step.committed and job.is_leader: print(step.index, step.loss)
    if weights := job.full_state_dict(): model.save_pretrained(OUT, state_dict=weights)


ntp.run(train, sys.argv[4:])
