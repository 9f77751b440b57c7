"""Score a model's videos, and say what each schedule costs.

With --prompts or --clips, any model is scored by the features of pretrained networks. Without, the
model's own judge scores it, as nano's does. Under --nproc, torchrun or srun, ranks share the work.

Several sources, or a sweep's folder, are all checked first, and are shown in one table.
"""

from pathlib import Path

from fvtrain.cli.arguments import add_nproc
from fvtrain.cli.relaunch import relaunch_on_ranks
from fvtrain_plugins.commands.arguments import add_scoring, source_parser
from fvtrain_plugins.evaluation.options import EvalOptions
from fvtrain_plugins.sweeping.record import is_sweep


def main(arguments: list[str]) -> None:
    parser = source_parser("eval", __doc__, nargs="+")
    add = parser.add_argument
    add_scoring(parser)
    add("--seed", type=int, default=0, metavar="N")
    add("--json", action="store_true", help="print JSON in place of a table")
    text = "gets the scores and their chart (default: a run folder's eval/)"
    add("--output", type=Path, metavar="DIR", help=text)
    add_nproc(parser)
    flags = vars(parser.parse_intermixed_args(arguments))
    nproc, overrides, sources = flags.pop("nproc"), flags.pop("set"), flags.pop("source")
    options = EvalOptions(**flags, source=sources[0], overrides=overrides)
    relaunch_on_ranks(["eval", *arguments], nproc)

    from fvtrain_plugins.evaluation.eval import evaluate_source
    from fvtrain_plugins.sweeping.scoring import evaluate_sources

    if len(sources) == 1 and not is_sweep(Path(sources[0]).expanduser()):
        evaluate_source(options)
    else:
        evaluate_sources(sources, options)
