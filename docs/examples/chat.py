"""Fine-tunes on a stream of chats, for one epoch, with labels for the assistant only.

python chat.py HuggingFaceTB/SmolLM2-135M-Instruct chats.jsonl tuned layout.tp=3
"""

import sys

import torch
from datasets import load_dataset
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, AutoTokenizer

import ntp

NAME, CHATS, OUT = sys.argv[1:4]
MOST_STEPS, MOST_TOKENS = 10_000, 2048
tokenizer = AutoTokenizer.from_pretrained(NAME)


def encode(row):
    def ids(messages, prompt=False):
        return tokenizer.apply_chat_template(messages, add_generation_prompt=prompt)["input_ids"]

    messages = row["messages"]
    whole = ids(messages)
    labels = [-100] * len(whole)
    for turn, message in enumerate(messages):
        if message["role"] == "assistant":
            prompt, answered = ids(messages[:turn], prompt=True), ids(messages[: turn + 1])
            if whole[: len(prompt)] != prompt or whole[: len(answered)] != answered:
                raise ValueError("this template rewrites earlier turns; `ntp train` handles that")
            labels[len(prompt) : len(answered)] = answered[len(prompt) :]
    return {"input_ids": whole[:MOST_TOKENS], "labels": labels[:MOST_TOKENS]}


def pad(samples):
    def column(key, padding):
        return pad_sequence([torch.tensor(sample[key]) for sample in samples], True, padding)

    return {"input_ids": column("input_ids", 0), "labels": column("labels", -100)}


chats = load_dataset("json", data_files=CHATS, split="train", streaming=True).map(encode)


def train(job):
    model = job.parallelize(AutoModelForCausalLM.from_pretrained(NAME).train())
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    sizes = {"count": MOST_STEPS, "global_batch": 8, "micro_batch": 4}
    for step in job.steps(chats, optimizer, collate=pad, clip=1.0, **sizes):
        with step:
            step.run(lambda batch: model(**batch, use_cache=False).loss)
        if step.committed and job.is_leader:
            print(f"step {step.index}  loss {step.loss:.4f}")
    if weights := job.full_state_dict():
        model.save_pretrained(OUT, state_dict=weights)
        tokenizer.save_pretrained(OUT)


ntp.run(train, sys.argv[4:])
