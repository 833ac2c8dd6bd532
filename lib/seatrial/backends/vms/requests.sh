# shellcheck shell=bash disable=SC2034,SC2154 # it shares its variables with supervisor.sh
# Seatrial's side of a VM. It arrives after supervisor.sh on an SSH channel's stdin, and then answers one
# request a line there. $1 is the workload's name.

state=$HOME/.seatrial/$1
workdir=$state/workdir
mark=SEATRIAL_WORKLOAD=$1
disk=$HOME

on_start() {
	local count
	read_scripts "$@"
	# On a full disk the scripts would be written in part, and what is left of them might pass.
	[[ ! -e $state/started ]] && is_disk_full && echo "full $mount" && return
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

# Writes the next $2 bytes into the workdir's archive, at offset $1. They are read even if the disk is full.
on_upload() {
	(umask 077 && mkdir -p "$state") || exit
	head -c "$2" | { dd of="$state/workdir.tgz" oflag=seek_bytes seek="$1" bs=1M status=none; cat; } >/dev/null 2>&1
	echo
}

on_unpack() {
	local why=
	if [[ ! -e $state/started ]]; then
		rm -rf "$workdir"
		why=$({ mkdir "$workdir" && tar --warning=no-timestamp -xzf "$state/workdir.tgz" -C "$workdir"; } 2>&1) && why= || why=${why:-tar failed}
		[[ $why ]] && is_disk_full && why="the disk is full at $mount"
	fi
	rm -f "$state/workdir.tgz"
	echo "${why%%$'\n'*}"
}

# It has no reply, and the next request ends it. An empty line on stderr says that a look would show more.
on_watch() {
	local seen=$notes$sizes naps=0
	until read -rt 0; do
		nap
		((++naps % 4)) || read_notes
		((naps % 20)) || read_sizes
		[[ $notes$sizes == "$seen" ]] || { echo >&2 && return; }
	done
}

# Exactly as many bytes as were asked for, or the end of the channel.
on_read() {
	(($(on_size "$1") >= $2 + $3)) || exit
	echo
	dd if="$state/$1" iflag=skip_bytes,count_bytes skip="$2" count="$3" bs=1M status=none || exit
}

on_note() {
	write_once "$1" "$2"
	echo
}

# The coordinator's port. It is noted, since another process may start the rest of the hosts.
on_port() {
	local port
	port=$(free_port $RANDOM)
	(umask 077 && mkdir -p "$state") 2>/dev/null && write_once port "$port"
	note port
	[[ $noted == [0-9]*,* ]] && port=${noted%,*}
	echo "$port"
}

on_driver() { PATH=$their_path /usr/bin/timeout 20 nvidia-smi </dev/null >/dev/null 2>&1 && echo yes || echo -; }

# Ends the scripts, gives teardown $1 seconds, and removes all that we put here.
on_clean() {
	local limit=$((SECONDS + $1))
	write_once stop deleted
	while supervisor_lives && ((SECONDS < limit)); do sleep 0.05; done
	if supervisor_lives; then
		IFS=, read -r pid _ <<<"$noted"
		kill -KILL "$pid"
	fi
	kill_all
	rm -rf "$state"
	rmdir "${state%/*}" 2>/dev/null
	echo
}

echo
echo seatrial-is-listening
while read -ra request; do "on_${request[0]}" "${request[@]:1}"; done
