"""Trains `i2v_dmd` on several seeds, and scores how well each keeps images that it never saw.

Beside them stand its teacher, and a model that is not shown the image.
"""

from argparse import ArgumentParser
from contextlib import redirect_stdout
from pathlib import Path
from sys import stderr

import torch

from fvtrain import Run, load_recipe, train
from fvtrain.cli.arguments import add_overrides
from fvtrain_plugins.api import sampler_of
from fvtrain_plugins.evaluation.scores import evaluate, score_table
from fvtrain_plugins.nano.image_judge import SwerveImages
from fvtrain_plugins.sampling.request import Request
from fvtrain_plugins.sampling.source import open_source

SAMPLES = 960


def loaded(source: str, *overrides: str) -> Run:
    run = open_source(source, overrides=overrides)
    run.call("setup")
    return run


def scores(run: Run) -> dict[str, float]:
    schedule = sampler_of(run).sampler.default_schedule
    return evaluate(run, [schedule], SAMPLES)[schedule]


def scores_from_text_alone(run: Run) -> dict[str, float]:
    judge, sampler = SwerveImages(), sampler_of(run).sampler
    prompts = list(judge.prompts) * (SAMPLES // len(judge.prompts))
    videos = Request.of(run, prompts, seed=0).videos(sampler, sampler.default_schedule)
    images = torch.stack([judge.image(number) for number in range(SAMPLES)])
    return judge.summarise(judge.measure(videos, prompts, images), prompts)


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--output", type=Path, default=Path("runs/image_to_video"), metavar="DIR")
    add_overrides(parser)
    options = parser.parse_args()
    rows = {
        "not shown the image": scores_from_text_alone(loaded("predictor_v4_joint")),
        "teacher, 16 steps": scores(
            loaded("i2v_dmd", "plugins.sampler={steps=16, solver='euler'}")
        ),
        "teacher, 4 steps": scores(loaded("i2v_dmd")),
    }
    for seed in options.seeds:
        settings = [f"run.seed={seed}", "plugins.before_after.enabled=false", *options.set]
        folder = options.output / f"seed_{seed}"
        with redirect_stdout(stderr):
            train(load_recipe("i2v_dmd", settings), folder, resume="auto")
        rows[f"i2v_dmd, seed {seed}"] = scores(loaded(str(folder)))
    print(score_table(rows))


if __name__ == "__main__":
    main()
