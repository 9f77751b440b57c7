"""The `--from` flag. The argument parser loads this module, so it must stay quick to import."""

import json


def override_for(runs: list[str]) -> str:
    """The `--set` assignment that starts the roles from `runs`."""
    paths = json.dumps(runs, ensure_ascii=False)
    return f"plugins.stored_weights={{enabled = true, runs = {paths}}}"
