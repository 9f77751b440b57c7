"""Trains and scores the trials of `predictor_trials.toml`: the Predictor's ideas, and its rivals.

Each takes one core, and several copies of this script can share the work by their patterns.
"""

from fvtrain_plugins.evaluation.scores import score_table
from trials import parse, read_trials, result_of

TRIALS = read_trials("predictor_trials.toml")


def main() -> None:
    options = parse(__doc__, TRIALS, "runs/predictor")
    rows = {}
    for name in options.names:
        result = result_of(TRIALS, name, options.output.resolve(), options.set)
        for schedule, row in result["scores"].items():
            rows[f"{name} {schedule}"] = {
                "error": row["error"],
                **{score: row[score] for score in ("moves", "turns", "diversity")},
                "MFLOP": row["tflop"] * 1e6,
                "trained TFLOP": result["training_tflop"],
            }
    print(score_table(rows))
    if "main/seed_0 FPPP" in rows and any(n.startswith("rival/") for n in rows):
        error = {name: row["error"] for name, row in rows.items()}
        rival = min(
            (n for n in rows if n.startswith("rival/") and n.endswith(" F")),
            key=lambda name: error[name],
        )
        ratio = error["main/seed_0 FPPP"] / error[rival]
        print(f"The Predictor has {ratio:.2f} of the error of the best one-step student, {rival}")


if __name__ == "__main__":
    main()
