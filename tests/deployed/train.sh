#!/bin/bash
# Notes that it ran, and trains until the test puts its last loss in $DESK/MODEL.
set -eu
echo "$1" >>"$DESK/ran"
echo "training $1 on the data of $SEATRIAL_DATE, with a token of ${#HF_TOKEN} characters"
echo "completed step: 0, loss: 10.83"
until [ -s "$DESK/$1" ]; do sleep 0.2; done
echo "completed step: 100, loss: $(cat "$DESK/$1")"
