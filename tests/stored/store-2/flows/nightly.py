from seatrial import Csv, LogPattern, SameAs, Test, Threshold, suite

LOSS = [LogPattern(r"step (?P<step>\d+) loss (?P<loss>\d+)")]
LOG = 'echo "step 1 loss 3 $TOKEN"; echo step 2 loss 2'


@suite(team="sample", cron="0 6 * * *")
def nightly():
    convert = Test(name="convert", run='echo weights > "$SEATRIAL_OUTPUT/ckpt"')
    yield convert
    yield Test(name="train", run=LOG, secrets=["TOKEN"], metrics=LOSS, checks=[Threshold("loss", at_most=2)])
    yield Test(name="again", run=LOG, metrics=LOSS, checks=[SameAs("train", "loss")])
    yield Test(
        name="table",
        run='printf "step,tps\\n1,5\\n" > "$SEATRIAL_OUTPUT/speed.csv"',
        metrics=[Csv("speed.csv")],
        checks=[Threshold("tps", at_least=5)],
    )
    yield Test(name="broken", run='cat "$SEATRIAL_NEEDS/ckpt"; test -n "${FIXED:-}"', needs=[convert])
