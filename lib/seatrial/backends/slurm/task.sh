# shellcheck shell=bash disable=SC2034,SC2154 # it shares its variables with supervisor.sh
# Seatrial's side of a Slurm node. It arrives after supervisor.sh on srun's stdin, where job.sh then sends the
# scripts and its orders. $1 is the job's shared folder. The notes stay on the node, but for one line of status.

job=$1 host=$SLURM_PROCID
disk=$job workdir=$job/host-$host mark=SEATRIAL_WORKLOAD=${job##*/}-$host
HEARTBEAT=3000000

report() { echo "seatrial $*"; }

refuse() {
	report problem "$1 node $SLURMD_NODENAME: $2"
	exit 1
}

publish() { echo "$SLURMD_NODENAME $(on_look)" >"$job/notes/.$host" && mv "$job/notes/.$host" "$job/notes/$host"; }

[[ -e $job/notes/label ]] || refuse config "it does not see $job; give the target a folder that all nodes share"
state=$(mktemp -d --tmpdir seatrial-XXXXXX) || refuse node_lost "it cannot write in its temporary folder"
trap 'rm -rf "$state"' EXIT
is_disk_full && refuse config "the disk is full at $mount; free some space there"
mkdir "$workdir" && cd "$workdir" && ln -s "$job/host-$host.log" "$state/host" || exit
if [[ -e $job/workdir.tgz ]]; then
	why=$(tar --warning=no-timestamp -xzf "$job/workdir.tgz" 2>&1) || refuse config "the workdir: ${why%%$'\n'*}"
else
	workdir=
fi
# Jobs that share a node begin at different ports, since a script may take minutes to bind its own.
((host)) || report coordinator "$HOSTNAME:$(free_port "$SLURM_JOB_ID")"
report listening
read -r coordinator && read -ra request || exit
read_scripts "${request[@]}"
variables+=("SEATRIAL_HOST_INDEX=$host" "SEATRIAL_COORDINATOR=$coordinator")

# Slurm sends these to every process when it ends or resumes a job. How a script ends after that is no verdict.
# This replaces a peer's stop, and has no subshell, which the next signal could end.
trap 'clock; echo "signalled,$now" >"$state/stop"' CONT TERM
set -m # without it, scripts would ignore SIGINT
(trap : TERM && supervise) </dev/null >/dev/null 2>&1 &
supervisor=$!
set +m
# Without cgroups, Slurm kills only our descendants. This is none, and it kills the rest.
( (
	trap '' TERM
	while kill -0 $$; do read -rt 1 -u "$silence"; done
	[[ -d $state ]] && kill -KILL $supervisor
	kill_all
	rm -rf "$state"
) </dev/null >/dev/null 2>&1 &)

naps=0 published=0
while kill -0 $supervisor 2>/dev/null; do
	nap
	((++naps % 4)) && continue
	if read -rt 0; then
		read -r name value || name=stop value=lost
		write_once "$name" "$value"
	fi
	read_notes
	((naps % 20)) || read_sizes
	[[ -e $state/ready && ! $was_ready ]] && was_ready=yes && report ready
	clock
	if [[ $notes$sizes != "$seen" ]] || ((now - published > HEARTBEAT)); then
		[[ -e $job/notes/label && ! -e $job/notes/deleted ]] || write_once stop deleted
		seen=$notes$sizes published=$now
		publish
	fi
done
# A preemption begins with SIGTERM, which may reach the script before us. So an exit counts only after a second.
for ((naps = 0; naps < 20; naps++)); do note stop; [[ $noted == signalled,* ]] || nap; done
note exit
IFS=, read -r _ code _ reason _ <<<"$noted"
[[ -e $state/done ]] || { kill_all; refuse node_lost "the process that watches its scripts ended"; }
[[ -e $state/host ]] || refuse node_lost "its log was removed"
write_once fetched yes # only now does the exit count
publish || publish || exit
# Each node has the same deadline, at which it takes its own stacks.
[[ $code == 0 && $reason == - || $reason == deadline ]] || report failed
report ended
