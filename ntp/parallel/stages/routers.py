"""Carries the routers' logits from stage to stage, for transformers' load-balancing loss.

That loss pools all layers before it multiplies, so stages cannot each add a part. With every
layer's logits in the last stage, the model's own function computes it, whatever its version.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ntp.parallel.layers.projection import override


class RouterLogits:
    """Of the present forward pass. There are none unless it has `output_router_logits`."""

    def __init__(self, root: nn.Module) -> None:
        self._earlier: list[Tensor] = []
        self._own: list[Tensor] | None = None
        self._body: Any = getattr(root, "base_model", root)
        self._recorder: Any = getattr(self._body, "can_record_outputs", {}).get("router_logits")
        if self._recorder is not None:
            for module in self._body.modules():
                if isinstance(module, self._recorder.target_class):
                    module.register_forward_hook(self._note)
            override(self._body, self._run_body, compiles=True)

    def take(self, handed: list[Tensor]) -> None:
        self._earlier = handed

    def to_hand_on(self) -> list[Tensor]:
        """One tensor of [layers, tokens, experts], or none."""
        stacks = [*self._earlier, *(logits[None] for logits in self._own or ())]
        return [torch.cat(stacks)] if stacks else []

    @torch.compiler.disable
    def _note(self, module: nn.Module, args: Any, output: Any) -> None:
        if self._own is not None:
            self._own.append(output[self._recorder.index] if isinstance(output, tuple) else output)

    def _run_body(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        usual = getattr(self._body.config, "output_router_logits", False)
        self._own = [] if kwargs.get("output_router_logits", usual) else None
        try:
            output = forward(*args, **kwargs)
            for stack in self._earlier:
                output.router_logits = (*stack.unbind(), *output.router_logits)
            return output
        finally:
            self._earlier, self._own = [], None
