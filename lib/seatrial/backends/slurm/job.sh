#!/bin/bash
# The batch script of every test. It starts task.sh on each node, and keeps the nodes in step through srun's
# stdin and stdout, so the job needs no flow, and waits for no cache of the shared folder.
job=$1 hosts=$2 start_by=$3 keeps=$4
shift 4 # the rest is srun's

is_wanted() { [[ -e notes/label && ! -e notes/deleted ]]; }

finish() {
	rm -f request
	echo "${1:--}" >notes/.ended && mv notes/.ended notes/ended
	exit "${2:-1}"
}

cd "$job" && [[ -e notes/label ]] || exit 66
# A job may have been submitted twice. Only the first to start runs.
is_wanted && (set -C && echo "$SLURM_JOB_ID" >notes/claim) || exit 0
exec >>slurm.log 2>&1
(($(date +%s) < start_by)) || finish "capacity it started too late to end before it expires"
trap '' PIPE
trap : TERM

# A task exits 0 whatever its scripts did, so only a task that was itself lost has Slurm kill the others.
# shellcheck disable=SC2016 # for the inner shell
coproc srun --ntasks-per-node=1 --kill-on-bad-exit=1 --wait=0 --cpu-bind=none --export=ALL "$@" \
	bash -c 'IFS= read -rd "" code && eval "$code"' seatrial "$job"
exec {tasks}>&"${COPROC[1]}" {reports}<&"${COPROC[0]}"
{ cat task.sh && printf '\0'; } >&"$tasks"

listening=0 ready=0 ended=0 code=0 problem=
while read -r mark what detail <&"$reports" || (($? > 128)); do
	[[ $mark == seatrial ]] || continue
	case $what in
	coordinator) coordinator=$detail ;;
	listening) ((++listening < hosts)) || { echo "$coordinator" && cat request && rm request; } >&"$tasks" ;;
	ready) ((++ready < hosts)) || echo go yes >&"$tasks" ;;
	failed) code=1 && echo stop stopped >&"$tasks" ;;
	ended) ((++ended)) ;;
	problem) problem=${problem:-$detail} ;;
	esac
done
if ((ended < hosts)); then
	last=$(tail -n 3 slurm.log | tr -s '[:cntrl:]' ' ')
	((listening < hosts)) && lost="it did not start on all nodes" || lost="it was lost on a node"
	finish "${problem:-node_lost $lost: ${last:0:600}}"
fi

trap - TERM
if ((keeps)); then
	# Only the flow knows whether the checks passed. If it is dead, the time limit ends the job.
	while is_wanted && (($(date +%s) < $(cat notes/until 2>/dev/null || echo 9999999999))); do sleep 2; done
fi
finish - "$code"
