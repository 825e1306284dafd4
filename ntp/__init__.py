"""An elastic runtime for nonuniform tensor-parallel training.

The names in `__all__` are the public API; docs/api.md describes them. Importing starts nothing,
and torch is imported only with the first name that needs it.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ntp.config.errors import UsageError
    from ntp.config.settings import Config
    from ntp.job.job import Job
    from ntp.job.step import Step
    from ntp.job.worker import run
    from ntp.layout.samples import sample_order
    from ntp.parallel.check import check_plan
    from ntp.parallel.loss import causal_lm_loss
    from ntp.parallel.plan import MLP, Attention, Experts, Vocabulary

__all__ = [
    "MLP",
    "Attention",
    "Config",
    "Experts",
    "Job",
    "Step",
    "UsageError",
    "Vocabulary",
    "causal_lm_loss",
    "check_plan",
    "run",
    "sample_order",
]

_HOMES = {
    "config.errors": ["UsageError"],
    "config.settings": ["Config"],
    "job.job": ["Job"],
    "job.step": ["Step"],
    "job.worker": ["run"],
    "layout.samples": ["sample_order"],
    "parallel.check": ["check_plan"],
    "parallel.loss": ["causal_lm_loss"],
    "parallel.plan": ["MLP", "Attention", "Experts", "Vocabulary"],
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        for module, names in _HOMES.items():
            if name in names:
                return getattr(importlib.import_module(f"ntp.{module}"), name)
        raise AttributeError(f"module 'ntp' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
