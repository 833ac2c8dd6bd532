"""Suites whose workloads the tests steer: see train.sh."""

from blocks.hardware import ACCELERATOR, IMAGE

from seatrial import JsonLines, LogPattern, NoRegression, Test, Threshold, suite


def training(model, **fields):
    defaults = {
        "target": "cluster",
        "accelerator": ACCELERATOR,
        "image": IMAGE + ":{date}",
        "run": f"bash train.sh {model}",
        "secrets": ["HF_TOKEN"],
        "metrics": [LogPattern(r"completed step: (?P<step>\d+), loss: (?P<loss>[\d.]+)")],
        "checks": [Threshold("loss", at_most=2.7)],
    }
    return Test(name=model, id=model, **defaults | fields)


@suite(team="pretraining", cron="0 4 29 2 *")
def maxtext_pretraining():
    """Each model must reach its loss."""
    yield training("gemma-2b")
    yield (llama := training("llama2-7b"))
    yield training("llama2-7b-sft", needs=[llama])


@suite(team="pretraining", cron="* * * * *")
def every_minute():
    yield training("smoke")


def sharing(family):
    @suite(team="pretraining", name=family)
    def sizes():
        for size in ("s", "m", "l"):
            yield training(f"{family}-{size}", target="two-slices")

    return sizes


gpt, qwen, t5 = map(sharing, ["gpt", "qwen", "t5"])


UPLOAD = """
curl --silent --show-error --fail --upload-file loss.jsonl --aws-sigv4 aws:amz:us-east-1:s3 \\
  --header "x-amz-content-sha256: UNSIGNED-PAYLOAD" --user "$AWS_ACCESS_KEY_ID:$AWS_SECRET_ACCESS_KEY" \\
  "$AWS_ENDPOINT_URL/${SEATRIAL_OUTPUT#s3://}"
"""


@suite(team="pretraining")
def uploading():
    """Two hosts, of which the first writes its loss to S3."""
    write = """cd "$TMPDIR"; env; echo '{"step": 1, "loss": 2.5}' > loss.jsonl"""
    run = f'{write}; [ "$SEATRIAL_HOST_INDEX" = 0 ] || exit 0 {UPLOAD}'
    yield training("upload", run=run, replicas=2, metrics=[JsonLines("loss.jsonl")])


@suite(team="pretraining")
def gated():
    yield training(
        "timed", run='echo "completed step: 1, loss: $LOSS"', checks=[NoRegression("loss", better="lower")]
    )
