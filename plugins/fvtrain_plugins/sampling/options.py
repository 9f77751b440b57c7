"""The arguments of `sample`, checked without importing torch."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from fvtrain import UsageError
from fvtrain.config.recipe import shipped_recipes
from fvtrain_plugins.data.tables import MAX_PROMPT_CHARACTERS


def known_source(source: str) -> str:
    """Return `source`, unless it names nothing from which a model could be opened."""
    path = Path(source).expanduser().resolve()
    if not path.is_dir() and path.suffix != ".toml" and source not in shipped_recipes():
        raise UsageError(f"'{source}' is no run folder, checkpoint, export or recipe")
    return source


@dataclass(frozen=True, kw_only=True)
class SampleOptions:
    """The flags of `fvtrain sample`, whose help describes each."""

    source: str
    prompts: Sequence[str] | Path  # or a file of them
    output: Path
    images: Sequence[Path] = ()
    last_images: Sequence[Path] = ()
    ignore_images: bool = False
    controls: Sequence[tuple[str, Path]] = ()
    decoder: str | None = None
    schedule: str | None = None
    frames: int | None = None
    switches: Sequence[tuple[float, str]] = ()  # seconds, and the prompt from then on
    seed: int = 0
    batch: int = 1
    vbench: bool = False
    extended: Path | None = None
    raw: bool = False
    overrides: Sequence[str] = ()

    def __post_init__(self) -> None:
        if self.last_images and not self.images:
            raise UsageError("--last-image goes with --image")
        if self.images and self.vbench:
            raise UsageError("--vbench makes videos from text alone, so it takes no --image")
        if self.vbench and (self.controls or self.decoder):
            raise UsageError("--vbench is for published scores, so no --control or --decoder")
        if self.extended and not self.vbench:
            raise UsageError("--extended goes with --vbench")
        if self.vbench and (self.frames or self.switches):
            raise UsageError(
                "--vbench makes videos of the model's length, so no --frames or --switch"
            )
        if isinstance(self.prompts, str) or not self.prompts:
            raise UsageError("prompts must be a list of one or more, or the Path of a file")
        prompts = [] if isinstance(self.prompts, Path) else list(self.prompts)
        for prompt in [*prompts, *(prompt for _, prompt in self.switches)]:
            check_prompt(prompt)


def check_prompt(prompt: object) -> str:
    if not isinstance(prompt, str):
        raise UsageError(f"a prompt is a string, not {prompt!r:.60}")
    if not 0 < len(prompt.strip()) <= MAX_PROMPT_CHARACTERS:
        raise UsageError(f"a prompt must have 1 to {MAX_PROMPT_CHARACTERS:,} characters")
    return prompt
