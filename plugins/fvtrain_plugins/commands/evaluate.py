"""Score a model's videos, and say what each schedule costs.

With --prompts or --clips, any model is scored by the features of pretrained networks. Without, the
model's own judge scores it, as nano's does. Under --nproc, torchrun or srun, ranks share the work.
"""

from __future__ import annotations

import hashlib
import json
import os
from argparse import Namespace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fvtrain import RunError, UsageError
from fvtrain.cli.arguments import add_nproc, at_most, positive
from fvtrain.cli.relaunch import relaunch_on_ranks
from fvtrain.system.outputs import make_folder
from fvtrain_plugins.commands.arguments import MAX_FRAMES, source_parser
from fvtrain_plugins.data.prompt_files import PromptFile

if TYPE_CHECKING:
    from fvtrain import Run
    from fvtrain_plugins.evaluation.scores import Rows

JUDGED_SAMPLES, SEEDS = 960, 4
RECORDED = ("source", "raw", "prompts", "clips", "limit", "against", "samples", "seed", "set")


def main(arguments: list[str]) -> int:
    from fvtrain.parallel.devices import refuse_idle_gpus
    from fvtrain.training.threads import using_threads

    options = _parse(arguments)
    relaunch_on_ranks(["eval", *arguments], options.nproc)
    prompts = PromptFile(options.prompts.expanduser()) if options.prompts else None

    from fvtrain_plugins.api import sampler_of
    from fvtrain_plugins.sampling.source import open_for_scoring

    by_features = bool(options.prompts or options.clips)
    clips = json.dumps(str(options.clips), ensure_ascii=False)
    overrides = options.set + ([f"plugins.scores.clips={clips}"] if options.clips else [])
    run = open_for_scoring(options.source, options.raw, overrides, by_features)
    refuse_idle_gpus(run.settings.run.device)
    sampler = sampler_of(run).sampler
    schedules = list(dict.fromkeys(options.schedule or sampler.usual_schedules))
    for schedule in schedules:
        sampler.check_schedule(schedule)
    if options.frames:
        _check_length(run, options.frames)
    folder = _folder_for_records(run, options)
    if run.ranks.world > 1:
        run.ranks.connect()
    with using_threads(run.settings.run.threads):
        if by_features:
            rows, inputs = _by_features(run, options, prompts, schedules)
        else:
            rows, inputs = _by_judge(run, options, schedules), {}
    run.ranks.disconnect()
    if run.is_main:
        _publish(run, options, folder, rows, inputs)
    return 0


def _parse(arguments: list[str]) -> Namespace:
    parser = source_parser("eval", __doc__)
    add = parser.add_argument
    add("--prompts", type=Path, metavar="FILE", help="prompts, and any images, to make videos from")
    text = "compare with these clips, not the teacher's. Without --prompts, take their captions"
    add("--clips", type=Path, metavar="PATH", help=text)
    text = "make videos from text alone, though --prompts names images or clips"
    add("--ignore-images", action="store_true", help=text)
    add("--limit", type=positive, metavar="N", help="take only the first N prompts")
    text = "may be repeated (default: all F, as trained, F--F beside a Predictor, and F)"
    add("--schedule", action="append", help=text)
    text = "the schedule of the paired distance (default: all F, if it is among them)"
    add("--against", metavar="SCHEDULE", help=text)
    text = f"for each schedule (default: {SEEDS} for each prompt, or {JUDGED_SAMPLES} for a judge)"
    add("--samples", type=at_most(10**6), metavar="N", help=text)
    text = "make videos this long, and score their start, their end and the drift between them"
    add("--frames", type=at_most(MAX_FRAMES), metavar="N", help=text)
    add("--seed", type=int, default=0, metavar="N")
    add("--json", action="store_true", help="print JSON in place of a table")
    text = "gets the scores and their chart (default: a run folder's eval/)"
    add("--output", type=Path, metavar="DIR", help=text)
    add_nproc(parser)
    options = parser.parse_args(arguments)
    if (options.limit or options.against) and not (options.prompts or options.clips):
        raise UsageError("--limit and --against go with --prompts or --clips")
    if options.ignore_images and not options.prompts:
        raise UsageError("--ignore-images goes with --prompts")
    return options


def _check_length(run: Run, frames: int) -> None:
    from fvtrain_plugins.api import image_fields, sampler_of
    from fvtrain_plugins.sampling.long_video import clip_frames

    if sampler_of(run).causal is None or image_fields(run):
        raise UsageError("--frames needs a causal model that starts from text alone")
    if frames <= clip_frames(run):
        raise UsageError(f"--frames must be more than the {clip_frames(run)} that are scored")


def _by_judge(run: Run, options: Namespace, schedules: list[str]) -> Rows:
    from fvtrain_plugins.evaluation.scores import evaluate, judge_of

    if judge_of(run) is None:
        raise UsageError(f"{options.source} has no judge; give --prompts FILE, or --clips PATH")
    run.call("setup")
    return evaluate(run, schedules, options.samples or JUDGED_SAMPLES, options.seed, options.frames)


def _by_features(
    run: Run, options: Namespace, file: PromptFile | None, schedules: list[str]
) -> tuple[Rows, dict[str, Any]]:
    """The scores, and for their record what the options leave open."""
    from fvtrain_plugins.api import sampler_of
    from fvtrain_plugins.data import image_prompts
    from fvtrain_plugins.evaluation.sample_set import SampleSet, images_in
    from fvtrain_plugins.evaluation.scores import batch_size, evaluate_by_features
    from fvtrain_plugins.evaluation.scores_plugin import SCORES
    from fvtrain_plugins.sampling.source import refuse_unlearned_images

    scores, sampler = run.get(SCORES), sampler_of(run).sampler
    if file is None:
        listed = image_prompts.prompts_of_clips(run, scores.clips)
    elif options.ignore_images:
        listed = [image_prompts.PromptWithImages(prompt) for prompt in file.prompts]
    else:
        listed = image_prompts.prompts_in(run, file, "--ignore-images")
    asked = list(dict.fromkeys(listed))
    if file and len(asked) < len(listed):
        run.note(f"{len(listed) - len(asked)} repeated prompts count once")
    asked = asked[: options.limit]
    samples = options.samples or SEEDS * len(asked)
    scores.check_size(asked, samples)
    image_prompts.check(
        run, asked, str(options.prompts or options.clips), "--prompts with their columns"
    )
    refuse_unlearned_images(run, max(len(cue.images) for cue in asked))
    against = options.against or sampler.full_schedule
    if options.against:
        sampler.check_schedule(against)
        schedules = list(dict.fromkeys([*schedules, against]))
    run.call("setup")
    prompts, images = [cue.prompt for cue in asked], images_in(run, asked)
    image_prompts.note_cut_prompts(run, prompts)
    wanted = SampleSet.cycling(run, prompts, samples, options.seed, batch_size(run), images)
    rows = evaluate_by_features(wanted, schedules, against, options.frames)
    inputs: dict[str, Any] = {
        "prompts_digest": hashlib.sha256(json.dumps(prompts).encode()).hexdigest()[:16],
        "features": scores.measurer.fingerprint(),
    }
    return rows, inputs | ({"clips_left_out": scores.left_out} if scores.clips else {})


def _folder_for_records(run: Run, options: Namespace) -> Path | None:
    """Asked before the work, which may take hours."""
    from fvtrain_plugins.api import CHECKPOINT

    source, checkpoint = Path(options.source).expanduser(), run.find(CHECKPOINT)
    is_run_folder = checkpoint and checkpoint.path.parent.resolve() == source.resolve()
    if not options.output and not is_run_folder:
        return None
    try:
        folder = make_folder(options.output or source / "eval")
        if not os.access(folder, os.W_OK | os.X_OK):
            raise UsageError(f"{folder} is read-only")
    except UsageError as error:
        raise UsageError(f"{error}; give the scores another folder with --output") from None
    return folder


def _publish(
    run: Run, options: Namespace, folder: Path | None, rows: Rows, inputs: dict[str, Any]
) -> None:
    from fvtrain_plugins.api import CHECKPOINT
    from fvtrain_plugins.evaluation.eval_records import store
    from fvtrain_plugins.evaluation.score_rows import for_json
    from fvtrain_plugins.evaluation.scores import score_table

    checkpoint, path = run.find(CHECKPOINT), None
    asked = (*RECORDED, "frames") if options.frames else RECORDED
    try:
        if folder:
            step = checkpoint.state["student_step"] if checkpoint else None
            path = store(folder, step, {n: getattr(options, n) for n in asked}, inputs, rows)
    except OSError as error:
        raise RunError(f"the scores are not stored: {error}") from None
    finally:
        print(json.dumps(for_json(rows)) if options.json else score_table(rows), flush=True)
    if path:
        run.note(f"the scores are in {path}, and their chart in {path.with_suffix('.svg').name}")
