"""Time and peak memory of opening a Parquet dataset and reading an epoch, as it grows tenfold.

All row groups lie in one file, whose footer lists them all. Each measurement has its own process.
"""

import multiprocessing
import time
from argparse import ArgumentParser
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory

import pyarrow as pa
import pyarrow.parquet as pq
import torch

import fvtrain
from fvtrain_plugins.data import columns
from measuring import hardware

ROWS = 4  # in a row group, and in a batch
LATENTS, TEXT = (12, 6, 4, 4), (2, 16)  # nano's


def write_dataset(path: Path, groups: int) -> None:
    schema = columns.VIDEO_SCHEMA
    with pq.ParquetWriter(path, schema, compression="zstd", write_page_checksum=True) as writer:
        for group in range(groups):
            rows = [
                {"id": f"{group}_{row}", "caption": f"clip {row} of group {group}"}
                | columns.pack("vae_latent", torch.randn(LATENTS))
                | columns.pack("text_embedding", torch.randn(TEXT))
                for row in range(ROWS)
            ]
            writer.write_table(pa.Table.from_pylist(rows, schema))


def peak_mib() -> float:
    status = Path("/proc/self/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) / 1024


def measure(path: Path, groups: int, buckets: bool) -> dict[str, float]:
    torch.set_num_threads(1)
    overrides = [
        f"run={{steps={groups}, global_batch={ROWS}, device='cpu'}}",
        "plugins.nano_videos.enabled=false",
        f"plugins.parquet={{path='{path}', buckets={str(buckets).lower()}}}",
    ]
    run = fvtrain.Run(fvtrain.load_recipe("finetune", overrides), check=False)
    started = time.process_time()
    run.implementers("check")["parquet"]()
    figures = {"open, s": time.process_time() - started, "peak when open, MiB": peak_mib()}
    started = time.process_time()
    for step in range(1, groups + 1):
        _ = run.batches(step)[-1][0].data
    figures["read a row group, ms"] = (time.process_time() - started) / groups * 1000
    return figures | {"peak after an epoch, MiB": peak_mib()}


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--groups", type=int, default=200)
    fewer = parser.parse_args().groups
    print(f"{hardware(torch.device('cpu'))}; times are CPU times")
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["fvtrain_plugins.data.parquet", "fvtrain_plugins.wan.plugin"])
    with (
        TemporaryDirectory() as scratch,
        ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool,
    ):
        paths = {groups: Path(scratch, f"{groups}.parquet") for groups in (fewer, 10 * fewer)}
        for groups, path in paths.items():
            write_dataset(path, groups)
        for buckets in (False, True):
            small, large = (
                pool.submit(measure, path, groups, buckets).result()
                for groups, path in paths.items()
            )
            print(f"{'with' if buckets else 'without'} buckets, {fewer} and {10 * fewer} groups:")
            for name in small:
                ratio = large[name] / small[name]
                print(f"  {name:<26}{small[name]:9.2f}{large[name]:9.2f}{ratio:8.2f}×")


if __name__ == "__main__":
    main()
