"""Work that may wait for ever on a disk or a terminal, taken off the thread that decides."""

import os
import threading
import time
from collections import deque
from collections.abc import Callable


class Background:
    """Runs tasks in order. It has a thread only while it has tasks, so its process can fork."""

    def __init__(self, name: str, most_tasks: int) -> None:
        self._name, self._most_tasks = name, most_tasks
        self._thread: threading.Thread | None
        self._reset()

    def submit(self, task: Callable[[], object]) -> bool:
        """Returns False, and drops the task, if too many are waiting."""
        if self._pid != os.getpid():
            self._reset()
        with self._lock:
            if len(self._tasks) >= self._most_tasks:
                return False
            self._tasks.append(task)
            if len(self._tasks) == 1:
                self._began, self._behind = time.monotonic(), False
                self._thread = threading.Thread(target=self._run, name=self._name, daemon=True)
                self._thread.start()
        return True

    @property
    def busy_s(self) -> float:
        """How long the present task has run; 0 if there is none."""
        return time.monotonic() - self._began if self._tasks and self._pid == os.getpid() else 0.0

    def wait(self, timeout_s: float) -> bool:
        """Returns whether all are done. Once a wait has failed, none is made until they are."""
        if self._thread is not None and self.busy_s and not self._behind:
            self._thread.join(timeout_s)
            self._behind = self._thread.is_alive()
        return not self.busy_s

    def drain(self, stuck_s: float) -> bool:
        """Wait for as long as no task takes that long. Returns whether all are done."""
        while self._thread is not None and 0 < (busy_s := self.busy_s) < stuck_s:
            self._thread.join(stuck_s - busy_s)
        return not self.busy_s

    def _reset(self) -> None:
        self._pid, self._lock = os.getpid(), threading.RLock()
        self._tasks: deque[Callable[[], object]] = deque()
        self._thread = None
        self._began, self._behind = 0.0, False

    def _run(self) -> None:
        while True:
            try:
                self._tasks[0]()
            except Exception as error:
                threading.excepthook(
                    threading.ExceptHookArgs((type(error), error, error.__traceback__, None))
                )
            with self._lock:
                self._began = time.monotonic()
                self._tasks.popleft()
                if not self._tasks:
                    return
