"""Fine-tunes SmolLM2-135M through a kill and a return, beside plain transformers in one process."""

import multiprocessing
import os
import sys
import time
from pathlib import Path
from pydoc_data.topics import topics

import matplotlib.pyplot as plt
import torch
import transformers
from torch.utils.data import default_collate

import ntp
from benchmarks.harness.common import events, note, notes, settings

NAME, STEPS, BATCH, SEQ_LEN, RATE = "HuggingFaceTB/SmolLM2-135M", 30, 4, 128, 1e-4
FAULT = ["faults.inject=[{kind: kill, worker: 4, step: 8}]", "recovery.rejoin_after_s=60"]


def main() -> None:
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    folder = Path("runs", time.strftime("finetune-%Y%m%d-%H%M%S")).resolve()
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    ids = tokenizer("\n".join(topics.values()), return_tensors="pt", verbose=False).input_ids[0]
    data = [{"input_ids": row, "labels": row} for row in ids.split(SEQ_LEN)[:-1]]
    config = transformers.AutoConfig.from_pretrained(NAME)

    def train(job: ntp.Job) -> None:
        with torch.device("meta"):
            model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
        job.parallelize(model, weights=NAME)
        optimizer = torch.optim.AdamW(model.parameters(), lr=RATE)
        options = {"count": STEPS, "global_batch": BATCH, "micro_batch": 2, "clip": 1.0}
        for step in job.steps(data, optimizer, **options):
            with step:
                for batch in step.batches:
                    step.backward(model(**batch).loss)

    def plain() -> None:
        model = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32).train()
        optimizer = torch.optim.AdamW(model.parameters(), lr=RATE)
        for step in range(STEPS):
            order = ntp.sample_order(len(data), step * BATCH, BATCH, seed=0)
            loss = model(**default_collate([data[index] for index in order])).loss
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            note(folder, "plain", loss.item())

    ntp.run(train, [*settings(folder, 2, 3), *FAULT])
    process = multiprocessing.get_context("fork").Process(target=plain)
    process.start()
    process.join()
    report(folder)


def report(folder: Path) -> None:
    steps, plain = events(folder, "step"), notes(folder, "plain")
    gaps = [abs(step["loss"] - loss) for step, loss in zip(steps, plain, strict=True)]
    degraded = [step["step"] for step in steps if min(step["degrees"]) < 3]
    if not degraded or degraded[-1] == STEPS - 1:
        sys.exit("the run did not both shrink and grow: lower recovery.rejoin_after_s in FAULT")
    figure, (top, bottom) = plt.subplots(2, sharex=True, figsize=(7, 4.5), height_ratios=(3, 1))
    top.plot(plain, color="0.3", label="transformers, one process")
    top.plot([step["loss"] for step in steps], "o", markersize=4, label="ntp, 2 replicas of 3")
    for axes in (top, bottom):
        axes.axvspan(degraded[0] - 0.5, degraded[-1] + 0.5, color="0.9", label="one worker lost")
    top.set(title=f"{NAME} on Python's manual", ylabel="loss")
    top.margins(y=0.25)
    top.legend(ncols=3, fontsize="small", loc="upper center")
    bottom.plot(gaps, ".")
    bottom.set(xlabel="step", ylabel="difference")
    figure.savefig(folder / "finetune.png", dpi=100, bbox_inches="tight")
    print(f"largest difference in loss: {max(gaps):.1e}; the plot is {folder / 'finetune.png'}")


if __name__ == "__main__":
    main()
