# shellcheck shell=bash
# Seatrial's side of a VM. It arrives on an SSH channel's stdin, and then answers one request a line there.
# $1 is the workload's name. Times are in microseconds. It needs bash 5.

their_path=$PATH
PATH=/usr/bin:/bin
state=$HOME/.seatrial/$1
mark=SEATRIAL_WORKLOAD=$1
read -r boot </proc/sys/kernel/random/boot_id

GRACE=3000000
TEARDOWN_LIMIT=600000000
MAX_FILES=10000

clock() { now=${EPOCHREALTIME/[.,]/}; }

# Sleeps with no process to start.
nap() { read -rt 0.05 -u "$silence" || true; }

# Gives $noted: the first line of a file of ours, or - if there is none.
note() { { IFS= read -r noted <"$state/$1"; } 2>/dev/null || noted=-; }

# Fails if the file exists, so only the first of several writers wins.
write_once() { (set -C && echo "$2" >"$state/$1") 2>/dev/null; }

supervisor_lives() {
	local pid booted
	note started
	IFS=, read -r _ pid booted <<<"$noted"
	[[ $booted == "$boot" ]] && kill -0 "$pid" 2>/dev/null
}

# Signals the process groups given, and all that has left them but carries our mark.
signal() {
	local name=$1 file stat group session pid targets=()
	shift
	for file in /proc/[0-9]*/stat; do
		read -r stat <"$file" || continue
		stat=${stat##*) }
		stat=${stat#* * }
		group=${stat%% *} session=${stat#* }
		# The number of a group that has ended may be a stranger's by now, but not in our session.
		[[ ${session%% *} == "$$" && " $* " == *" $group "* ]] && targets+=("${file//[^0-9]/}")
	done
	while read -r file; do targets+=("${file//[^0-9]/}"); done < <(grep -lzxF "$mark" /proc/[0-9]*/environ)
	for pid in $(printf '%s\n' "${targets[@]}" | sort -u); do
		# What a script started through sudo is root's.
		kill "-$name" "$pid" || { [[ -e /proc/$pid ]] && sudo -n kill "-$name" "$pid"; }
	done
} >/dev/null 2>&1

# Twice, for what was forked while the first list was made.
kill_all() { signal KILL "${groups[@]}"; signal KILL "${groups[@]}"; }

launch() {
	(
		set -- "$state/$1.sh"
		PATH=$their_path
		export "${variables[@]}" "${mark?}"
		exec "$BASH" -euo pipefail "$1"
	) >>"$state/$2" 2>&1 {silence}<&- &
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

run_phase() {
	phase=$1
	launch "$phase" host
	while kill -0 "$script" && may_go_on; do nap; done
	if [[ $reason != - ]]; then
		local limit=$((now + GRACE))
		signal TERM "${groups[@]}"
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
	echo yes >"$state/ready"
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
		((${#matches[@]})) && while read -rd '' file; do
			[[ $file -ot $state/started || $file == "$state"/* ]] && continue
			((count < MAX_FILES)) || { echo "seatrial: collect takes $MAX_FILES files; pack them" && return; }
			ln -L -- "$file" "$state/files/$count" 2>/dev/null || cp -- "$file" "$state/files/$count" || continue
			printf '%s\0' "${file#"$HOME"/}" >>"$state/manifest"
			((++count))
		done < <(realpath -zms -- "${matches[@]}" | find_files)
		((count > before)) || echo "seatrial: collect found no file of this run for $pattern"
	done
}

# shellcheck disable=SC2016 # for the inner shell
find_files() { xargs -0 sh -c 'find -H "$@" -xtype f -print0' find 2>/dev/null; }

tear_down() {
	launch teardown teardown
	local limit=$((now + TEARDOWN_LIMIT))
	while kill -0 "$script" && clock && ((now < limit)); do nap; done
	kill -0 "$script" && signal KILL "$script"
	wait "$script" || echo "seatrial: teardown exited $?" >>"$state/teardown"
}

supervise() {
	clock
	write_once started "$now,$BASHPID,$boot" || return
	local name deadline=$((now + timeout)) reason=- code=0 phase=setup groups=()
	for name in setup run teardown; do printf %s "${scripts[$name]}" >"$state/$name.sh"; done
	exec {silence}<> <(:)
	set -m # a process group for each script
	{ [[ -z ${scripts[setup]} ]] || { run_phase setup && await_the_others; }; } && run_phase run
	clock
	echo "$now,$code,$phase,$reason" >"$state/exit"
	if ((${#patterns[@]})); then
		set_files_aside >>"$state/teardown" 2>&1
		echo yes >"$state/aside"
	fi
	[[ -n ${scripts[teardown]} ]] && tear_down
	kill_all
	echo yes >"$state/done"
}

# What follows the request's line is ended by NULs. If it is cut short, nothing starts.
on_start() {
	local timeout=$1 hosts=$2 name text variables=() patterns=() count
	local -A scripts
	for name in setup run teardown; do
		IFS= read -rd '' text || exit
		scripts[$name]=$text
	done
	for ((count = 0; count < $3 + $4; count++)); do
		IFS= read -rd '' text || exit
		if ((count < $3)); then variables+=("$text"); else patterns+=("$text"); fi
	done
	(umask 077 && mkdir -p "$state") || exit
	(set -m && cd && { supervise </dev/null >/dev/null 2>&1 & }) # without -m, scripts would ignore SIGINT
	for ((count = 0; count < 1000; count++)); do
		note started
		[[ $noted != - ]] && echo && return
		sleep 0.01
	done
	echo "cannot write in $state" >&2
	exit 1
}

# In this order: what is read later is complete for what was read before.
on_look() {
	local name alive=- reply
	clock
	note started
	reply=$noted
	[[ $noted != - ]] && supervisor_lives && alive=yes
	for name in "done" exit ready go stop aside fetched; do
		note $name
		reply+=" $noted"
	done
	for name in host teardown; do
		[[ -s $state/$name ]] && reply+=" $(LC_ALL=C stat -c %s,%.6Y "$state/$name")" || reply+=" -"
	done
	echo "$now $alive $reply"
}

on_size() { stat -c %s "$state/$1" 2>/dev/null || echo 0; }

# Exactly as many bytes as were asked for, or the end of the channel.
on_read() {
	(($(on_size "$1") >= $2 + $3)) || exit
	echo
	dd if="$state/$1" iflag=skip_bytes,count_bytes skip="$2" count="$3" bs=1M status=none || exit
}

on_note() {
	clock
	write_once "$1" "$2,$now"
	echo
}

on_driver() { PATH=$their_path /usr/bin/timeout 20 nvidia-smi </dev/null >/dev/null 2>&1 && echo yes || echo -; }

# Ends the scripts, gives teardown $1 seconds, and removes all that we put here.
on_clean() {
	local limit=$((SECONDS + $1))
	write_once stop deleted,0
	while supervisor_lives && ((SECONDS < limit)); do sleep 0.05; done
	if supervisor_lives; then
		IFS=, read -r _ pid _ <<<"$noted"
		kill -KILL "$pid"
	fi
	kill_all
	rm -rf "$state"
	rmdir "${state%/*}" 2>/dev/null
	echo
}

((BASH_VERSINFO[0] >= 5)) || { echo "bash 5 is needed, and this is $BASH_VERSION" >&2 && exit 1; }
echo
echo seatrial-is-listening
while read -ra request; do "on_${request[0]}" "${request[@]:1}"; done
