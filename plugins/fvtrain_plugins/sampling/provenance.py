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
    """Return every input but the prompts, as JSON values under names fit for a message."""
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
        "VAE": _vae_fingerprint(run),
        "frame rate": family.codec.fps,
        "compute type": str(run.compute_dtype),
    }
    parts = fingerprints(family.codec, ("text_encoder", "tokenizer"))
    record |= {part.replace("_", " "): digest for part, digest in parts.items()}
    return dict(json.loads(json.dumps(record | _plugin_options(run))))


def _vae_fingerprint(run: Run) -> str:
    """Add the VAE's weights to the codec's fingerprint, which need not cover the decoder."""
    codec = family_of(run).codec
    stated = codec.fingerprint() if hasattr(codec, "fingerprint") else ""
    vae = getattr(codec, "vae", None)
    return stated + (fingerprint(vae.state_dict(), run.ranks) if isinstance(vae, nn.Module) else "")


def _plugin_options(run: Run) -> dict[str, Any]:
    """Return the other options, such as VSA's sparsity, without paths, as files may move."""
    covered = run.find(SAMPLER), run.find(STORED_WEIGHTS)
    plugins = {name: entry for name, entry in run.plugins.items() if entry.instance not in covered}
    options: dict[str, Any] = {"set of plugins": sorted(plugins)}
    for name, plugin in plugins.items():
        left_out = {"plugin_file", *getattr(plugin.instance, "free_keys", ())}
        left_out |= {"model", "roles"} if plugin.instance is run.get(FAMILY) else set()
        for key, value in walk(plugin.table):
            if not (key[0] in left_out or isinstance(value, dict) or str(value).startswith("/")):
                options[".".join(("plugins", name, *key))] = value
    return options
