# Every test's script. It notes its start, waits for its order, and notes how it ends.
note() {
    printf '{"at": %s, "what": "%s", "test": "%s", "name": "%s", "host": %s%s}\n' \
        "$EPOCHREALTIME" "$1" "$TEST" "$SEATRIAL_RUN_NAME" "$SEATRIAL_HOST_INDEX" "$2" >>"$DESK/ledger"
}
# A second interrupt would use up the one restart, and fail the test for no cause in the ledger.
if [ "$STEPS" = interrupted_once ] && mkdir "$DESK/first-start-$SEATRIAL_RUN_NAME" 2>/dev/null; then
    echo "first start"
    sleep 3000
fi
needs=${SEATRIAL_NEEDS%/}
note start ", \"needs\": \"${needs##*/}\", \"node\": \"${SLURMD_NODENAME:-}\""
echo "training on host $SEATRIAL_HOST_INDEX"
order=$DESK/orders/$SEATRIAL_RUN_NAME.$SEATRIAL_HOST_INDEX
until [ -s "$order" ]; do sleep 0.4; done
read -r code loss words <"$order"
[ "$loss" = null ] || echo "step: 100 loss: $loss"
echo "$words"
note end ", \"code\": $code, \"loss\": $loss"
exit "$code"
