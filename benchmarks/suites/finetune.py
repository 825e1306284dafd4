"""Fine-tunes SmolLM2-135M through a kill and a return, beside plain transformers in one process."""

import argparse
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

NAME, BATCH, SEQ_LEN, RATE = "HuggingFaceTB/SmolLM2-135M", 4, 128, 1e-4
REPLICAS, TP, VICTIM = 2, 3, 4


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.suites.finetune",
        description=__doc__,
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    parser.add_argument("--stages", type=int, default=2, help="in each replica")
    parser.add_argument("--steps", type=int, default=16, help="to train for")
    parser.add_argument("--kill-at", type=int, default=4, help="the step of the kill")
    parser.add_argument("--out-s", type=float, default=30, help="how long the worker stays out")
    flags = parser.parse_args()
    if not 0 < flags.kill_at < flags.steps - 1:
        parser.error("--kill-at must leave a step before it and, of --steps, one after it")
    return flags


def main() -> None:
    flags = parse()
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
        micro_batch = 2 if flags.stages == 1 else 1  # a pipeline needs several
        for step in job.steps(
            data, optimizer, count=flags.steps, global_batch=BATCH, micro_batch=micro_batch, clip=1
        ):
            with step:
                for batch in step.batches:
                    step.backward(model(**batch).loss)

    def plain() -> None:
        model = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32).train()
        optimizer = torch.optim.AdamW(model.parameters(), lr=RATE)
        for step in range(flags.steps):
            order = ntp.sample_order(len(data), step * BATCH, BATCH, seed=0)
            loss = model(**default_collate([data[index] for index in order])).loss
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            note(folder, "plain", loss.item())

    kill = f"faults.inject=[{{kind: kill, worker: {VICTIM}, step: {flags.kill_at}}}]"
    out = f"recovery.rejoin_after_s={flags.out_s}"
    ntp.run(train, [*settings(folder, REPLICAS, TP, flags.stages), kill, out])
    process = multiprocessing.get_context("fork").Process(target=plain)
    process.start()
    process.join()
    report(folder, flags.stages)


def report(folder: Path, stages: int) -> None:
    steps, plain = events(folder, "step"), notes(folder, "plain")
    gaps = [abs(step["loss"] - loss) for step, loss in zip(steps, plain, strict=True)]
    degraded = [step["step"] for step in steps if min(step["degrees"]) < TP]
    if not degraded or degraded[-1] == len(steps) - 1:
        sys.exit("the run did not both shrink and grow: lower --out-s")
    shape = f"{REPLICAS} x {stages} stages x {TP}" if stages > 1 else f"{REPLICAS} replicas of {TP}"
    figure, (top, bottom) = plt.subplots(2, sharex=True, figsize=(7, 4.5), height_ratios=(3, 1))
    top.plot(plain, color="0.3", label="transformers, one process")
    top.plot([step["loss"] for step in steps], "o", markersize=4, label=f"ntp, {shape}")
    for axes in (top, bottom):
        axes.axvspan(degraded[0] - 0.5, degraded[-1] + 0.5, color="0.9", label="one worker lost")
    top.set(title=f"{NAME} on Python's manual", ylabel="loss")
    top.margins(y=0.25)
    top.legend(ncols=3, fontsize="small", loc="upper center")
    bottom.plot(gaps, ".")
    bottom.set(xlabel="step", ylabel="difference")
    figure.savefig(folder / "finetune.png", dpi=100, bbox_inches="tight")
    print(f"{shape}, with one worker out in steps {degraded[0]} to {degraded[-1]}")
    print(f"largest difference in loss: {max(gaps):.1e}; the plot is {folder / 'finetune.png'}")


if __name__ == "__main__":
    main()
