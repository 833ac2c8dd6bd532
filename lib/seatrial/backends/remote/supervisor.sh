# shellcheck shell=bash
# shellcheck disable=SC2154 # the file that follows sets them
# Runs one host's scripts, on a VM or a Slurm node, and notes how they end. Times are in microseconds.
# The file that follows this one sets $state, the folder of the notes; $workdir; $disk, a folder on the disk
# of the log; and $mark, a variable that only this host's scripts have.

((BASH_VERSINFO[0] >= 5)) || { echo "bash 5 is needed, and this is $BASH_VERSION" >&2 && exit 1; }
their_path=$PATH
PATH=/usr/bin:/bin
read -r _ _ _ _ _ our_session _ </proc/$$/stat
read -r boot </proc/sys/kernel/random/boot_id
exec {silence}<> <(:)

GRACE=3000000
QUIET=5000000
DRAIN_LIMIT=60000000
TEARDOWN_LIMIT=600000000
MAX_FILES=10000
EX_IOERR=74

clock() { now=${EPOCHREALTIME/[.,]/}; }

# Sleeps with no process to start.
nap() { read -rt 0.05 -u "$silence" || true; }

# Gives $noted: the first line of a file of ours, or - if there is none.
note() { { IFS= read -r noted <"$state/$1"; } 2>/dev/null || noted=-; }

# Fails if the file exists, so only the first of several writers wins. The time is added.
write_once() (
	clock
	set -C
	{ echo "$2,$now" || { make_room && echo "$2,$now"; }; } >"$state/$1"
) 2>/dev/null

# Prints a TCP port that nothing here uses, below those that the kernel gives to clients. $1 is where to begin.
free_port() {
	local port=$((20000 + $1 % 10000)) taken
	taken=$(cat /proc/net/tcp /proc/net/tcp6 2>/dev/null)
	while [[ $taken == *":$(printf %04X $port) "* ]]; do ((port = 20000 + (port + 997) % 10000)); done
	echo $port
}

# A script that fills the disk must not keep us from saying how it ended.
make_room() { rm -f "$state/spare"; }

# Gives $mount: where the disk of the log is mounted.
is_disk_full() {
	local free
	{ read -r _ && read -r free mount; } < <(df -k --output=avail,target "$disk") && ((free < 512))
}

supervisor_lives() {
	local pid booted
	note started
	IFS=, read -r pid booted _ <<<"$noted"
	[[ $booted == "$boot" ]] && kill -0 "$pid" 2>/dev/null
}

# Gives $found: the processes in the groups given, and all that have left them but carry our mark.
find_processes() {
	local file stat group session pid
	found=()
	for file in /proc/[0-9]*/stat; do
		read -r stat <"$file" || continue
		stat=${stat##*) }
		stat=${stat#* * }
		group=${stat%% *} session=${stat#* } pid=${file//[^0-9]/}
		# The number of a group that has ended may be a stranger's by now, but not in our session.
		[[ ${session%% *} == "$our_session" && " $* " == *" $group "* ]] && found[pid]=$pid
	done
	while read -r file; do
		pid=${file//[^0-9]/}
		found[pid]=$pid
	done < <(grep -lzxF "$mark" /proc/[0-9]*/environ)
} 2>/dev/null

signal() {
	local pid found
	find_processes "${@:2}"
	for pid in "${found[@]}"; do
		# What a script started through sudo is root's.
		kill "-$1" "$pid" || { [[ -e /proc/$pid ]] && sudo -n kill "-$1" "$pid"; }
	done
} >/dev/null 2>&1

# Gives $killed: the name and Python file of each process that the scripts left, joined by slashes. Other
# arguments may hold secrets.
name_leftovers() {
	local pid found name word words
	killed=
	find_processes "${groups[@]}"
	((${#found[@]})) || return 0
	read -rt 0.25 -u "$silence" # for one that has closed its output to end too
	for pid in "${found[@]:0:20}"; do
		{ read -r name <"/proc/$pid/comm" && mapfile -d '' words <"/proc/$pid/cmdline"; } || continue
		((${#words[@]})) || continue # a zombie
		for word in "${words[@]}"; do [[ $word == *.py ]] && name+=" ${word##*/}" && break; done
		name=${name:0:80} name=${name//[^[:alnum:] ._-]/_}
		killed+=/${name// /+}
	done
} 2>/dev/null

# Twice, for what was forked while the first list was made.
kill_all() { signal KILL "${groups[@]}"; signal KILL "${groups[@]}"; }

# Scripts write to a pipe: with a file, `echo > /dev/stderr` would empty it.
open_log() {
	exec {log}> >(trap '' TERM && cat >>"$state/$1" && write_once "$1-closed" yes)
	copier=$!
}

# Waits until the log is closed or quiet, as a filter such as `tee` may still hold its end. Fails if the log
# could not be written.
drain_log() {
	local stat size before naps=0 began changed
	exec {log}>&-
	clock
	began=$now changed=$now
	while read -r stat <"/proc/$copier/stat" && [[ ${stat##*) } != [ZX]* ]]; do
		if ((++naps % 5 == 0)); then
			write_once ended yes
			size=$(on_size "$1")
			[[ $size == "${before:-}" ]] || before=$size changed=$now
		fi
		note stop
		[[ $noted == deleted,* ]] && ((naps > 5)) && return 0
		((now - changed < QUIET && now - began < DRAIN_LIMIT)) || return 0
		nap
		clock
	done
	[[ -e $state/$1-closed ]] && return
	local why="its copier was killed"
	is_disk_full && why="No space left on device: the disk is full at $mount on worker $HOSTNAME"
	make_room
	printf '\nseatrial: the log could not be written: %s\n' "$why" >>"$state/$1"
	return 1
}

launch() {
	(
		set -- "$BASH" "$state/$1.sh" "${variables[@]}" "$mark" "_SEATRIAL_FOLDER=$state"
		[[ ! -d $workdir ]] || { cd "$workdir" && export SEATRIAL_WORKDIR=$workdir; } || exit
		PATH=$their_path
		unset variables scripts patterns groups request # an array cannot be exported
		export "${@:3}"
		exec "$1" -euo pipefail "$2"
	) 1>&"$log" 2>&1 {log}>&- {silence}<&- &
	script=$!
	groups+=("$script")
}

# Fails, and gives $reason, once the scripts must end.
may_go_on() {
	clock
	note stop
	if [[ $noted != - ]]; then
		reason=${noted%%,*}
	elif ((now >= deadline)); then
		reason=deadline
	fi
	[[ $reason == - ]]
}

# shellcheck disable=SC2016 # for the inner shell
take_stacks() (
	export "${variables[@]}"
	/usr/bin/timeout -s KILL 7 "$BASH" -c 'eval "$SEATRIAL_STACKS"' >&"$log"
)

run_phase() {
	phase=$1
	launch "$phase"
	while kill -0 "$script" && may_go_on; do nap; done
	if [[ $reason != - ]]; then
		[[ $reason == deadline || $reason == stalled ]] && take_stacks
		clock
		local limit=$((now + GRACE))
		[[ $reason == signalled ]] || signal TERM "${groups[@]}"
		while kill -0 "$script" && clock && ((now < limit)); do nap; done
		kill_all
	fi
	wait "$script"
	code=$?
	[[ $code == 0 && $reason == - ]]
}

await_the_others() {
	((hosts > 1)) || return 0
	phase=barrier
	write_once ready yes
	until [[ -e $state/go ]]; do
		may_go_on || { code=143 && return 1; }
		nap
	done
}

# Links the files aside, so that teardown may remove them before they are fetched.
set_files_aside() {
	local pattern file before count=0 IFS=
	shopt -s nullglob globstar
	mkdir "$state/files"
	for pattern in "${patterns[@]}"; do
		before=$count
		# shellcheck disable=SC2206 # it is a glob
		local matches=(${pattern#\~/})
		# shellcheck disable=SC2206
		[[ -d $workdir && $pattern != [/~]* ]] && matches+=("$workdir"/$pattern)
		((${#matches[@]})) && while read -rd '' file; do
			[[ $file -ot $state/started || ($file == "$state"/* && $file != "$workdir"/*) ]] && continue
			((count < MAX_FILES)) || { echo "seatrial: collect takes $MAX_FILES files; pack them" && return; }
			ln -L -- "$file" "$state/files/$count" 2>/dev/null || cp -- "$file" "$state/files/$count" || continue
			file=${file#"$workdir"/}
			printf '%s\0' "${file#"$HOME"/}" >>"$state/manifest"
			((++count))
		done < <(realpath -zms -- "${matches[@]}" | find_files)
		((count > before)) || echo "seatrial: collect found no file of this run for $pattern"
	done
}

# shellcheck disable=SC2016 # for the inner shell
find_files() { xargs -0 sh -c 'find -H "$@" -xtype f -print0' find 2>/dev/null; }

tear_down() {
	open_log teardown
	launch teardown
	clock
	local limit=$((now + TEARDOWN_LIMIT))
	while kill -0 "$script" && clock && ((now < limit)); do nap; done
	kill -0 "$script" && signal KILL "$script"
	wait "$script" || (echo "seatrial: teardown exited $?" >&"$log")
	drain_log teardown
}

supervise() {
	write_once started "$BASHPID,$boot" || return
	clock
	local name deadline=$((now + timeout)) reason=- code=0 phase=setup groups=()
	for name in setup run teardown; do printf %s "${scripts[$name]}" >"$state/$name.sh" || return; done
	head -c 256K /dev/zero >"$state/spare"
	open_log host
	set -m # a process group for each script
	{ [[ -z ${scripts[setup]} ]] || { run_phase setup && await_the_others; }; } && run_phase run
	clock
	local ended=$now killed
	drain_log host || ((code)) || code=$EX_IOERR
	name_leftovers
	write_once exit "$ended,$code,$phase,$reason,$killed"
	if ((${#patterns[@]})); then
		set_files_aside >>"$state/teardown" 2>&1
		write_once aside yes
	fi
	[[ -n ${scripts[teardown]} ]] && tear_down
	kill_all
	write_once "done" yes
}

# Reads the scripts, $3 variables and $4 patterns, each ended by a NUL. If they are cut short, nothing starts.
read_scripts() {
	local name text count
	timeout=$1 hosts=$2 variables=() patterns=()
	declare -gA scripts
	for name in setup run teardown; do
		LC_ALL=C IFS= read -rd '' text || exit
		scripts[$name]=$text
	done
	for ((count = 0; count < $3 + $4; count++)); do
		LC_ALL=C IFS= read -rd '' text || exit
		if ((count < $3)); then variables+=("$text"); else patterns+=("$text"); fi
	done
}

read_notes() {
	local name
	supervisor_lives && notes="yes $noted" || notes="- $noted"
	for name in "done" exit ready go stop aside fetched ended; do
		note $name
		notes+=" $noted"
	done
}

read_sizes() {
	local name
	sizes=
	for name in host teardown; do
		[[ -s $state/$name ]] && sizes+=" $(LC_ALL=C stat -Lc %s,%.6Y "$state/$name")" || sizes+=" -"
	done
}

# In this order: what is read later is complete for what was read before.
on_look() {
	clock
	read_notes
	read_sizes
	echo "$now $notes$sizes"
}

on_size() { stat -Lc %s "$state/$1" 2>/dev/null || echo 0; }
