# What the scripts of sweeps share. Each takes patterns of its sweeps' names, such as 'gan/*'.

here=$(dirname "${BASH_SOURCE[0]}")
patterns=("${@:-*}")

is_chosen() {
    local pattern
    for pattern in "${patterns[@]}"; do
        # shellcheck disable=SC2053  # it is a pattern
        if [[ $1 == $pattern ]]; then return; fi
    done
    return 1
}

# sweep NAME RECIPE FLAGS...: train and score into $output/NAME, and write its table there.
sweep() {
    is_chosen "$1" || return 0
    train "$@"
    table "$1"
}

# best_of EVERY SCHEDULE NAME RECIPE FLAGS...: the same, but score each run's best checkpoint.
best_of() {
    is_chosen "$3" || return 0
    train "${@:3}" --set "checkpoint={every=$1, keep=1000}" --no-eval
    python "$here/best_checkpoint.py" "$output/$3" "$2"
    table "$3"
}

# tuned RATES NAME RECIPE FLAGS...: try the student's RATES on one seed, and the best on three more.
tuned() {
    is_chosen "$2" || return 0
    train "$2/rates" "${@:3}" --grid "roles.student.lr=$1"
    table "$2/rates"
    local best
    best=$(python "$here/best_rate.py" "$output/$2/rates/table.csv")
    train "$2/best" "${@:3}" --set "roles.student.lr=$best" --set run.seed=1 --seeds 3
    table "$2/best"
}

train() {
    fvtrain sweep "${@:2}" --output "$output/$1" --set run.threads=1 --set run.log_every=1 \
        --set=plugins.{before_after,validation,collapse_watch}.enabled=false
}

table() {
    fvtrain report "$output/$1" --output "$output/$1/report.html" --csv "$output/$1/table.csv"
}
