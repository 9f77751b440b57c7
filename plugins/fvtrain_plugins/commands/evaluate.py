"""Score a model's videos, and say what each schedule costs.

With --prompts or --clips, any model is scored by the features of pretrained networks. Without, the
model's own judge scores it, as nano's does. Under --nproc, torchrun or srun, ranks share the work.
"""

from __future__ import annotations

import json
import os
from argparse import Namespace
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING

import fvtrain
from fvtrain import UsageError, add_nproc, at_most, make_folder, positive
from fvtrain_plugins.commands.arguments import MAX_FRAMES, source_parser
from fvtrain_plugins.data.prompt_files import PromptFile
from fvtrain_plugins.launch.local import launch

if TYPE_CHECKING:
    from fvtrain import Run
    from fvtrain_plugins.evaluation.scores import Rows

JUDGED_SAMPLES, SEEDS = 960, 4
FORMAT_VERSION = 1


def main(arguments: list[str]) -> int:
    options = _parse(arguments)
    if options.nproc > 1 and "RANK" not in os.environ:
        return launch(["eval", *arguments], options.nproc)
    prompts = PromptFile(options.prompts.expanduser()) if options.prompts else None

    from fvtrain_plugins.api import sampler_of
    from fvtrain_plugins.evaluation.scores import score_table
    from fvtrain_plugins.sampling.source import open_for_scoring

    by_features = bool(options.prompts or options.clips)
    clips = json.dumps(str(options.clips), ensure_ascii=False)
    overrides = options.set + ([f"plugins.scores.clips={clips}"] if options.clips else [])
    run = open_for_scoring(options.source, options.raw, overrides, by_features)
    fvtrain.refuse_idle_gpus(run.settings.run.device)
    sampler = sampler_of(run).sampler
    schedules = list(dict.fromkeys(options.schedule or sampler.usual_schedules))
    for schedule in schedules:
        sampler.check_schedule(schedule)
    if options.frames:
        _check_length(run, options.frames)
    if options.output:
        make_folder(options.output)
    if run.ranks.world > 1:
        run.ranks.connect()
    with fvtrain.using_threads(run.settings.run.threads):
        if by_features:
            rows = _by_features(run, options, prompts, schedules)
        else:
            rows = _by_judge(run, options, schedules)
    if run.is_main:
        print(json.dumps(rows) if options.json else score_table(rows), flush=True)
        _store(run, options, rows)
    run.ranks.disconnect()
    return 0


def _parse(arguments: list[str]) -> Namespace:
    parser = source_parser("eval", __doc__)
    add = parser.add_argument
    add("--prompts", type=Path, metavar="FILE", help="prompts, and any images, to make videos from")
    text = "compare with these clips, not the teacher's. Without --prompts, take their captions"
    add("--clips", type=Path, metavar="PATH", help=text)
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
) -> Rows:
    from fvtrain_plugins.api import sampler_of
    from fvtrain_plugins.data import cues
    from fvtrain_plugins.evaluation.sample_set import SampleSet, images_in
    from fvtrain_plugins.evaluation.scores import batch_size, evaluate_by_features
    from fvtrain_plugins.evaluation.scoring import SCORES

    scores, sampler = run.get(SCORES), sampler_of(run).sampler
    listed = cues.cues_in(run, file) if file else cues.cues_of_clips(run, scores.clips)
    asked = list(dict.fromkeys(listed))
    if file and len(asked) < len(listed):
        run.note(f"{len(listed) - len(asked)} repeated prompts count once")
    asked = asked[: options.limit]
    samples = options.samples or SEEDS * len(asked)
    scores.check_size(asked, samples)
    cues.check(run, asked, str(options.prompts or options.clips), "--prompts with their columns")
    against = options.against or sampler.full_schedule
    if options.against:
        sampler.check_schedule(against)
        schedules = list(dict.fromkeys([*schedules, against]))
    run.call("setup")
    prompts, images = [cue.prompt for cue in asked], images_in(run, asked)
    wanted = SampleSet.cycling(run, prompts, samples, options.seed, batch_size(run), images)
    return evaluate_by_features(wanted, schedules, against, options.frames)


def _store(run: Run, options: Namespace, rows: Rows) -> None:
    """Under the next free number, so that no earlier result is lost."""
    from fvtrain_plugins.api import CHECKPOINT
    from fvtrain_plugins.report.cost_chart import cost_chart
    from fvtrain_plugins.report.score_rows import at_the_end

    source, checkpoint = Path(options.source).expanduser(), run.find(CHECKPOINT)
    is_run_folder = checkpoint and checkpoint.path.parent.resolve() == source.resolve()
    if not options.output and not is_run_folder:
        return
    folder = options.output.expanduser() if options.output else source / "eval"
    asked: tuple[str, ...] = (
        "source",
        "raw",
        "prompts",
        "clips",
        "limit",
        "against",
        "samples",
        "seed",
        "set",
    )
    if options.frames:
        asked += ("frames",)
    record = {
        "format_version": FORMAT_VERSION,
        "step": checkpoint.state["student_step"] if checkpoint else None,
        "options": {name: getattr(options, name) for name in asked},
        "scores": rows,
    }
    try:
        folder.mkdir(exist_ok=True)
        paths = (folder / f"eval_{number:03d}.json" for number in count())
        path = next(path for path in paths if not path.exists())
        with path.open("x") as file:
            json.dump(record, file, indent=1, default=str)
        path.with_suffix(".svg").write_text(cost_chart(at_the_end(rows)), encoding="utf-8")
    except OSError as error:
        run.note(f"warning: the scores are not stored: {error}")
        return
    run.note(f"the scores are in {path}, and their chart in {path.with_suffix('.svg').name}")
