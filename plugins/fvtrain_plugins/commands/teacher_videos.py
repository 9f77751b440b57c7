"""Make a Parquet dataset of the teacher's own videos, for a method that needs clips.

Run it again to resume. Under --nproc, torchrun or the Slurm script, the ranks share the work.
"""

from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from fvtrain import UsageError
from fvtrain.cli.arguments import add_nproc, add_overrides, at_most, positive
from fvtrain.cli.relaunch import relaunch_on_ranks
from fvtrain_plugins.commands.preprocess import do_own_share
from fvtrain_plugins.data.prompt_files import read_prompts

if TYPE_CHECKING:
    from fvtrain import Run
    from fvtrain_plugins.evaluation.teacher import TeacherOptions

SOLVER_FLAGS = {"steps": (int, 48, 16), "shift": (float, 5, 3)}


def main(arguments: list[str]) -> int:
    from fvtrain.parallel.devices import refuse_idle_gpus
    from fvtrain.training.threads import using_threads

    options = _parse(arguments)
    relaunch_on_ranks(["teacher-videos", *arguments], options.nproc)
    prompts = read_prompts(options.prompts.expanduser())[: options.limit]

    from fvtrain_plugins.api import require_of_codec, require_text_alone
    from fvtrain_plugins.data.clip_folders import Item
    from fvtrain_plugins.preprocessing.teacher_videos import TeacherRows
    from fvtrain_plugins.preprocessing.writer import Preprocessor
    from fvtrain_plugins.sampling.source import open_for_teacher

    run = open_for_teacher(options.source, options.set)
    refuse_idle_gpus(run.settings.run.device)
    require_text_alone(run, "teacher-videos")
    require_of_codec(run, "teacher-videos", "encode_text", "denormalise", "fingerprint", "fps")
    maker = TeacherRows(
        run, _solver_options(run, options), options.samples_per_prompt, options.seed
    )
    items, output = [Item(prompt) for prompt in prompts], options.output.expanduser()
    job = Preprocessor(items, maker.codec, maker.shape, maker.codec.fps, output, maker=maker)
    with using_threads(run.settings.run.threads):
        do_own_share(job, prepare=lambda: _load_teacher_alone(run))
    return 0


def _parse(arguments: list[str]) -> Namespace:
    parser = ArgumentParser("fvtrain teacher-videos", description=__doc__)
    add = parser.add_argument
    add("source", metavar="SOURCE", help="a recipe or a run, for its teacher and the videos' size")
    add("--prompts", type=Path, required=True, metavar="FILE")
    add("--output", type=Path, required=True, metavar="DIR")
    add("--limit", type=positive, metavar="N", help="take only the first N prompts")
    add("--samples-per-prompt", type=at_most(10**6), default=1, metavar="N")
    add("--seed", type=int, default=0, metavar="N")
    for name, (kind, usual, on_nano) in SOLVER_FLAGS.items():
        text = f"of the Euler solver (default: {usual}, or {on_nano} on nano)"
        add(f"--{name}", type=kind, help=text)
    text = "one number, or HIGH,LOW for two experts (default: 5; 4,3 for two experts; 1 on nano)"
    add("--guidance", type=guidance, help=text)
    add_nproc(parser)
    add_overrides(parser)
    return parser.parse_args(arguments)


def guidance(text: str) -> float | tuple[float, float]:
    high, comma, low = text.partition(",")
    return (float(high), float(low)) if comma else float(high)


def _solver_options(run: "Run", options: Namespace) -> "TeacherOptions":
    from pydantic import ValidationError

    from fvtrain_plugins.evaluation.teacher import teacher_options
    from fvtrain_plugins.preprocessing.reuse import earlier_release

    names = (*SOLVER_FLAGS, "guidance")
    given = {name: value for name in names if (value := getattr(options, name)) is not None}
    if begun := earlier_release(options.output).get("teacher_guidance"):
        given.setdefault("guidance", begun)  # two experts then had the same default as one
    try:
        return teacher_options(run, **{f"teacher_{name}": given[name] for name in given})
    except ValidationError as error:
        problem = error.errors()[0]
        flag = str(problem["loc"][0]).removeprefix("teacher_")
        raise UsageError(f"--{flag}: {problem['msg']}") from None


def _load_teacher_alone(run: "Run") -> None:
    """A student would only take up memory."""
    from fvtrain_plugins.api import teacher_of
    from fvtrain_plugins.protocols.family import name_of_family

    if setup := run.implementers("setup").get(name_of_family(run)):
        setup()
    teacher_of(run).load()
