"""Loads configs and tokenizers, from a folder or at the run's one commit of a hub name."""

import json
import os
from pathlib import Path
from typing import Any

from ntp import UsageError
from ntp.config import hub

_VARIABLE = "NTP_HUB_COMMITS"  # for workers that run the command again: these are in the cache


class Sources:
    """Picks each hub name's commit: the run's own, else the parent process's, else the hub's."""

    def __init__(self, run_dir: str | None) -> None:
        self._run_dir = None if run_dir is None else Path(run_dir).expanduser()
        self._inherited: dict[str, str] = json.loads(os.environ.get(_VARIABLE, "{}"))
        self._commits: dict[str, str] = {}

    def load(self, auto: Any, name: str, key: str) -> Any:
        name, options = os.path.expanduser(name), dict[str, Any]()
        try:
            if (parts := hub.split(name)) is not None:
                commit = options["revision"] = self._commit(name, *parts)
                options["local_files_only"] = commit == self._inherited.get(name)
            source = name if parts is None else parts[0]
            return auto.from_pretrained(source, trust_remote_code=False, **options)
        except Exception as error:
            reason = " ".join(str(error).split())[:300]
            raise UsageError(f"Cannot load {name}: {reason} Check {key}.") from None

    def pin(self, run_dir: Path) -> None:
        """In a worker. Hosts load before the run has a folder, so each asked for itself."""
        for name, commit in self._commits.items():
            if not hub.pinned(name, run_dir, commit).endswith(commit):
                raise UsageError(
                    f"{name} changed on the hub between the starts of this job's hosts. Launch "
                    f"again with run.dir={run_dir}, which has the commit to use."
                )

    def _commit(self, name: str, repository: str, revision: str | None) -> str:
        if name not in self._commits:
            known = self._run_dir and hub.recorded(name, self._run_dir)
            known = known or self._inherited.get(name)
            self._commits[name] = known or hub.ask(repository, revision)
            os.environ[_VARIABLE] = json.dumps(self._inherited | self._commits)
        return self._commits[name]
