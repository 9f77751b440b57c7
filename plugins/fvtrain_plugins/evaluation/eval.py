"""`fvtrain eval` as a function."""

import json
import os
from pathlib import Path
from typing import Any

from fvtrain import Run, RunError, UsageError
from fvtrain.parallel.devices import refuse_idle_gpus
from fvtrain.system.outputs import make_folder
from fvtrain.training.threads import using_threads
from fvtrain_plugins.api import CHECKPOINT, image_fields, sampler_of
from fvtrain_plugins.data import image_prompts
from fvtrain_plugins.data.digests import json_sha256
from fvtrain_plugins.data.prompt_files import PromptFile
from fvtrain_plugins.evaluation import eval_records, scores
from fvtrain_plugins.evaluation.options import JUDGED_SAMPLES, SEEDS, EvalOptions
from fvtrain_plugins.evaluation.sample_set import SampleSet, cycling_specs, images_in
from fvtrain_plugins.evaluation.score_rows import for_json
from fvtrain_plugins.evaluation.scores import Rows
from fvtrain_plugins.evaluation.scores_plugin import SCORES
from fvtrain_plugins.sampling.long_video import clip_frames
from fvtrain_plugins.sampling.source import open_for_scoring, refuse_unlearned_images

RECORDED_OPTIONS = ("source", "raw", "prompts", "clips", "limit", "against", "samples", "seed")


def evaluate_source(options: EvalOptions) -> Rows:
    """Return each schedule's scores, which the main rank also prints and stores."""
    file = PromptFile(options.prompts.expanduser()) if options.prompts else None
    by_features, overrides = bool(options.prompts or options.clips), list(options.overrides)
    if options.clips:
        clips = json.dumps(str(options.clips), ensure_ascii=False)
        overrides.append(f"plugins.scores.clips={clips}")
    run = open_for_scoring(options.source, options.raw, overrides, by_features)
    refuse_idle_gpus(run.settings.run.device)
    sampler = sampler_of(run).sampler
    schedules = list(dict.fromkeys(options.schedules or sampler.usual_schedules))
    for schedule in schedules:
        sampler.parse(schedule)
    if options.frames:
        _check_length(run, options.frames)
    folder = _folder_for_records(run, options)  # before the work, which may take hours
    if run.ranks.world > 1:
        run.ranks.connect()
    with using_threads(run.settings.run.threads):
        if by_features:
            rows, inputs = _by_features(run, options, file, schedules)
        else:
            rows, inputs = _by_judge(run, options, schedules), {}
    run.ranks.disconnect()
    if run.is_main:
        _store_and_print(run, options, folder, rows, inputs)
    return rows


def _check_length(run: Run, frames: int) -> None:
    if sampler_of(run).causal is None or image_fields(run):
        raise UsageError("--frames needs a causal model that starts from text alone")
    if frames <= clip_frames(run):
        raise UsageError(f"--frames must be more than the {clip_frames(run)} that are scored")


def _by_judge(run: Run, options: EvalOptions, schedules: list[str]) -> Rows:
    if scores.judge_of(run) is None:
        raise UsageError(f"{options.source} has no judge; give --prompts FILE, or --clips PATH")
    run.call("setup")
    return scores.evaluate(
        run, schedules, options.samples or JUDGED_SAMPLES, options.seed, options.frames
    )


def _by_features(
    run: Run, options: EvalOptions, file: PromptFile | None, schedules: list[str]
) -> tuple[Rows, dict[str, Any]]:
    """Return the scores, and the digests of the prompts and the networks for their record."""
    plugin, sampler = run.get(SCORES), sampler_of(run).sampler
    if file is None:
        listed = image_prompts.prompts_of_clips(run, plugin.clips)
    elif options.ignore_images:
        listed = image_prompts.pair_with_images(file.prompts)
    else:
        listed = image_prompts.prompts_in(run, file, "--ignore-images")
    prompts = list(dict.fromkeys(listed))
    if file and len(prompts) < len(listed):
        run.note(f"{len(listed) - len(prompts)} repeated prompts count once")
    prompts = prompts[: options.limit]
    count = options.samples or SEEDS * len(prompts)
    plugin.check_size(prompts, count)
    subject = str(options.prompts or options.clips)
    image_prompts.check(run, prompts, subject, "--prompts with their columns")
    refuse_unlearned_images(run, max(len(images) for _, images in prompts))
    against = options.against or sampler.full_schedule
    if options.against:
        sampler.parse(against)
        schedules = list(dict.fromkeys([*schedules, against]))
    run.call("setup")
    texts, images = [text for text, _ in prompts], images_in(run, prompts)
    image_prompts.note_cut_prompts(run, texts)
    specs = cycling_specs(len(texts), count, options.seed)
    samples = SampleSet(run, texts, specs, scores.batch_size(run), images)
    rows = scores.evaluate_by_features(samples, schedules, against, options.frames)
    inputs: dict[str, Any] = {
        "prompts_digest": json_sha256(texts)[:16],
        "features": plugin.measurer.fingerprint(),
    }
    return rows, inputs | ({"clips_left_out": plugin.left_out} if plugin.clips else {})


def _folder_for_records(run: Run, options: EvalOptions) -> Path | None:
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


def _store_and_print(
    run: Run, options: EvalOptions, folder: Path | None, rows: Rows, inputs: dict[str, Any]
) -> None:
    checkpoint, path = run.find(CHECKPOINT), None
    recorded = {name: getattr(options, name) for name in RECORDED_OPTIONS}
    recorded["set"] = list(options.overrides)
    if options.frames:
        recorded["frames"] = options.frames
    try:
        if folder:
            step = checkpoint.state["student_step"] if checkpoint else None
            path = eval_records.store(folder, step, recorded, inputs, rows)
    except OSError as error:
        raise RunError(f"the scores are not stored: {error}") from None
    finally:
        print(json.dumps(for_json(rows)) if options.json else scores.score_table(rows), flush=True)
    if path:
        run.note(f"the scores are in {path}, and their chart in {path.with_suffix('.svg').name}")
