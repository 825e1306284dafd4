"""Direct preference optimization, for one epoch, against a frozen copy of the starting model.

python dpo.py HuggingFaceTB/SmolLM2-135M-Instruct pairs.jsonl tuned layout.tp=3

Each line of the file has the texts `prompt`, `chosen` and `rejected`.
"""

import json
import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, AutoTokenizer

import ntp

NAME, PAIRS, OUT = sys.argv[1:4]
BETA, GLOBAL_BATCH, MOST_TOKENS = 0.1, 8, 2048
tokenizer = AutoTokenizer.from_pretrained(NAME)
pairs = [json.loads(line) for line in Path(PAIRS).read_text().splitlines()]


def collate(rows):
    """All the chosen answers, and then all the rejected ones."""
    ids, labels = [], []
    for side in ("chosen", "rejected"):
        for row in rows:
            prompt = tokenizer(row["prompt"])["input_ids"]
            answer = tokenizer(row[side], add_special_tokens=False)["input_ids"]
            answer = [*answer, tokenizer.eos_token_id]
            ids.append(torch.tensor(prompt + answer)[:MOST_TOKENS])
            labels.append(torch.tensor([-100] * len(prompt) + answer)[:MOST_TOKENS])
    return pad_sequence(ids, True, 0), pad_sequence(labels, True, -100)


def train(job):
    model = job.parallelize(AutoModelForCausalLM.from_pretrained(NAME))  # with no dropout
    reference = job.parallelize(AutoModelForCausalLM.from_pretrained(NAME), frozen=True)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)

    def log_probs(of, ids, labels):
        return ntp.token_log_probs(of(input_ids=ids, use_cache=False), labels).sum(-1)

    def loss(batch):
        before = log_probs(reference, *batch)
        chosen, rejected = (BETA * (log_probs(model, *batch) - before)).chunk(2)
        step.log("accuracy", (chosen > rejected).float().mean(), len(chosen))
        step.log("margin", (chosen - rejected).mean(), len(chosen))
        return -F.logsigmoid(chosen - rejected).mean()  # over pairs, which are the samples

    sizes = {"count": len(pairs) // GLOBAL_BATCH, "global_batch": GLOBAL_BATCH, "micro_batch": 2}
    for step in job.steps(pairs, optimizer, collate=collate, clip=1.0, **sizes):
        with step:
            step.run(loss)
        if step.committed and job.is_leader:
            print(f"step {step.index}  loss {step.loss:.4f}  {step.metrics}")
    if weights := job.full_state_dict():
        model.save_pretrained(OUT, state_dict=weights)
        tokenizer.save_pretrained(OUT)


ntp.run(train, sys.argv[4:])
