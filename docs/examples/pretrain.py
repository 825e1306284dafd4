"""Pretrains a new model on a stream of text, with Muon beside AdamW, and saves its moving average.

python pretrain.py HuggingFaceTB/SmolLM2-135M corpus.jsonl pretrained layout.tp=3
"""

import sys

import torch
from datasets import load_dataset
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import ntp

NAME, CORPUS, OUT = sys.argv[1:4]
MOST_STEPS, WARM_UP = 10_000, 100
config, tokenizer = AutoConfig.from_pretrained(NAME), AutoTokenizer.from_pretrained(NAME)
LENGTH = min(1024, config.max_position_embeddings)


def pack(rows):
    documents = tokenizer(rows["text"], add_special_tokens=False)["input_ids"]
    ids = [token for document in documents for token in (*document, tokenizer.eos_token_id)]
    return {"input_ids": [ids[at : at + LENGTH] for at in range(0, len(ids) - LENGTH + 1, LENGTH)]}


corpus = load_dataset("json", data_files=CORPUS, split="train", streaming=True)
stream = corpus.select_columns("text").map(pack, batched=True, remove_columns="text")


def train(job):
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    job.parallelize(model, init=True)
    matrices = [p for p in model.model.layers.parameters() if p.ndim == 2]
    rest = [p for p in model.parameters() if not any(p is matrix for matrix in matrices)]
    optimizers = [torch.optim.Muon(matrices, lr=0.02), torch.optim.AdamW(rest, lr=3e-3)]
    schedulers = [torch.optim.lr_scheduler.LinearLR(x, 0.1, 1.0, WARM_UP) for x in optimizers]
    sizes = {"count": MOST_STEPS, "global_batch": 8, "micro_batch": 4}
    for step in job.steps(stream, optimizers, scheduler=schedulers, clip=1.0, ema=0.9, **sizes):
        with step:
            step.run(lambda batch: model(**batch, labels=batch["input_ids"], use_cache=False).loss)
        if step.committed and job.is_leader:
            print(f"step {step.index}  loss {step.loss:.4f}")
    if weights := job.full_state_dict(ema=True):
        model.save_pretrained(OUT, state_dict=weights)
        tokenizer.save_pretrained(OUT)


ntp.run(train, sys.argv[4:])
