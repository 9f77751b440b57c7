"""An export's model card: what the model is, how it samples, and how to load it."""

import json
import re
from pathlib import Path

import torch
from jinja2 import Environment, FileSystemLoader, StrictUndefined

from fvtrain import Run
from fvtrain_plugins.api import (
    CHECKPOINT,
    Loaded,
    family_of,
    image_fields,
    name_of_family,
    sampler_of,
)
from fvtrain_plugins.data.buckets import video_shape

HUB_ID = re.compile(r"\w[\w.-]*/[\w.-]+")
# Users' text appears only as JSON or Python strings within indented code, where it is literal.
TEMPLATES = Environment(
    loader=FileSystemLoader(Path(__file__).parent),
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    keep_trailing_newline=True,
)
TEMPLATES.filters["quoted"] = lambda value: json.dumps(str(value), ensure_ascii=False)


class Card:
    def __init__(self, run: Run, form: str, dtype: torch.dtype | None) -> None:
        """`form` is "diffusers" or "comfy", and then "model" or "adapter"."""
        self.run, self.form, self.dtype = run, form, dtype
        self.files: list[dict[str, object]] = []
        self.notes: list[str] = []

    def add_file(self, name: str, student: Loaded, base: str | None = None) -> None:
        """`base` is what an adapter must be laid over."""
        self.files.append(
            {"name": name, "is_low": student.role.name.endswith("_low"), "base": base}
        )

    def say(self, note: str) -> None:
        """On the terminal too."""
        self.run.note(note)
        self.notes.append(note)

    def write(self, folder: Path) -> None:
        run, family = self.run, name_of_family(self.run)
        model, sampler = (
            str(run.plugins[family].table.get("model", family)),
            sampler_of(run).sampler,
        )
        text = TEMPLATES.get_template("card.md.jinja").render(
            form=self.form,
            files=self.files,
            notes=self.notes,
            model=model,
            takes_images=bool(image_fields(run)),
            is_on_hub=bool(HUB_ID.fullmatch(model)),
            settings=self._settings(model),
            steps=len(sampler.timesteps),
            guidance=sampler.guidance,
            renoises=sampler.solver == "renoise",
            sigmas=", ".join(f"{timestep / 1000:.4g}" for timestep in [*sampler.timesteps, 0]),
        )
        (folder / "README.md").write_text(text, encoding="utf-8", errors="replace")

    def _settings(self, model: str) -> dict[str, str]:
        sampling, family = sampler_of(self.run), family_of(self.run)
        sampler, checkpoint = sampling.sampler, self.run.find(CHECKPOINT)
        found: dict[str, object] = {
            "base": model,
            "training steps": checkpoint.state["student_step"] if checkpoint else None,
            "steps": len(sampler.timesteps),
            "timesteps": [round(timestep, 2) for timestep in sampler.timesteps],
            "shift": sampling.options.shift,
            "solver": sampler.solver,
            "guidance": sampler.guidance,
            "negative prompt": sampling.negative_prompt if sampler.guidance != 1 else None,
            "schedule": sampler.default_schedule if sampler.schedule or sampler.predictor else None,
            "experts' boundary": sampler.denoiser.boundary,
            "causal": vars(sampler.causal) if sampler.causal else None,
            "type": str(self.dtype).removeprefix("torch.") if self.dtype else None,
        }
        if getattr(family.codec, "stride", None):
            found["frames, height, width"] = video_shape(self.run)
        return {
            name: json.dumps(value, ensure_ascii=False)
            for name, value in found.items()
            if value is not None
        }
