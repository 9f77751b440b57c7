"""What `preprocess` says when it is done."""

import re
from collections import Counter

from fvtrain_plugins.data.dataset_folder import CROPPED, SKIPPED
from fvtrain_plugins.data.pictures import NOTABLE_CROP
from fvtrain_plugins.preprocessing.writer import DatasetWriter


def summary(writer: DatasetWriter) -> str:
    samples, skipped = writer.samples(), writer.losses("skipped")
    lines = (
        _bucket_table(writer, samples) + _loss_table(writer, skipped) if writer.has_videos else []
    )
    if cuts := [each["tokens_cut"] for each in writer.losses("cropped") if "tokens_cut" in each]:
        lines.append(
            f"{len(cuts)} captions are longer than the model reads, and lost up to {max(cuts)} "
            f"tokens ({writer.output / CROPPED})"
        )
    total = f"{samples.total()} samples in {writer.output}"
    return "\n".join([*lines, f"{total}; {len(skipped)} skipped ({writer.output / SKIPPED})"])


def _bucket_table(writer: DatasetWriter, samples: Counter[tuple[int, ...]]) -> list[str]:
    rows = [
        ((latents - 1) * writer.codec.stride[0] + 1, height, width, count)
        for (latents, height, width), count in sorted(samples.items())
    ]
    header = ("frames", "height", "width", "samples")
    return ["".join(f"{cell:>8}" for cell in row) for row in (header, *rows)]


def _loss_table(writer: DatasetWriter, skipped: list[dict[str, str]]) -> list[str]:
    cropped, listing = writer.losses("cropped"), writer.output / CROPPED
    rows = Counter(f"skipped: {re.split(r'[:,] ', each['reason'])[0]}" for each in skipped)
    if shares := [each["picture_lost"] for each in cropped if "picture_lost" in each]:
        advice = "" if writer.cutting.buckets else "; --buckets keeps their shapes"
        lost = f"{NOTABLE_CROP:.0%} to {max(shares):.0%} of the picture"
        rows[f"cropped by {lost}{advice} ({listing})"] = len(shares)
    if seconds := [each["seconds_unused"] for each in cropped if "seconds_unused" in each]:
        unused = f"{sum(seconds):,.0f} s unused in all"
        rows[f"cut short, with {unused}; --samples-per-clip takes more ({listing})"] = len(seconds)
    lines = [f"{count:>8}  {what}" for what, count in rows.items()]
    return [f"{'files':>8}", *lines] if lines else []
