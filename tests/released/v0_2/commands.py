"""The command lines behind what release 0.2 stored. Their paths start from the archive's folder."""

from helpers import MAIN, flags, quick
from released.commands import EMA, TINY, UNTRAINED

STOP = 2
NO_NANO = [f"plugins.{name}.enabled=false" for name in ("nano", "nano_videos")]
STOCK = "plugins.wan={model='./pipeline', frames=5, height=32, width=32}"
FROM_IMAGES = "plugins.wan={model='./image_pipeline', frames=5, height=32, width=32}"
SHORT = ["run.steps=4", "run.global_batch=2"]
# Every run is stopped by a signal, so its checkpoint holds shards alone.
COMMANDS = {
    "main_job": [MAIN, *flags(quick(*TINY, EMA, *UNTRAINED))],
    "lora": ["dmd_lora", *flags(quick(*TINY, EMA, "plugins.lora={rank=2, alpha=6}"))],
    "long_tuning": ["long_tuning", *flags(quick(*TINY, EMA, UNTRAINED[0]))],
    "buckets": ["finetune", *flags(quick(*SHORT, *NO_NANO, STOCK, "plugins.parquet.path=dataset"))],
    "images": [
        "dmd",
        *flags(quick(*SHORT, *NO_NANO, EMA, FROM_IMAGES, "plugins.prompts.path=images.csv")),
        *flags(["plugins.dmd.guidance=5"]),
    ],
}
RANKS = {"main_job": 2}
PREPROCESS = ["preprocess", "clips", "--model", "./pipeline", "--height", 32, "--width", 32]
PREPROCESS += ["--buckets", "--lengths", "9,5", "--output", "dataset"]
EVAL = ["eval", "main_job", "--samples", 48, "--schedule", "FPPP"]
VBENCH = ["sample", "lora", "--vbench", "--prompt", "a red disc moving up", "--output", "vbench"]
