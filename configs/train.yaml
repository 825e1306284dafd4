# `ntp train`. The defaults of every key are in the dataclasses of ntp/config and ntp/recipe.
defaults:
  - ntp_TrainConfig
  - model: tiny
  - optim: adamw
  - _self_
