"""Suites whose workloads the tests steer: see train.sh."""

from seatrial import LogPattern, NoRegression, Test, Threshold, suite


def training(model, **fields):
    defaults = {
        "target": "v5p",
        "accelerator": "v5p-8",
        "image": "gcr.io/ml-nightly/maxtext:{date}",
        "run": f"bash train.sh {model}",
        "secrets": ["HF_TOKEN"],
        "metrics": [LogPattern(r"completed step: (?P<step>\d+), loss: (?P<loss>[\d.]+)")],
        "checks": [Threshold("loss", at_most=2.7)],
    }
    return Test(name=model, **defaults | fields)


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


@suite(team="pretraining")
def gated():
    yield training(
        "timed", run='echo "completed step: 1, loss: $LOSS"', checks=[NoRegression("loss", better="lower")]
    )
