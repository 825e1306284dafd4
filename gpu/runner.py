"""Runs one target's commands within its time, and keeps its log and its results."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tests.support.launching import kill_family

_STACK_DUMP_S = 8  # from SIGINT, at which pytest reports, to SIGKILL


@dataclass(frozen=True)
class Outcome:
    code: int | None  # None if it ran out of time
    output: str
    seconds: float

    @property
    def problem(self) -> str | None:
        if self.code is None:
            return f"stopped after {self.seconds:.0f} s"
        return f"exit code {self.code}" if self.code else None


class Runner:
    def __init__(self, target: str, folder: Path, limit_s: float) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.folder, self._target = folder, target
        self._deadline = time.monotonic() + limit_s - _STACK_DUMP_S
        self._log = (folder / f"{target}.log").open("a", buffering=1)
        self.facts: dict[str, Any] = {}
        self._results: list[dict[str, Any]] = []

    @property
    def left_s(self) -> float:
        return self._deadline - time.monotonic()

    def say(self, text: str, aloud: bool = True) -> None:
        print(text, file=self._log)
        if aloud:
            print(text, flush=True)

    def python(
        self, arguments: Sequence[str], limit_s: float, aloud: bool = True, **options: Any
    ) -> Outcome:
        """`options` are `Popen`'s."""
        began, lines = time.monotonic(), []
        if (limit_s := min(limit_s, self.left_s)) <= 0:
            return Outcome(None, "", 0.0)
        self.say(f"$ python {subprocess.list2cmdline(arguments)}", aloud=False)
        process = subprocess.Popen(
            [sys.executable, "-u", *arguments],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            start_new_session=True,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
            **options,
        )

        def relay() -> None:
            for line in process.stdout:
                lines.append(line)
                self.say(line.rstrip("\n"), aloud)

        (reader := threading.Thread(target=relay, daemon=True)).start()
        try:
            code = process.wait(limit_s)
        except subprocess.TimeoutExpired:
            code = None
        finally:
            if process.poll() is None:
                kill_family(process.pid, lambda: _interrupt(process))
        reader.join(1)
        return Outcome(code, "".join(lines), time.monotonic() - began)

    def record(self, name: str, problem: str | None, **fields: Any) -> None:
        self._results.append({"name": name, "problem": problem, **fields})
        self._write()

    def finish(self) -> int:
        self._write()
        self.say("")
        for result in self._results:
            problem = result["problem"]
            self.say(
                f"FAILED  {result['name']}: {problem}" if problem else f"ok      {result['name']}"
            )
            for figure in result.get("figures", ()):
                if isinstance(figure, dict) and figure["met"] is False:
                    self.say(f"        target missed: {figure['name']}: {figure['value']:.4g}")
        self.say(f"{self.facts['summary']}\nThe log and the results are in {self.folder}.")
        return int(not self._results or any(result["problem"] for result in self._results))

    def _write(self) -> None:
        content = {**self.facts, "results": self._results}
        (self.folder / f"{self._target}.json").write_text(json.dumps(content, indent=1))


def _interrupt(process: subprocess.Popen) -> None:
    os.killpg(process.pid, signal.SIGINT)
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(_STACK_DUMP_S)
