"""What training checks of a dataset, however it is opened, and what it takes from it."""

import json
import shutil
from pathlib import Path

import av
import numpy as np
import pyarrow.parquet as pq
import pytest

from fvtrain import Run, UsageError, load_recipe
from fvtrain_plugins.data.parquet_store import FooterCache
from helpers import build, flags, quick, train
from made_data import noise_clip, noise_image, video_rows, write_clip, write_rows
from shallow import one_block
from test_dataset_reuse import SHARDS, alter, with_model

PARQUET = ("plugins.nano_videos.enabled=false", "plugins.parquet.path=data", "run.global_batch=1")


@pytest.fixture
def preprocess(cli):
    for number in range(2):
        write_clip(f"clips/{number}.mp4", noise_clip(number, 18))
        Path(f"clips/{number}.txt").write_text("a red disc moving left")
    return lambda *more: cli("preprocess", "clips", "--recipe", "finetune", "--output=data", *more)


def checked(*overrides):
    return Run(load_recipe("finetune", quick(*PARQUET, *overrides)))


def with_wan(model, frames=5):
    return "plugins.nano.enabled=false", f"plugins.wan={{model='{model}', frames={frames}}}"


def test_an_unfinished_dataset_is_refused_however_it_is_reached(preprocess):
    preprocess()
    Path("data/skipped.jsonl").unlink()
    shard = SHARDS / "data_chunk_0.parquet"
    Path("chosen").mkdir()
    Path("chosen/a.parquet").symlink_to(shard.resolve())
    Path("linked").symlink_to(SHARDS.resolve())
    Path("mixture").mkdir()
    Path("mixture/part").symlink_to(Path("data").resolve())
    for path in ("data", ".", "mixture", SHARDS.parent, SHARDS, shard, "chosen", "linked"):
        with pytest.raises(UsageError, match=r"(data|part) is not finished"):
            checked(f"plugins.parquet.path='{path}'")
    assert checked("plugins.parquet.allow=['incomplete']").facts["samples"] == 2


def test_a_lost_shard_is_missed_but_not_one_whose_clip_was_skipped(preprocess):
    write_clip("clips/short.mp4", noise_clip(0, 2))
    preprocess()
    assert checked().facts["samples"] == 2
    (SHARDS / "data_chunk_1.parquet").unlink()
    with pytest.raises(UsageError, match=r"data lacks data_chunk_1\.parquet\. Repeat"):
        checked()
    assert checked(f"plugins.parquet.path='{SHARDS}/data_chunk_0.parquet'").facts["samples"] == 1


def test_a_flipped_bit_in_any_column_is_noticed(preprocess):
    preprocess()
    path = SHARDS / "data_chunk_0.parquet"
    whole, group = path.read_bytes(), pq.read_metadata(path).row_group(0)
    chunks = {item.path_in_schema: item for item in map(group.column, range(group.num_columns))}
    for name in ("vae_latent_bytes", "text_embedding_bytes", "caption"):
        damaged = bytearray(whole)
        damaged[chunks[name].data_page_offset + chunks[name].total_compressed_size - 2] ^= 1
        path.write_bytes(damaged)
        with pytest.raises(UsageError, match=r"data_chunk_0\.parquet .*CRC"):
            _ = checked("run.global_batch=2").batches(1)[-1][0].data


@pytest.mark.parametrize(
    ("column", "field"), [("vae_latent", "latents"), ("text_embedding", "text")]
)
def test_a_stored_value_that_is_not_finite_is_named(capsys, column, field):
    rows = video_rows(range(4))
    rows[3][column].flat[5] = np.inf
    write_rows("data/a.parquet", rows, group=2)
    expected = f"a.parquet, row 1 of group 1 ('clip 3'): {field} holds values that are not finite"
    with pytest.raises(UsageError) as refusal:
        _ = checked("run.global_batch=4").batches(1)[-1][0].data
    assert expected in str(refusal.value)
    _ = checked("run.global_batch=4", "run.skip_nonfinite=1").batches(1)[-1][0].data
    assert expected in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize(
    ("part", "name"),
    [("text_encoder", "encoder.block"), ("vae", "encoder.conv_in"), ("image_encoder", "")],
)
def test_training_refuses_data_from_other_encoders(cli, preprocess, image_pipeline, part, name):
    cli(*with_model(image_pipeline("clip")), "--output", "data")
    shutil.copytree(image_pipeline("clip"), "model")
    alter("model", part, name, lambda tensor: tensor.bfloat16())
    build("finetune", *PARQUET, *with_wan("./model"))
    alter("model", part, name)
    with pytest.raises(UsageError, match=f"was made with another {part}"):
        build("finetune", *PARQUET, *with_wan("./model"))
    build("finetune", *PARQUET, *with_wan("./model"), "plugins.parquet.allow=['other_encoders']")


def test_stills_alone_cannot_teach_a_model_that_is_given_them(cli, image_pipeline, pipeline):
    noise_image("clips/a.png", height=16, width=16)
    Path("clips/a.txt").write_text("a still")
    cli(*with_model(image_pipeline("clip")), "--buckets", "--output", "data")
    with pytest.raises(UsageError, match="every sample is a still"):
        checked(*with_wan(image_pipeline("clip")))
    checked(*with_wan(image_pipeline("clip")), "plugins.parquet.allow=['stills']")
    assert "fps" not in checked(*with_wan(pipeline)).facts


def test_images_that_would_go_unused_are_refused(image_pipeline):
    first = {"first_frame_latent": np.zeros((4, 1, 2, 2), np.float32)}
    write_rows("data/a.parquet", video_rows(range(2), (4, 2, 2, 2), **first))
    model = (*with_wan(image_pipeline("replacing")), "plugins.wan={height=32, width=32}")
    with pytest.raises(UsageError, match=r"would go unused\. Set plugins\.wan\.images"):
        checked(*model)
    for choice in ("'first'", "false"):
        checked(*model, f"plugins.wan.images={choice}")


@pytest.mark.slow
def test_a_run_plays_at_its_datas_rate_and_so_do_its_export_and_next_stage(cli, preprocess):
    preprocess("--fps", 12)
    train(one_block("finetune"), "run", *PARQUET, "run.steps=1")
    cli("export", "run", "--output", "export")
    for source in ("run", "export"):
        cli("sample", source, "--prompt", "a red disc moving left", "--output", f"from_{source}")
        with av.open(next(Path(f"from_{source}").glob("*.mp4"))) as video:
            assert video.streams.video[0].average_rate == 12

    def rate_of(recipe, *more):
        printed = cli(
            "check", one_block(recipe), *flags(quick(*more)), "--from", "run", "--json"
        ).out
        return json.loads(printed).get("fps")

    assert rate_of("finetune") == 12
    assert rate_of("dmd") is None  # it comes to move as the stock teacher does
    assert rate_of("dmd", "plugins.wan.roles.teacher.weights=run/latest/student.safetensors") == 12
    assert rate_of("dmd", "plugins.wan.roles.teacher.model=./export") == 12


def test_data_of_two_rates_needs_one_to_be_chosen(preprocess):
    preprocess("--fps", 12)
    preprocess("--fps", 8, "--output", "slow")
    mixed = "plugins.parquet.path=['data', 'slow']"
    with pytest.raises(UsageError, match=r"different frame rates, 12 .* and 8"):
        checked(mixed)
    assert checked(mixed, "plugins.parquet.fps=10").services["family"].codec.fps == 10


@pytest.mark.slow
def test_a_run_that_began_on_data_that_is_now_refused_goes_on(preprocess):
    preprocess()
    overrides = (*PARQUET, "run.steps=2")
    train(one_block("finetune"), "run", *overrides, stop_after=1)
    Path("data/skipped.jsonl").unlink()
    train(one_block("finetune"), "run", *overrides, resume=True)
    assert Path("run/checkpoint_final").is_dir()


def test_a_footer_is_parsed_once_and_a_replaced_file_is_noticed(monkeypatch):
    write_rows("data/a.parquet", video_rows(range(8)), group=1)
    parsed, original = [], pq.ParquetFile

    def spy(path, metadata=None, **options):
        parsed.append(metadata is None)
        return original(path, metadata=metadata, **options)

    monkeypatch.setattr(pq, "ParquetFile", spy)
    run = checked("plugins.parquet.buckets=true")
    assert len({run.batches(step)[-1][0].data["prompts"][0] for step in range(1, 9)}) == 8
    assert sum(parsed) == 1
    footers, path = FooterCache(), Path("data/a.parquet")
    with footers.opened(path):
        write_rows(path, video_rows(range(9)))
    with pytest.raises(UsageError, match="has been replaced"), footers.opened(path):
        pass
