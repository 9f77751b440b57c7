"""Score a model's samples with its judge."""

import json

import fvtrain
from fvtrain import UsageError, at_most
from fvtrain_plugins.commands.arguments import source_parser


def main(arguments: list[str]) -> None:
    parser = source_parser("eval", __doc__)
    add = parser.add_argument
    add("--schedule", action="append", help="may be repeated (default: all F, as trained, and F)")
    add("--samples", type=at_most(10**6), default=960, metavar="N", help="for each schedule")
    add("--seed", type=int, default=0, metavar="N")
    add("--json", action="store_true", help="print JSON in place of a table")
    options = parser.parse_args(arguments)

    from fvtrain_plugins.api import JUDGE, sampler_of
    from fvtrain_plugins.evaluation.scores import evaluate, score_table, usual_schedules
    from fvtrain_plugins.sampling.source import open_source

    run = open_source(options.source, raw=options.raw, overrides=options.set)
    if run.find(JUDGE) is None:
        raise UsageError(
            f"{options.source} has no judge; eval needs a plugin that provides 'judge'"
        )
    fvtrain.refuse_idle_gpus(run.settings.run.device)
    sampler = sampler_of(run).sampler
    schedules = list(dict.fromkeys(options.schedule or usual_schedules(sampler)))
    for schedule in schedules:
        sampler.check_schedule(schedule)
    run.call("setup")
    with fvtrain.using_threads(run.settings.run.threads):
        scores = evaluate(run, schedules, options.samples, options.seed)
    print(json.dumps(scores) if options.json else score_table(scores))
