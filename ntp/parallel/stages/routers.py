"""Carries the routers' logits from stage to stage, for transformers' load-balancing loss.

That loss pools all layers before it multiplies, so stages cannot each add a part. With every
layer's logits in the last stage, the model's own function computes it, whatever its version.

transformers records other outputs inside layers too, such as attention weights. The last stage
would have only its own, under the first layers' indices, so those are refused.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ntp.parallel.layers.absent import refuse_more
from ntp.parallel.layers.projection import override


class RouterLogits:
    """Of the present forward pass. There are none unless it has `output_router_logits`."""

    def __init__(self, root: nn.Module, layer: nn.Module) -> None:
        """The body is the innermost model of transformers that has `layer` in it."""
        self._earlier: list[Tensor] = []
        self._own: list[Tensor] | None = None
        models = (x for x in root.modules() if hasattr(type(x), "can_record_outputs"))
        bodies: list[Any] = [model for model in models if layer in model.modules()]
        if not bodies:
            return
        self._body: Any = bodies[-1]
        recorders: dict[str, Any] = self._body.can_record_outputs
        self._recorder: Any = recorders.get("router_logits")
        recorded = {"attentions", *recorders}
        self._refused = [f"output_{x}" for x in recorded - {"hidden_states", "router_logits"}]
        for module in self._body.modules():
            if self._recorder is not None and isinstance(module, self._recorder.target_class):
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
        def asked(option: str) -> bool:
            return bool(kwargs.get(option, getattr(self._body.config, option, False)))

        for option in filter(asked, self._refused):
            refuse_more(f"{option}=True asks for a tensor of each layer")
        self._own = [] if asked("output_router_logits") else None
        try:
            output = forward(*args, **kwargs)
            for stack in self._earlier:
                output.router_logits = (*stack.unbind(), *output.router_logits)
            return output
        finally:
            self._earlier, self._own = [], None
