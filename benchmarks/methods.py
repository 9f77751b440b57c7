"""Trains and scores `methods_trials.toml`: each newer method beside the simpler one, at equal cost.

Each trial takes one core, and several copies of this script can share the work by their patterns,
such as 'gan/*' or '*/seed_0'.
"""

from statistics import fmean

from fvtrain_plugins.evaluation.score_rows import END
from fvtrain_plugins.evaluation.scores import score_table
from trials import Trial, parse, read_trials, result_of

SEEDS = (0, 1, 2)
RIVALS = {
    "consistency/then_dmd": ["consistency/dmd_alone"],
    "gan/with": ["gan/without"],
    "long/tuned": ["long/before", "long/short_clips"],
    "long/absolute_tuned": ["long/absolute_before"],
}


def for_each_seed(trials: dict[str, Trial]) -> dict[str, Trial]:
    seeded = {}
    for name, trial in trials.items():
        for seed in SEEDS[:1] if trial.get("untrained") or trial.get("one_seed") else SEEDS:
            variant = trial | {"set": [*trial.get("set", []), f"run.seed={seed}"]}
            if "from" in trial:
                variant["from"] = f"{trial['from']}/seed_{seed}"
            seeded[f"{name}/seed_{seed}"] = variant
    return seeded


def main() -> None:
    trials = for_each_seed(read_trials("methods_trials.toml"))
    options = parse(__doc__, trials, "runs/methods")
    rows = {}
    errors: dict[str, list[float]] = {}
    for name in options.names:
        result, trial = result_of(trials, name, options.output.resolve(), options.set), trials[name]
        row = result["scores"][trial["schedules"][0] + (END if "frames" in trial else "")]
        rows[name] = {score: row[score] for score in ("error", "moves", "turns", "diversity")}
        rows[name]["trained TFLOP"] = result["training_tflop"]
        errors.setdefault(name.rpartition("/")[0], []).append(row["error"])
    print(score_table(rows))
    for method, rivals in RIVALS.items():
        for rival in (name for name in rivals if {method, name} <= errors.keys()):
            ratio = fmean(errors[method]) / fmean(errors[rival])
            print(f"{method} has {ratio:.2f} of the error of {rival}")


if __name__ == "__main__":
    main()
