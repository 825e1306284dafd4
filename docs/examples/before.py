import sys

import torch
from datasets import load_from_disk
from transformers import AutoModelForCausalLM

NAME, DATA, OUT, STEPS = sys.argv[1], sys.argv[2], sys.argv[3], 8
dataset = load_from_disk(DATA).with_format("torch")


def train():
    model = AutoModelForCausalLM.from_pretrained(NAME).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)
    loader = torch.utils.data.DataLoader(dataset, batch_size=8)
    for _, batch in zip(range(STEPS), loader, strict=False):
        model(**batch).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
    model.save_pretrained(OUT)


train()
