"""The kernel stays small enough to see at a glance."""

from pathlib import Path

import fvtrain


def test_the_top_folder_has_at_most_12_modules():
    modules = [path.name for path in Path(fvtrain.__file__).parent.glob("*.py")]
    assert "run.py" in modules and len(modules) <= 12, modules
