from collections import Counter
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch

from fvtrain import UsageError
from fvtrain_plugins.model.flow import shifted
from helpers import assert_close_logs, assert_same_run, build, flags, train
from made_data import video_rows, write_rows
from processes import on_ranks
from shallow import one_block
from tiny_pipeline import VAE

PARQUET = (
    "plugins.nano_videos.enabled=false",
    "plugins.prompts.enabled=false",
    "plugins.parquet.path=data",
)


def read(run, steps):
    data = [run.batches(step)[-1][0].data for step in range(1, steps + 1)]
    return {name: [row for part in data for row in part[name]] for name in data[0]}


def test_reads_i2v_files_normalised_cropped_and_padded_and_writes_nothing(pipeline, monkeypatch):
    image = {"clip_feature": np.zeros((257, 8), np.float32), "pil_image": np.zeros(0, np.uint8)}
    write_rows(
        "data/combined_parquet_dataset/worker_0/data_chunk_0.parquet",
        video_rows(range(8), (4, 5, 2, 2), **image),
    )
    before, columns, original = set(Path("data").rglob("*")), set(), pq.ParquetFile.read_row_group

    def spy(file, group, **options):
        columns.update(options["columns"])
        return original(file, group, **options)

    monkeypatch.setattr(pq.ParquetFile, "read_row_group", spy)
    run = build(
        "finetune",
        *PARQUET,
        "plugins.nano.enabled=false",
        f"plugins.wan={{model='{pipeline}', frames=9}}",
    )
    data = read(run, 2)
    mean, deviation = (torch.tensor(VAE[name])[:, None] for name in ("latents_mean", "latents_std"))
    for prompt, latents, text in zip(data["prompts"], data["latents"], data["text"], strict=True):
        number = int(prompt.split()[1])
        torch.testing.assert_close(
            latents[:, :, 0, 0], (number + torch.arange(3) / 100 - mean) / deviation
        )
        assert text[:, 0].tolist() == [number + 1] + [0] * 511
    assert {name.rpartition("_")[0] for name in columns} == {"", "vae_latent", "text_embedding"}
    assert set(Path("data").rglob("*")) == before


def test_weighted_folders_with_new_order_and_dropout_each_epoch():
    write_rows("data/a.parquet", video_rows(range(10)))
    write_rows("more/b.parquet", video_rows(range(10, 17)), group=3)
    options = (
        "plugins.parquet={path=['data', 'more'], weights=[1, 2], caption_dropout=0.5, "
        "shuffle_groups=3}"
    )
    data = read(build(one_block("finetune"), *PARQUET, options), 12)
    numbers = [int(latents[0, 0, 0, 0]) for latents in data["latents"]]
    dropped = [number for number, text in zip(numbers, data["text"], strict=True) if not text.any()]
    assert Counter(numbers[:24]) == Counter(numbers[24:]) == Counter([*range(17), *range(10, 17)])
    assert numbers[:24] != numbers[24:]
    assert 12 < len(dropped) < 36
    assert any(dropped.count(number) == 1 for number in range(10))


def test_a_row_group_is_read_once_an_epoch_and_few_are_held(monkeypatch):
    write_rows("data/a.parquet", video_rows(range(80)))
    reads, original = [], pq.ParquetFile.read_row_group
    monkeypatch.setattr(
        pq.ParquetFile, "read_row_group", lambda f, g, **o: reads.append(g) or original(f, g, **o)
    )
    run = build(one_block("finetune"), *PARQUET, "plugins.parquet.shuffle_groups=3")
    read(run, 20)
    assert sorted(reads) == list(range(20))
    assert len(run.services["data"].store._loaded) == 3


def test_text_only_files_feed_distillation_but_not_fine_tuning(cli):
    text = np.concatenate([np.ones((1, 16), np.float16), np.zeros((511, 16), np.float16)])
    write_rows(
        "data/a.parquet", [{"id": str(n), "text_embedding": text, "caption": "c"} for n in range(4)]
    )
    assert read(build(one_block("dmd"), *PARQUET), 1)["text"][0][:, 0].tolist() == [1, 0]
    assert (
        "a.parquet has no column vae_latent_bytes"
        in cli("check", "finetune", *flags(PARQUET), status=2).err
    )


def test_ode_files_give_the_states_at_the_students_timesteps():
    labels = np.array([shifted(1000 - 1000 * i / 48, 5) for i in range(48)], np.float32)
    after_each_step = np.append(
        labels[1:], np.float32(0)
    )  # every state holds its own true timestep
    states = np.broadcast_to(
        after_each_step[None, :, None, None, None, None], (1, 48, 12, 6, 4, 4)
    ).copy()
    write_rows(
        "data/a.parquet",
        video_rows(range(4), trajectory_latents=states, trajectory_timesteps=labels),
    )
    run = build("ode_init", *PARQUET)
    assert "teacher" not in run.roles
    actual = read(run, 1)["trajectory"][0][:, 0, 0, 0, 0]
    assert actual.tolist() == pytest.approx([1000, 937.5, 2500 / 3, 625, 0], abs=1e-2)
    with pytest.raises(UsageError, match=r"a.parquet.*misses the student's timestep 900"):
        build("ode_init", *PARQUET, "plugins.sampler.shift=3")


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        (video_rows(range(4), (12, 5, 4, 4)), "bad.parquet: latents of 5 frames are too short"),
        (
            video_rows(range(4), (16, 6, 4, 4)),
            "bad.parquet: latents of shape [16, 6, 4, 4] are from another VAE",
        ),
        (video_rows(range(4), (12, 6, 4, 8)), "bad.parquet: latents are 4×8"),
        (
            video_rows(range(4), text_embedding=np.ones((3, 8), np.float32)),
            "bad.parquet: text embeddings",
        ),
        ([{"id": "1", "caption": "c"}], "bad.parquet has no column text_embedding_bytes"),
        (video_rows(range(2)), "10 samples are fewer than a batch of 16"),
        (None, "bad.parquet is not a readable Parquet file"),
    ],
)
def test_bad_data_is_named_before_training(cli, rows, expected):
    write_rows("data/a.parquet", video_rows(range(8)))
    write_rows("data/bad.parquet", rows) if rows else Path("data/bad.parquet").write_text(
        "PAR1 cut short"
    )
    assert expected in cli("finetune", *flags(PARQUET), "--output", "out", status=2).err
    assert not Path("out").exists()


@pytest.mark.slow
def test_resume_and_layouts_hold_on_parquet():
    write_rows("data/a.parquet", video_rows(range(6)))
    overrides = (
        *PARQUET,
        "plugins.parquet.caption_dropout=0.3",
        "plugins.rollout.start=data",
        "run={steps=2, critic_updates=1}",
    )
    train(one_block("dmd"), "whole", *overrides)
    train(one_block("dmd"), "parts", *overrides, stop_after=1)
    train(one_block("dmd"), "parts", *overrides, resume=True)
    assert_same_run("whole", "parts")
    on_ranks(
        2,
        train,
        one_block("dmd"),
        "two",
        *overrides,
        "run.micro_batch=1",
        "checkpoint.enabled=false",
    )
    assert_close_logs("whole", "two")
