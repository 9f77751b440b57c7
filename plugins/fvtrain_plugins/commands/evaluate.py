"""Score a model's videos, and say what each schedule costs.

With --prompts or --clips, any model is scored by the features of pretrained networks. Without, the
model's own judge scores it, as nano's does. Under --nproc, torchrun or srun, ranks share the work.
"""

from pathlib import Path

from fvtrain.cli.arguments import add_nproc, at_most, positive
from fvtrain.cli.relaunch import relaunch_on_ranks
from fvtrain_plugins.commands.arguments import MAX_FRAMES, source_parser
from fvtrain_plugins.evaluation.options import JUDGED_SAMPLES, SEEDS, EvalOptions


def main(arguments: list[str]) -> None:
    parser = source_parser("eval", __doc__)
    add = parser.add_argument
    add("--prompts", type=Path, metavar="FILE", help="prompts, and any images, to make videos from")
    text = "compare with these clips, not the teacher's. Without --prompts, take their captions"
    add("--clips", type=Path, metavar="PATH", help=text)
    text = "make videos from text alone, though --prompts names images or clips"
    add("--ignore-images", action="store_true", help=text)
    add("--limit", type=positive, metavar="N", help="take only the first N prompts")
    text = "may be repeated (default: all F, as trained, F--F beside a Predictor, and F)"
    add("--schedule", dest="schedules", action="append", default=[], metavar="SCHEDULE", help=text)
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
    flags = vars(parser.parse_args(arguments))
    nproc, overrides = flags.pop("nproc"), flags.pop("set")
    options = EvalOptions(**flags, overrides=overrides)
    relaunch_on_ranks(["eval", *arguments], nproc)

    from fvtrain_plugins.evaluation.eval import evaluate_source

    evaluate_source(options)
