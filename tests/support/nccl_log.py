"""NCCL's own account of a job, as the proof that the job ran on it."""

import re


def logging_to(folder):
    """Environment variables."""
    file = str(folder.resolve() / "nccl-%p.log")
    return {"NCCL_DEBUG": "INFO", "NCCL_DEBUG_SUBSYS": "INIT", "NCCL_DEBUG_FILE": file}


def ran_on_nccl(folder):
    sizes = re.findall(r"nranks (\d+) .* Init COMPLETE", "\n".join(_lines(folder)))
    return any(int(size) > 1 for size in sizes)


def warnings(folder):
    return "\n".join([line for line in _lines(folder) if "NCCL WARN" in line][-40:])


def _lines(folder):
    texts = (path.read_text(errors="replace") for path in sorted(folder.glob("nccl-*.log")))
    return [line for text in texts for line in text.splitlines()]
