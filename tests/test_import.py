import shlex
import subprocess
import tomllib
from pathlib import Path

import pytest
import torch
from diffusers.optimization import get_scheduler
from diffusers.training_utils import compute_density_for_timestep_sampling
from hypothesis import given
from hypothesis import strategies as st

from fvtrain import UsageError
from fvtrain.config.settings import RoleOptions
from fvtrain.roles.role import schedule_factor
from fvtrain_plugins.importing import fastvideo, self_forcing
from fvtrain_plugins.importing.shell import Script
from fvtrain_plugins.importing.validation import validation_error
from fvtrain_plugins.methods.flow_matching import FlowMatching
from helpers import flags
from made_data import video_rows, write_rows

PROMPTS_FOR_PARQUET = ["plugins.parquet.enabled=false", "plugins.prompts.path=prompts.txt"]
TRAIN = "python wan_training_pipeline.py --model_path m"
DISTIL = r"""#!/bin/bash
#SBATCH --nodes=8
export FASTVIDEO_ATTENTION_BACKEND=VIDEO_SPARSE_ATTN
export WANDB_API_KEY=do-not-copy
export MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
touch ran; `touch ran`
MODEL="Wan-AI/Wan2.1-T2V-1.3B-Diffusers"   # it's the small one
NODES=${NODES:-8} PER_NODE=8
training=(
  --max_train_steps 4000 --train_batch_size 1  # per group
  --gradient-accumulation-steps=2
  --num_latent_t 21 --num_height 480 --num_width 832 --num_frames 81
  # --learning_rate 1
  --learning_rate 2e-6 --max_grad_norm 1.0
  --enable_gradient_checkpointing_type "full"
)
training+=(--training_state_checkpointing_steps 500 --ema_start_step 100)
srun torchrun --nnodes $SLURM_JOB_NUM_NODES --nproc_per_node $PER_NODE \
  fastvideo/training/wan_distillation_pipeline.py "${training[@]}" \
  --num_gpus $((NODES * PER_NODE)) --sp_size 2 --hsdp_replicate_dim 8 --hsdp_shard_dim 8 \
  --model_path $MODEL --pretrained_model_name_or_path "$MODEL" \
  --real_score_model_path Wan-AI/Wan2.1-T2V-14B-Diffusers --fake_score_model_path ${MODEL} \
  --data_path "my data:2,more" --seed $(date +%s) --flow_shift 8 --inference_mode False \
  --dmd_denoising_steps '1000,757,522' --real_score_guidance_scale 3.5 --VSA_sparsity 0.8 \
  --simulate_generator_forward --lora_rank 3 --output_dir out 2>&1 | tee log.txt
"""
CONFIG = """
generator_ckpt: checkpoints/ode_init.pt
real_name: Wan2.1-T2V-14B
denoising_step_list: [1000, 750, 500, 250]
warp_denoising_step: true
timestep_shift: 5.0
guidance_scale: 3.0
wandb_key: do-not-copy
sharding_strategy: hybrid_full
lr: 2e-6
lr_critic: 4.0e-07
data_path: prompts/train.txt
total_batch_size: 64
ema_weight: 0.99
ema_start_step: 200
log_iters: 50
dfake_gen_update_ratio: 5
image_or_video_shape: [1, 21, 16, 60, 104]
num_frame_per_block: 3
num_training_frames: 42
model_kwargs:
  timestep_shift: 5.0
  local_attn_size: 12
  sink_size: 3
"""


def lost(printed):
    lines = printed.err.splitlines()
    return sorted(line.split()[3] for line in lines if "not carried over" in line)


def test_a_fastvideo_distillation_script(cli):
    Path("run.sh").write_text(DISTIL, newline="\r\n")
    printed = cli("import", "run.sh")
    recipe = tomllib.loads(printed.out)
    plugins = recipe["plugins"]
    assert not Path("ran").exists() and "do-not-copy" not in printed.out + printed.err
    assert recipe["run"] == {
        "seed": 42,
        "steps": 800,
        "critic_updates": 5,
        "global_batch": 64,
        "micro_batch": 1,
    }
    assert recipe["parallel"] == {"replicate": 8, "shard": 4, "sequence": 2}
    assert recipe["checkpoint"] == {"every": 100, "keep": 1_000_000}
    assert recipe["roles"]["critic"] == {
        "lr": 2e-6,
        "betas": [0.9, 0.999],
        "weight_decay": 0,
        "clip": 1,
        "recompute_every": 1,
    }
    assert plugins["dmd"] == {"shift": 8, "guidance": 4.5, "min_timestep": 200, "max_timestep": 980}
    assert plugins["sampler"].pop("negative_prompt").startswith("Bright tones, overexposed")
    assert plugins["sampler"] == {"steps": [1000, 757, 522], "shift": 1}
    assert plugins["parquet"] == {"path": ["my data", "more"], "weights": [2, 1]}
    assert plugins["ema"] == {"decay": 0.999, "start": 20}
    assert (plugins["vsa"], plugins["wan"]["frames"]) == ({"sparsity": 0.8}, 81)
    assert lost(printed) == [
        "environment",
        "lora_rank",
        "num_frames",
        "output_dir",
        "seed",
    ]

    assert "environment MASTER_ADDR, WANDB_API_KEY:" in printed.err

    Path("dmd.toml").write_text(printed.out)
    Path("prompts.txt").write_text("a cat")
    assert "ranks: 64" in cli("check", "dmd.toml", *flags(PROMPTS_FOR_PARQUET)).out


def test_a_fine_tuning_script_becomes_a_recipe_that_trains(cli, pipeline):
    write_rows("data/part.parquet", video_rows(range(4), shape=(4, 3, 2, 2)))
    Path("prompts.json").write_text('{"data": [{"caption": "a cat"},]}')
    Path("run.sh").write_text(
        f"python wan_training_pipeline.py --pretrained_model_name_or_path {pipeline} "
        "--data_path data --num_latent_t 3 --num_height 16 --num_width 16 --max_train_steps 2 "
        "--learning_rate 1e-3 --lr_scheduler linear --lr_warmup_steps 2 --VSA_sparsity 0.9 "
        "--log_validation --validation_dataset_file prompts.json --validation_sampling_steps 2"
    )
    assert (
        "VSA_sparsity = 0.9: it has no effect" in cli("import", "run.sh", "--output", "a.toml").err
    )
    cli("a.toml", "--output", "out")
    assert '"lr_student": 0.0005' in Path("out/train_log.jsonl").read_text()
    assert Path("out/samples/step_00002/2_steps_prompt0_seed0.mp4").exists()
    assert "never replaced" in cli("import", "run.sh", "--output", "a.toml", status=2).err


def test_a_fastvideo_self_forcing_script(cli):
    Path("run.sh").write_text(
        "torchrun wan_self_forcing_distillation_pipeline.py --data_path data "
        "--model_path Wan-AI/Wan2.1-T2V-1.3B-Diffusers --max_train_steps 600 --flow_shift 5 "
        "--init_weights_from_safetensors ode.safetensors --dfake_gen_update_ratio 3 "
        "--dmd_denoising_steps 1000,750,500,250 --warp_denoising_step --last_step_only True "
        "--num_latent_t 42 --gradient_mask_last_n_frames 21 --real_score_guidance_scale 3 "
        "--lora_training True --lora_rank 8"
    )
    printed = cli("import", "run.sh", "--output", "a.toml")
    recipe = tomllib.loads(Path("a.toml").read_text())
    plugins = recipe["plugins"]
    assert (recipe["run"]["steps"], recipe["run"]["critic_updates"]) == (200, 3)
    del plugins["sampler"]["negative_prompt"]
    assert plugins["sampler"] == {"steps": [1000, 750, 500, 250], "shift": 5, "chunk_frames": 3}
    assert plugins["rollout"] == {"start": "noise", "exit_step": 3}
    assert (plugins["dmd"]["guidance"], plugins["wan"]["frames"]) == (4, 81)
    assert plugins["lora"] == {
        "roles": ["student", "critic"],
        "rank": 8,
        "alpha": 8,
        "targets": ["to_q", "to_k", "to_v", "to_out.0"],
    }
    assert plugins["wan"]["roles"] == {"student": {"weights": "ode.safetensors"}}
    assert lost(printed) == ["gradient_mask_last_n_frames", "num_latent_t"]

    Path("prompts.txt").write_text("a cat")
    assert "allow_bidirectional_start" not in plugins["wan"]
    Path("run.sh").write_text(Path("run.sh").read_text().replace("init_weights", "other"))
    assert "the run is wasted" in cli("import", "run.sh", "--output", "b.toml").err
    assert "critic" in cli("check", "b.toml", *flags(PROMPTS_FOR_PARQUET)).out


def test_a_self_forcing_config(cli):
    Path("dmd.yaml").write_text(CONFIG)
    printed = cli("import", "dmd.yaml")
    recipe = tomllib.loads(printed.out)
    plugins = recipe["plugins"]
    assert "do-not-copy" not in printed.out + printed.err
    assert plugins["dmd"] == {"guidance": 4, "shift": 5}
    assert plugins["ema"] == {"decay": 0.99, "start": 40}
    causal = {"chunk_frames": 3, "window": 12, "sink": 3}
    assert plugins["sampler"] == {"steps": [1000, 750, 500, 250], "shift": 5, **causal}
    assert [recipe["roles"][role]["lr"] for role in ("student", "critic")] == [2e-6, 4e-7]
    assert recipe["run"]["steps"] == 120
    assert recipe["checkpoint"] == {"every": 10, "weights_every": 10}
    assert lost(printed) == ["num_training_frames", "sharding_strategy", "ts_schedule", "wandb_key"]

    Path("dmd.toml").write_text(printed.out)
    for path in map(Path, ("prompts/train.txt", "checkpoints/ode_init.pt")):
        path.parent.mkdir()
        path.write_text("a cat")
    torch.save({"generator": {"model.head.modulation": torch.zeros(1)}}, "checkpoints/ode_init.pt")
    assert "teacher" in cli("check", "dmd.toml").out


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.sh", "echo hello", "found 0"),
        ("a.sh", "\necho 'hello", "line 2: a quote is never closed"),
        ("a.sh", f"{TRAIN} --learning_rate fast", "learning_rate must be a number"),
        ("a.sh", "x v1_preprocess.py --model_path m", "v1_preprocess, which preprocesses"),
        ("a.sh", "fastvideo generate --model-path m", "generate, which makes videos"),
        ("a.sh", "python examples/inference/basic.py", "basic, which makes videos"),
        ("a.sh", "x -m a.ltx2_training_pipeline --model_path m", "trains another model"),
        ("a.sh", "x wangame_distillation_pipeline.py --model_path m", "trains another model"),
        ("a.sh", "x $PROGRAM --model_path m", "none of FastVideo's Wan trainers"),
        ("a.sh", f"{TRAIN}\n{TRAIN}", "found 2"),
        ("a.sh", "bash examples/train/run.sh my.yaml", "keeps its settings in my.yaml"),
        ("a.py", "import fastvideo", "a Python program"),
        ("a.yaml", "model_path: m\nprompt: a cat", "a config for making videos"),
        ("a.yaml", CONFIG + "generator_task: causal_video", "a config of CausVid"),
        ("a.yaml", CONFIG + "generator_type: bidirectional", "a config of Self-Forcing-Plus"),
        ("a.yaml", CONFIG + "reward_weight: 2", "Self-Forcing does not know: reward_weight"),
        ("rolling_forcing_dmd.yaml", CONFIG, "Rolling Forcing's"),
        ("a.sh", "x --model_path m --config dmd.yaml", "keeps its settings in dmd.yaml"),
        ("a.sh", "A=xx\n" + "A=$A$A\n" * 60, "too much text"),
        ("a.yaml", "a: 1\nb: [", "line 2: invalid YAML"),
        ("a.yaml", "a: !!python/object/apply:os.getcwd []", "invalid YAML"),
        ("a.yaml", CONFIG + "distribution_loss: sid", "no Self-Forcing DMD config"),
    ],
)
def test_what_cannot_be_imported_is_named(cli, name, content, message):
    Path(name).write_text(content)
    assert message in cli("import", name, status=2).err


def test_an_image_to_video_script_and_its_environment(cli):
    Path("run.sh").write_text(
        "python v1_preprocess.py --model_path m\nFASTVIDEO_FA4=1; export FASTVIDEO_FA4\nLOCAL=1\n"
        "FASTVIDEO_ATTENTION_BACKEND=ATTN_QAT_TRAIN srun env HF_TOKEN=secret FASTVIDEO_X=secret "
        "torchrun wan_i2v_distillation_pipeline.py --model_path Wan-AI/Wan2.2-I2V-A14B-Diffusers"
    )
    printed = cli("import", "run.sh")
    plugins = tomllib.loads(printed.out)["plugins"]
    assert (plugins["wan"]["images"], plugins["moe_boundary"]) == ("first", {"boundary": 0.9})
    assert plugins["dmd"]["shift"] == 5
    assert lost(printed) == [
        "FASTVIDEO_ATTENTION_BACKEND",
        "FASTVIDEO_FA4",
        "FASTVIDEO_X",
        "environment",
    ]
    assert "ATTN_QAT_TRAIN" in printed.err and "environment HF_TOKEN:" in printed.err
    assert "secret" not in printed.out + printed.err


def test_a_value_set_in_a_branch_is_not_guessed():
    script = f"LR=1\nif [ -n $X ]; then LR=2; fi\n{TRAIN} --learning_rate $LR"
    draft = fastvideo.translate(script, "a.sh")
    assert "lr" not in draft.tables["roles"]["student"]
    assert "Change this before training:\n#   set run.steps" in draft.text()
    assert "set each role's lr" in draft.text()


def script_recipe(trainer, words, model="Wan2.1-T2V-1.3B", before=""):
    """The tables of a script, which must pass the checks that need no data."""
    script = (
        f"{before}\ntorchrun wan_{trainer}_pipeline.py --model_path Wan-AI/{model}-Diffusers "
        "--data_path data --max_train_steps 40 --learning_rate 1e-5 --dmd_denoising_steps 1000,500 "
    )
    tables = fastvideo.translate(script + words, "jobs/a.sh").tables
    assert validation_error(tables) is None
    return tables


def cosine_with_floor(optimizer, warmup, total):
    plain = get_scheduler("cosine", optimizer, None, warmup, total).lr_lambdas[0]
    return lambda step: max(0.3, plain(step))


@pytest.mark.parametrize(
    "schedule",
    [
        "constant_with_warmup",
        "linear",
        "cosine",
        "cosine_with_restarts",
        "polynomial",
        "cosine_with_min_lr",
    ],
)
@pytest.mark.parametrize(
    ("trainer", "role", "updates", "pace"),
    [
        ("training", "student", 40, 1),
        ("distillation", "student", 20, 2),  # its schedule moves on at the critic's updates too
        ("distillation", "critic", 40, 1),
        ("self_forcing_distillation", "student", 20, 1),
        ("self_forcing_distillation", "critic", 40, 1),
    ],
)
def test_rates_are_those_of_the_sources_schedule(schedule, trainer, role, updates, pace):
    """FastVideo's schedules are diffusers', and its warm-up is 10 steps unless it is given."""
    key = "lr_scheduler" if role == "student" else "fake_score_lr_scheduler"
    words = (
        f"--{key} {schedule} --lr_num_cycles 3 --lr_power 1.5 --min_lr_ratio 0.3 "
        "--generator_update_interval 2 --dfake_gen_update_ratio 2"
    )
    script = f"x wan_{trainer}_pipeline.py --model_path m --max_train_steps 40 --learning_rate 1e-5"
    options = RoleOptions(**fastvideo.translate(f"{script} {words}", "a.sh").tables["roles"][role])
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1e-5)
    if schedule == "cosine_with_min_lr":
        theirs = cosine_with_floor(optimizer, 10, 40)
    else:
        theirs = get_scheduler(schedule, optimizer, None, 10, 40, 3, 1.5).lr_lambdas[0]
    assert options.warmup == 10 // pace
    after_warmup = range(options.warmup, updates)
    total = options.schedule_updates or updates
    assert [schedule_factor(options, update, total) for update in after_warmup] == pytest.approx(
        [theirs(update * pace) for update in after_warmup]
    )


@pytest.mark.parametrize("scheme", ["logit_normal", "mode", "cosmap"])
def test_noise_levels_are_those_of_the_sources_draw(scheme):
    words = f"--weighting_scheme {scheme} --logit_mean -0.8 --logit_std 1.5 --precondition_outputs"
    options = FlowMatching.Options(**script_recipe("training", words)["plugins"]["flow_matching"])
    seeded = torch.Generator().manual_seed(0)
    place = compute_density_for_timestep_sampling(scheme, 50_000, -0.8, 1.5, 1.29, "cpu", seeded)
    theirs = torch.linspace(1000, 1, 1000)[(place * 1000).long().clamp(max=999)]
    shares = [0.1, 0.5, 0.8]
    ours = [FlowMatching(options).timestep(share) for share in shares]
    assert ours == pytest.approx(theirs.quantile(torch.tensor(shares)).tolist(), abs=10)
    assert options.target == "x0"


@pytest.mark.parametrize(
    ("model", "shift", "guidance", "negative"),
    [
        ("Wan2.1-T2V-1.3B", 3, 3, "Bright"),
        ("wan2.1-t2v-14b", 5, 5, "Bright"),
        ("Wan2.1-Fun-1.3B-InP", 3, 6, "色调"),
        ("FastWan2.1-T2V-14B-480P", 8, 3, "Bright"),
        ("FastWan2.2-TI2V-5B", 5, 5, "色调"),
        ("SFWan2.1-T2V-1.3B", 5, 6, "色调"),
        ("Wan2.2-T2V-A14B", 12, [4, 3], "色调"),
        ("my-own-T2V-14B", 3, 3, "Bright"),  # any other WanPipeline counts as the 1.3B
    ],
)
def test_a_models_name_decides_what_a_script_leaves_out(model, shift, guidance, negative):
    sampler = script_recipe("training", "", model)["plugins"]["sampler"]
    assert (sampler["shift"], sampler["guidance"]) == (shift, guidance)
    assert sampler["negative_prompt"].startswith(negative)


def test_each_expert_and_role_gets_only_what_the_source_gives_it():
    words = (
        "--init_weights_from_safetensors high.safetensors --init_weights_from_safetensors_2 low/ "
        "--fake_score_model_path Wan-AI/Wan2.1-T2V-1.3B-Diffusers --generator_model_path unused "
        "--betas 0,0.99 --ema_decay 0 --dmd_denoising_steps 999,500,0"
    )
    recipe = script_recipe("distillation", words, "Wan2.2-T2V-A14B")
    plugins = recipe["plugins"]
    assert plugins["wan"]["roles"] == {
        "critic": {"model": "Wan-AI/Wan2.1-T2V-1.3B-Diffusers"},
        "student_high": {"weights": "high.safetensors"},
        "student_low": {"model": "low/"},
    }
    assert plugins["moe_boundary"] == {"boundary": 0.875, "roles": ["student", "teacher"]}
    assert {name: (role["betas"], role.get("clip")) for name, role in recipe["roles"].items()} == {
        "student": ([0, 0.99], 0),
        "student_low": ([0.9, 0.999], None),
        "critic": ([0.9, 0.999], 0),
    }
    assert "ema" not in plugins and plugins["sampler"]["steps"] == [1000, 500]


@pytest.mark.parametrize(
    ("words", "model", "targets"),
    [
        ("--lora_target_modules to_q ffn", "Wan2.1-T2V-1.3B", "to_q ffn.net.0.proj ffn.net.2"),
        ("", "Wan2.1-I2V-14B-480P", "to_q to_k to_v to_out.0 add_k_proj add_v_proj"),
    ],
)
def test_lora_targets_are_parts_of_names(words, model, targets):
    recipe = script_recipe("training", f"{words} --lora_training True --lora_rank 4", model)
    assert recipe["plugins"]["lora"]["targets"] == targets.split()


def test_a_ramp_of_sparsity_ends_where_the_sources_does():
    words = "--VSA_sparsity 0.8 --VSA_decay_rate 0.03 --VSA_decay_interval_steps 3"
    backend = "export FASTVIDEO_ATTENTION_BACKEND=VIDEO_SPARSE_ATTN"
    vsa = script_recipe("distillation", words, before=backend)["plugins"]["vsa"]
    # A step is five of theirs, and the run has only eight.
    assert vsa == {"sparsity": 0.78, "interval": 1, "rate": 0.05, "allow_unfinished_ramp": True}


def test_a_batch_script_knows_its_nodes_and_its_own_folder():
    words = (
        "--num_gpus 8 --sp_size 1 --hsdp_replicate_dim $SLURM_JOB_NUM_NODES --hsdp_shard_dim 8 "
        '--log_validation --validation_dataset_file "$(dirname "$0")/v.json"'
    )
    recipe = script_recipe("training", words, before="#SBATCH --time=1 --nodes=4")
    assert recipe["run"]["global_batch"] == 32
    assert recipe["plugins"]["validation"]["path"] == "jobs/v.json"


WORDS = st.text("ab -_=,$\"'\\#(;é", max_size=6)


@given(st.lists(WORDS, max_size=3), WORDS, st.sampled_from(["$V", '"$V"', '"x${V}y"', "${U:-z}"]))
def test_words_are_those_that_bash_sees(array, value, use):
    script = (
        f"V={shlex.quote(value)}\nA=(\n{shlex.join(array)} # a comment\n)\n"
        f'printf "%s\\n" first "${{A[@]}}" \\\n {use} {shlex.quote(value)}'
    )
    seen = subprocess.run(["bash", "-c", script], capture_output=True, text=True, check=True)
    assert Script(script, "a.sh").commands[0][2:] == seen.stdout.split("\n")[:-1]


@given(st.sampled_from([(fastvideo, DISTIL), (self_forcing, CONFIG)]), st.data())
def test_a_damaged_file_gives_a_recipe_or_a_message(case, data):
    trainer, source = case
    start = data.draw(st.integers(0, len(source)))
    end = start + data.draw(st.integers(0, 12))
    damaged = source[:start] + data.draw(st.text(max_size=4) | WORDS) + source[end:]
    try:
        text = trainer.translate(damaged, "file").text()
    except UsageError as error:
        assert str(error).startswith("file")
    else:
        assert "wan" in tomllib.loads(text)["plugins"]
