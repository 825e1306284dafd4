"""`python -m gpu demo|test|bench`"""

import argparse
import json
import os
import signal
import sys
import tempfile
from pathlib import Path
from xml.etree import ElementTree

from gpu import demo
from gpu.runner import Runner
from tests.support.launching import ROOT
from tests.support.strict_device import NAME as STAND_IN

LIMIT_S = 440  # which leaves the imports and the installation room in eight minutes
# With their limits, in seconds.
_BENCHMARKS = {"nvml": 30, "mlp": 60, "issue": 60, "regrouping": 150, "steps": 240, "mfu": LIMIT_S}
_DESCRIBE = """
import json, torch
cards = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
nccl = ".".join(map(str, torch.cuda.nccl.version())) if cards else None
print(json.dumps({"cards": cards, "torch": torch.__version__, "nccl": nccl}))
"""


def run_tests(runner: Runner, device: str, path: Path = ROOT / "tests/system/test_cuda.py") -> None:
    chosen, workers, ran = *(("cuda", 2) if device == "cuda" else ("soak", 1)), False
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "report.xml")
        pytest = ["-m", "pytest", "-v", "-m", chosen, f"--numprocesses={workers}", "--durations=0"]
        options = ["--maxschedchunk=1", "-p", "no:cacheprovider", f"--junitxml={report}"]
        outcome = runner.python([*pytest, *options, str(path)], runner.left_s, cwd=ROOT)
        for case in ElementTree.parse(report).iter("testcase") if report.exists() else ():
            if case.get("name") and case.find("skipped") is None:
                faults = [fault.get("message", "") for fault in case if fault.tag != "properties"]
                problem = faults[0].partition("\n")[0][:200] if faults else None
                runner.record(case.get("name"), problem, seconds=float(case.get("time")))
                ran = True
    problem = outcome.problem or (None if ran else "every test was skipped")
    runner.record("pytest", problem, seconds=outcome.seconds)


def bench(runner: Runner, device: str) -> None:
    for name, limit_s in _BENCHMARKS.items():
        with tempfile.TemporaryDirectory() as folder:
            figures = Path(folder, "figures")
            figures.touch()
            command = ["-m", "benchmarks.suites.gpu", name, device, folder]
            outcome = runner.python(command, limit_s, cwd=folder)
            found = [json.loads(line) for line in figures.read_text().splitlines()]
        runner.record(name, outcome.problem, seconds=outcome.seconds, figures=found)


TARGETS = {"demo": demo.run, "test": run_tests, "bench": bench}


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m gpu")
    parser.add_argument("target", choices=TARGETS)
    parser.add_argument("folder", type=Path, help="for the log and the results")
    parser.add_argument("--rehearse", action="store_true", help="on the stand-in, with no GPU")
    arguments = parser.parse_args()
    paths = [ROOT, *map(Path, filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep)))]
    os.environ["PYTHONPATH"] = os.pathsep.join(str(path.resolve()) for path in paths)
    os.environ["OMP_NUM_THREADS"] = "1"
    runner = Runner(arguments.target, arguments.folder, LIMIT_S)
    if arguments.rehearse:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        summary = "This ran on the CPU, and its bytes went by gloo. It does not count as a GPU run."
        runner.facts = {"counts": False, "summary": summary}
    else:
        outcome = runner.python(["-c", _DESCRIBE], 60, aloud=False)
        facts = {} if outcome.problem else json.loads(outcome.output.splitlines()[-1])
        if not facts.get("cards"):
            runner.say(
                f"{outcome.output}This torch finds no GPU. Check nvidia-smi, and that PYTHON has a "
                "CUDA build of torch. REHEARSE=1 runs this on the CPU, which does not count."
            )
            return 2
        cards = f"{len(facts['cards'])} x {facts['cards'][0]}"
        summary = f"This ran on {cards}, with torch {facts['torch']} and NCCL {facts['nccl']}."
        runner.facts = {"counts": True, **facts, "summary": summary}
    for number in (signal.SIGHUP, signal.SIGTERM):  # its jobs have sessions of their own
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, signal.default_int_handler)
    try:
        TARGETS[arguments.target](runner, STAND_IN if arguments.rehearse else "cuda")
    except KeyboardInterrupt:
        runner.record("the rest", "interrupted")
    return runner.finish()


if __name__ == "__main__":
    sys.exit(main())
