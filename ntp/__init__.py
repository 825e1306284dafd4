"""An elastic runtime for nonuniform tensor-parallel training.

The names in `__all__` are the public API; docs/api.md describes them. Importing starts nothing,
and torch is imported only with the first name that needs it.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ntp.config.settings import Config
    from ntp.errors import UsageError
    from ntp.job.job import Job
    from ntp.job.main import run
    from ntp.job.step import Step
    from ntp.layout.samples import sample_order
    from ntp.parallel.check import check_plan
    from ntp.parallel.layers.loss import causal_lm_loss
    from ntp.parallel.layers.selective import selective_recomputation
    from ntp.parallel.plans.plan import MLP, Attention, Experts, Layers, Vocabulary
    from ntp.parallel.token_losses import token_kl, token_log_probs, token_z_loss

__all__ = [
    "MLP",
    "Attention",
    "Config",
    "Experts",
    "Job",
    "Layers",
    "Step",
    "UsageError",
    "Vocabulary",
    "causal_lm_loss",
    "check_plan",
    "run",
    "sample_order",
    "selective_recomputation",
    "token_kl",
    "token_log_probs",
    "token_z_loss",
]

_HOMES = {
    "errors": ["UsageError"],
    "config.settings": ["Config"],
    "job.job": ["Job"],
    "job.step": ["Step"],
    "job.main": ["run"],
    "layout.samples": ["sample_order"],
    "parallel.check": ["check_plan"],
    "parallel.layers.loss": ["causal_lm_loss"],
    "parallel.layers.selective": ["selective_recomputation"],
    "parallel.plans.plan": ["MLP", "Attention", "Experts", "Layers", "Vocabulary"],
    "parallel.token_losses": ["token_kl", "token_log_probs", "token_z_loss"],
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        for module, names in _HOMES.items():
            if name in names:
                return getattr(importlib.import_module(f"ntp.{module}"), name)
        raise AttributeError(f"module 'ntp' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
