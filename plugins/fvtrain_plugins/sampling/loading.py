"""`fvtrain.load`: opens one role of a run, a checkpoint, an export or a recipe."""

import os
from collections.abc import Sequence
from typing import Any

from fvtrain import Run, UsageError
from fvtrain.parallel.devices import refuse_idle_gpus
from fvtrain_plugins.api import FAMILY, SAMPLER, Denoiser, Sampler, flow, sampler_of
from fvtrain_plugins.model.causal_teacher import CAUSAL_TEACHER
from fvtrain_plugins.model.teacher import teacher_options
from fvtrain_plugins.sampling.model import Model
from fvtrain_plugins.sampling.overrides import Key, overridden_keys
from fvtrain_plugins.sampling.source import open_for_command, open_role

ANY_ROLE_KEYS = ("steps", "shift", "guidance", "negative_prompt")


def load(
    source: str | os.PathLike[str],
    *,
    role: str = "student",
    raw: bool = False,
    overrides: Sequence[str] = (),
    decoder: str | os.PathLike[str] | None = None,
) -> Model:
    """Return the model of a run folder, a checkpoint, an export or a recipe.

    `role` may also be `teacher`, `critic` or `causal_teacher`. `raw` takes the weights themselves
    in place of their average. Each override is a `KEY=VALUE` string, as for `--set`. `decoder` is
    the file of a tiny decoder, to take the VAE's place.
    """
    if not isinstance(overrides, list | tuple):
        raise UsageError(f"overrides must be a list of 'KEY=VALUE' strings, not {overrides!r}")
    model = open_model("fvtrain.load", os.fspath(source), raw, overrides, role)
    if decoder:
        model.use_decoder(decoder)
    model.load_weights()
    return model


def open_model(
    caller: str, source: str, raw: bool, overrides: Sequence[str], role: str = "student"
) -> Model:
    """Return the model without its weights, so that mistakes are found before they load."""
    keys = set(overridden_keys(overrides))
    if role == "student":
        run = open_for_command(caller, source, raw, overrides)
        sampler = sampler_of(run).sampler
    else:
        run, denoiser = open_role(caller, source, raw, overrides, role)
        sampler = _sampler_of_role(run, denoiser, keys)
    refuse_idle_gpus(run.settings.run.device)
    has_fixed_size = any(run.key_of(FAMILY, side) in keys for side in ("height", "width"))
    return Model(run, sampler, caller, has_fixed_size)


def _sampler_of_role(run: Run, denoiser: Denoiser, keys: set[Key]) -> Sampler:
    """These roles are not distilled, so they take many Euler steps, as `eval`'s teacher does."""
    student, table = sampler_of(run), run.key_of(SAMPLER)
    chosen = {key[2] for key in keys if key[:2] == table and len(key) > 2}
    if ignored := sorted(chosen - {*ANY_ROLE_KEYS}):
        raise UsageError(f"{'.'.join(table)}.{ignored[0]} applies to the student alone")
    defaults = teacher_options(run)
    values: dict[str, Any] = {
        "steps": defaults.teacher_steps,
        "shift": defaults.teacher_shift,
        # The critic has never seen the negative prompt.
        "guidance": 1.0 if denoiser.name == "critic" else defaults.teacher_guidance,
    } | {name: getattr(student.options, name) for name in chosen}
    timesteps = flow.spaced_timesteps(values["steps"], values["shift"])
    for expert in denoiser.experts:
        expert.extras.pop("causal", None)  # it is for whole clips, and here a cache takes its place
    causal = student.causal if denoiser.name == CAUSAL_TEACHER else None
    return Sampler(denoiser, timesteps, "euler", values["guidance"], causal)
