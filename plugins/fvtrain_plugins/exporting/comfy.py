"""What ComfyUI 0.27 can run, and with which nodes."""

from dataclasses import dataclass

from fvtrain import Run
from fvtrain_plugins.api import Clients, family_of, sampler_of
from fvtrain_plugins.exporting.steps import guidances, renoises, visited_sigmas, visited_timesteps


@dataclass(frozen=True)
class Stage:
    """One SamplerCustom node."""

    role: str
    sigmas: str  # as ManualSigmas reads them, which knows no exponents
    cfg: float


def stages(run: Run) -> list[Stage]:
    """Return a stage for each expert that takes a step. Each ends at the next one's first sigma."""
    student, sigmas = sampler_of(run).student, [*visited_sigmas(run), 0]
    texts = [f"{sigma:.9f}".rstrip("0").rstrip(".") for sigma in sigmas]
    experts = [student.at(timestep) for timestep in visited_timesteps(run)]
    nodes = []
    for expert, cfg in zip(student.experts, guidances(run), strict=False):
        if count := experts.count(expert):
            first = experts.index(expert)
            nodes.append(Stage(expert.role.name, ", ".join(texts[first : first + count + 1]), cfg))
    return nodes


def runs_chunks(run: Run, clients: Clients) -> bool:
    """Whether the model is causal, and of a kind that SamplerARVideo takes."""
    sampling = sampler_of(run)
    has_one_expert = sampling.student.boundary is None
    return bool(sampling.causal) and has_one_expert and clients.causal_header is not None


def losses(run: Run, clients: Clients) -> list[str]:
    """List where ComfyUI would depart from the model's sampler, at the trained length."""
    sampler = sampler_of(run).sampler
    if sampler.causal is None:
        return []
    if not runs_chunks(run, clients):
        return [
            "this model is causal, and ComfyUI runs chunks only for a 16-channel text-to-video "
            "model with one expert"
        ]
    window, schedule = sampler.causal.window, sampler.parse(sampler.default_schedule)
    lacks = {
        "window or sink": window is not None and window < family_of(run).latent_shape[1],
        "context noise": sampler.context_noise > 0,
        "way to skip the context pass": not sampler.context_pass,
        "Euler steps": not renoises(run),
        "guidance": sampler.guidance != 1,
        "other steps for the first chunk": len({x.replace("P", "F") for x in schedule}) > 1,
    }
    return [f"ComfyUI's causal sampler has no {name}" for name, needed in lacks.items() if needed]
