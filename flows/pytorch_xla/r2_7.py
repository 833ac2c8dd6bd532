import shlex
from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path
from typing import Any

from blocks import files, images
from blocks.missing import lacking
from seatrial import LogContains, LogPattern, Test, Threshold, suite

TARGETS = {
    "v2-8": "v2-reserved",
    "v3-8": "v3-reserved",
    "v4-8": "v4-on-demand",
    "v4-32": "v4-on-demand",
    "v5litepod-4": "v5e-reserved",
    "v5p-8": "v5p-reserved",
    "v6e-4": "v6e-on-demand",
}
SPMD = {"XLA_USE_SPMD": "1"}
A_PATH = "a path, from blocks/files.py or -p"

LOGDIR = '--logdir="$SEATRIAL_OUTPUT"'
MNIST = f"pytorch/xla/test/test_train_mp_mnist.py --datadir=/datasets/mnist-data {LOGDIR} --fake_data"
RESNET = "pytorch/xla/test/test_train_mp_imagenet.py --model=resnet50 --log_steps=200"
RESNET_SPMD = "pytorch/xla/test/spmd/test_train_spmd_imagenet.py --model=resnet50 --log_steps=200"
DIFFUSION = (
    "python diffusers/examples/text_to_image/train_text_to_image_xla.py"
    " --pretrained_model_name_or_path={model}"
    " --dataset_name=lambdalabs/naruto-blip-captions --resolution=512 --center_crop --random_flip"
    " --train_batch_size=8 --max_train_steps=20 --learning_rate=1e-06 --mixed_precision=bf16"
    " --output_dir=/tmp/output --dataloader_num_workers=8 --loader_prefetch_size=4"
    " --device_prefetch_size=4 --loader_prefetch_factor=4"
)
# The program runs twice. The warm run's latency is the sixth word of the sixth line from the end.
LLAMA2_INFER = """\
python3 llama/example_text_completion.py True llama/7B ~/spiece.model \
--max_seq_len=2048 --max_gen_len=1000 --max_batch_size=2 --dynamo=openxla 2>&1 | tee output.txt
tail -n 6 output.txt | awk 'NR == 1 { print "warm latency:", $6 }'"""
RUN_CLM = "python transformers/examples/pytorch/language-modeling/run_clm.py"
WIKITEXT = "--dataset_name=wikitext --dataset_config_name=wikitext-2-raw-v1"
LLAMA2_TRAIN = (
    f"{RUN_CLM} --tokenizer_name=gpt2 {WIKITEXT} --per_device_train_batch_size=32"
    " --per_device_eval_batch_size=8 --num_train_epochs=1 --do_train --output_dir=/tmp/output"
    " --overwrite_output_dir --config_name=7B/2B.json --save_strategy=no --logging_strategy=no"
    " --remove_unused_columns=no --spmd_fsdp_sharding --torch_dtype=bfloat16 --dataloader_drop_last=yes"
    " --spmd_grad_chkpt --report_to=none"
)
LLAMA2_TRAIN_ENV = SPMD | {
    "XLA_USE_BF16": "1",
    "XLA_IR_DEBUG": "1",
    "XLA_HLO_DEBUG": "1",
    "BATCH_SIZE": "32",
    "NUM_EPOCH": "5",
    "PROFILE_EPOCH": "2",
    "PROFILE_STEP": "0",
    "PROFILE_DURATION_MS": "20000",
    "TPU_MEGACORE": "megacore_dense",
}
LLAMA3_FLAGS = (
    "--do_train --output_dir=./tmp/test-clm --overwrite_output_dir --config_name=./llama_3/config.json"
    " --cache_dir=./cache --tokenizer_name=./llama_3/tokenizer/ --block_size=8192 --optim=adafactor"
    " --save_strategy=no --logging_strategy=no --fsdp=full_shard --fsdp_config=./llama_3/fsdp_config.json"
    " --torch_dtype=bfloat16 --dataloader_drop_last=yes --flash_attention --max_steps=10"
)
# Hugging Face's Trainer prints the mean loss after its last step. NaN and infinity do not match.
TRAINER_ENDED = LogContains(r"train_loss += +\d")
# Printed only after the last step. The program prints no loss, and exits 0 when its data loader fails.
DIFFUSION_ENDED = LogContains(r"Average step time: \d")


@suite(
    team="pytorch_xla",
    name="pytorchxla-r2-7",
    work_pool="tpu",
    tags=["pytorchxla", "r2-7", "supported", "xlml"],
)
def r2_7(
    llama2_tokenizer_uri: str = files.LLAMA2_TOKENIZER,
    llama2_2b_config_uri: str = files.LLAMA2_2B_CONFIG,
    stable_diffusion_2: str = files.STABLE_DIFFUSION_2,
) -> Iterator[Test]:
    """PyTorch/XLA 2.7 on five generations of TPU, and on V100s."""
    yield from (test.replace(group="torchvision") for test in (*vision_on_tpus(), *vision_on_gpus()))
    yield from (test.replace(group="huggingface") for test in huggingface(stable_diffusion_2))
    llamas = (*llama2(llama2_tokenizer_uri, llama2_2b_config_uri), *llama3())
    yield from (test.replace(group="llama") for test in llamas)
    for tpu in ("v5litepod-4", "v6e-4"):
        yield on_tpu("ci-func", tpu, "ci pallas", "cd pytorch/xla\ntest/tpu/run_tests.sh", hours=3)


def vision_on_tpus() -> Iterator[Test]:
    mnist = on_tpu(
        "mnist-pjrt-func", "v2-8", "tensorboard", f"python3 {MNIST}", hours=1, checks=trains_to(18)
    )
    yield mnist.replace(target="v2-on-demand")

    def resnet(name: str, tpu: str, run: str, after: Test = mnist, hours: int = 2, **fields: Any) -> Test:
        return on_tpu(
            f"resnet50-{name}-fake",
            tpu,
            "tensorboard",
            run,
            hours,
            after=[after],
            checks=trains_to(18),
            **fields,
        )

    train, ddp = f"python3 {RESNET} {LOGDIR} --fake_data", "--ddp --pjrt_distributed"
    yield (v2 := resnet("pjrt", "v2-8", train, hours=3))
    yield resnet("pjrt", "v3-8", train, after=v2)
    yield resnet("pjrt-ddp", "v3-8", f"{train} {ddp}", after=v2)
    yield resnet("pjrt", "v4-8", f"{train} --batch_size=256")
    yield resnet("pjrt-ddp", "v4-8", f"{train} --batch_size=256 {ddp}")
    for sharding in ("batch", "spatial"):
        flags = f"--fake_data --batch_size=256 --sharding={sharding} --batch_size=1024"
        yield resnet(f"spmd-{sharding}", "v4-8", f"python3 {RESNET_SPMD} {LOGDIR} {flags}", env=SPMD)
    for tpu in ("v4-32", "v5litepod-4"):
        yield resnet("pjrt", tpu, f"{train} --batch_size=256")


def vision_on_gpus() -> Iterator[Test]:
    def torchrun(processes: int, program: str) -> str:
        return scripts("nvidia-paths") + (
            f'torchrun --nnodes=2 --node_rank="$SEATRIAL_HOST_INDEX" --nproc_per_node={processes}'
            f' --rdzv_endpoint="$JAX_COORDINATOR_ADDRESS:12355" {program}'
        )

    flags = "--fake_data --pjrt_distributed --nometrics_debug --num_epochs=2"
    multiprocess = Test(
        name="pt-2-7-resnet50-mp-fake-v100-x2x2",
        target="v100",
        accelerator="v100-2",
        replicas=2,
        image=images.PYTORCH_XLA_2_7_CUDA,
        env={"PJRT_DEVICE": "CUDA"},
        setup=scripts("nvidia-paths gpu torch xla-gpu"),
        run=torchrun(2, f"{RESNET} {flags}"),
        timeout=timedelta(hours=3),
        queue_timeout=timedelta(minutes=10),
        checks=trains_to(2),
    )
    yield multiprocess
    yield multiprocess.replace(
        name="pt-2-7-resnet50-spmd-batch-fake-v100-x2x2",
        env=multiprocess.env | SPMD,
        run=torchrun(1, f"{RESNET_SPMD} {flags} --sharding=batch --batch_size=128"),
        timeout=timedelta(hours=4),
        after=[multiprocess],
    )


def huggingface(diffusion_model: str) -> Iterator[Test]:
    setup, run = "hf-pins accelerate accelerate-config", "export PATH=~/.local/bin:$PATH\naccelerate test"
    smoke = on_tpu("accelerate-smoke", "v4-8", setup, run, hours=1)
    yield on_tpu("accelerate-smoke", "v2-8", setup, run, hours=1, after=[smoke])
    yield smoke
    bert = f"python3 pytorch/xla/test/pjrt/test_train_hf_transformer.py {LOGDIR} --short_data"
    yield on_tpu("hf-bert-pjrt-func", "v4-8", "hf-pins accelerate bert", bert, hours=2, checks=trains_to(3))
    for tpu in ("v6e-4", "v5p-8", "v4-8"):
        setup = "hf-pins diffusers pallas"
        run = DIFFUSION.format(model=shlex.quote(diffusion_model))
        test = on_tpu(
            "stable-diffusion-2-train-func", tpu, setup, run, hours=3, env=SPMD, checks=[DIFFUSION_ENDED]
        )
        yield test if diffusion_model else lacking(test, A_PATH, "stable_diffusion_2")


def llama2(tokenizer_uri: str, config_uri: str) -> Iterator[Test]:
    for tpu in ("v4-8", "v5p-8"):
        infer = on_tpu("llama2-infer-func", tpu, "llama2-infer", LLAMA2_INFER, hours=3).replace(
            metrics=[LogPattern(r"^warm latency: (?P<warm_latency>\S+)$")],
            checks=[Threshold("warm_latency", at_most=7.948752)],  # 7.57024, plus 5%
        )
        yield with_file(infer, "spiece.model", tokenizer_uri, "llama2_tokenizer_uri")
        setup = "hf-pins llama2-train hf-training"
        train = on_tpu(
            "llama2-train-spmd-func",
            tpu,
            setup,
            LLAMA2_TRAIN,
            hours=3,
            env=LLAMA2_TRAIN_ENV,
            checks=[TRAINER_ENDED],
        )
        train = with_file(train, "spiece.model", tokenizer_uri, "llama2_tokenizer_uri")
        yield with_file(train, "7B/2B.json", config_uri, "llama2_2b_config_uri")


def llama3() -> Iterator[Test]:
    for name, tpu, slices in (("train", "v6e-4", 1), ("train-2-slice", "v5p-8", 2), ("train", "v5p-8", 1)):
        setup = "hf-pins llama3 pallas hf-training"
        run = f"{RUN_CLM} {WIKITEXT} --per_device_train_batch_size={4 * slices} {LLAMA3_FLAGS}"
        yield on_tpu(
            f"llama3-{name}-func", tpu, setup, run, hours=3, env=SPMD, replicas=slices, checks=[TRAINER_ENDED]
        )


def trains_to(epoch: int) -> list[LogContains]:
    """Return the checks that one of PyTorch/XLA's own programs ends its last epoch, with finite losses."""
    return [
        LogContains(rf"Epoch {epoch} train end|Finished training epoch {epoch}\b"),
        LogContains(rf"Epoch={epoch} Step=\d+ Loss=\d"),
        LogContains(r"Loss=-?(nan|inf)", absent=True),
    ]


def on_tpu(name: str, tpu: str, setup: str, run: str, hours: int, **fields: Any) -> Test:
    id = f"pt-2-7-{name}-{tpu}-1vm"
    return Test(
        name=id,
        id=id,
        target=TARGETS[tpu],
        accelerator=tpu,
        env={"PJRT_DEVICE": "TPU"} | fields.pop("env", {}),
        setup=scripts(f"tpu torch xla-tpu {setup}"),
        run=run,
        timeout=timedelta(hours=hours),
        queue_timeout=timedelta(hours=1),
        **fields,
    )


def scripts(names: str) -> str:
    """Files in setup/, one after another."""
    text = "".join((Path(__file__).parent / "setup" / f"{name}.sh").read_text() for name in names.split())
    return f"TORCH_INDEX={shlex.quote(files.TORCH_INDEX)}\n{text}" if "TORCH_INDEX" in text else text


def with_file(test: Test, path: str, uri: str, parameter: str) -> Test:
    """The copy comes first, so that a missing file costs seconds and not a whole set-up."""
    if uri:
        return test.replace(setup=f"gsutil cp {shlex.quote(uri)} ~/{path}\n{test.setup}")
    return lacking(test, A_PATH, parameter)
