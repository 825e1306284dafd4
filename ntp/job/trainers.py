"""Tells a script that hands its model to another library's trainer which loop to use."""

import traceback

from ntp.errors import UsageError

_TRAINERS = {
    "trl": "TRL",  # first, as its trainers run in transformers' loop
    "transformers.trainer": "transformers' Trainer",
    "lightning": "Lightning",
    "pytorch_lightning": "Lightning",
    "lightning_fabric": "Lightning",
}
_ADVICE = """\
{} cannot train a model from job.parallelize: ntp has to run the loop, so that it can repeat a \
step after a fault. Keep the model, the dataset and the collator, and write:

    for step in job.steps(dataset, optimizer, count=1000, global_batch=64, micro_batch=4,
                          collate=collator, scheduler=scheduler, clip=1.0):
        with step:
            for batch in step.batches:
                step.backward(model(**batch).loss)

docs/recipes.md has DPO and distillation, and docs/migration.md the rest."""


def with_advice(error: BaseException) -> BaseException:
    """If it came through a trainer, ntp's own refusal names only a symptom."""
    frames = traceback.walk_tb(error.__traceback__)
    modules = [f"{frame.f_globals.get('__name__')}." for frame, _ in frames]
    names = (name for home, name in _TRAINERS.items() for x in modules if x.startswith(f"{home}."))
    if (name := next(names, None)) is None:
        return error
    if isinstance(error, UsageError):
        message = f"{_ADVICE.format(name)} What it ran into: {error}"
        return UsageError(message).with_traceback(error.__traceback__)
    error.add_note(_ADVICE.format(name))
    return error
