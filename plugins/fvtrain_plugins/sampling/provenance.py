"""Records what videos are made from, so that a job is never finished with anything else."""

import json
from typing import Any

from torch import nn

from fvtrain import Run, fingerprint
from fvtrain.config.recipe import walk
from fvtrain_plugins.api import FAMILY, SAMPLER, family_of, sampler_of
from fvtrain_plugins.data.columns import fingerprints
from fvtrain_plugins.weights.starts import STORED_WEIGHTS


def provenance_of(run: Run, schedule: str, seed: int) -> dict[str, Any]:
    """All but the prompts, as JSON has it. Its keys are words for a message."""
    sampler, family = sampler_of(run).sampler, family_of(run)
    weights = {
        name: fingerprint(role.module.state_dict(), run.ranks) for name, role in run.roles.items()
    }
    settings = [sampler.timesteps, sampler.solver, sampler.guidance, str(sampler.causal)]
    record = {
        "model": weights,
        "sampler": [*settings, sampler.context_noise, sampler.context_pass],
        "negative prompt": sampler_of(run).negative_prompt if sampler.guidance != 1 else None,
        "video size": family.latent_shape,
        "schedule": schedule,
        "seed": seed,
        "VAE": _of_vae(run),
        "frame rate": family.codec.fps,
        "compute type": str(run.compute_dtype),
    }
    parts = fingerprints(family.codec, ("text_encoder", "tokenizer"))
    record |= {part.replace("_", " "): found for part, found in parts.items()}
    return dict(json.loads(json.dumps(record | _plugin_options(run))))


def _of_vae(run: Run) -> str:
    """A codec's own fingerprint need not cover its decoder, so the weights are added."""
    codec = family_of(run).codec
    own = codec.fingerprint() if hasattr(codec, "fingerprint") else ""
    vae = getattr(codec, "vae", None)
    return own + (fingerprint(vae.state_dict(), run.ranks) if isinstance(vae, nn.Module) else "")


def _plugin_options(run: Run) -> dict[str, Any]:
    """Such as VSA's sparsity. Places of weights are left out: files may move, and are described."""
    described = run.find(SAMPLER), run.find(STORED_WEIGHTS)
    plugins = {name: each for name, each in run.plugins.items() if each.instance not in described}
    options: dict[str, Any] = {"set of plugins": sorted(plugins)}
    for name, plugin in plugins.items():
        left_out = {"plugin_file", *getattr(plugin.instance, "free_keys", ())}
        left_out |= {"model", "roles"} if plugin.instance is run.get(FAMILY) else set()
        for key, value in walk(plugin.table):
            if not (key[0] in left_out or isinstance(value, dict) or str(value).startswith("/")):
                options[".".join(("plugins", name, *key))] = value
    return options
