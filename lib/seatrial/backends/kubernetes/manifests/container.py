"""How a workload divides into Jobs, pods and hosts, and the container that runs the test's scripts on a host.

A workdir comes in ConfigMaps, which need no bucket, no credentials and no other image.
"""

import base64
import math
from collections.abc import Mapping
from typing import Any

from seatrial.backends.kubernetes.manifests import labels
from seatrial.backends.kubernetes.target import Cluster
from seatrial.spec.errors import BadInput
from seatrial.spec.names import fingerprint
from seatrial.spec.options import RESTART_CODES
from seatrial.spec.workload import EXPIRY_MARGIN, Workload

Json = dict[str, Any]
# For the coordinator: below the ports of Pathways, torchrun's defaults, NodePorts and outgoing connections.
PORTS = range(20_000, 29_000)


class Shape:
    """A workload as one Job, with one host in each pod. A provider's subclass may divide it in another way."""

    job = "test"  # the name in a JobSet of the Jobs that run the scripts
    jobs = 1
    privileged = False

    def __init__(self, workload: Workload, cluster: Cluster) -> None:
        self.workload, self.cluster, test = workload, cluster, workload.test
        self.options = cluster.options_for(test)
        self.containers = cluster.containers_for(test)  # the names of the test's own, in one pod
        self.pods_per_job = test.replicas * (test.hardware.hosts if test.hardware else 1)
        self.priority = self.options.priority
        self.env = {
            name: value for name, value in workload.env.items() if name != "GCS_OUTPUT"
        }  # xlml's name
        self.labels = {labels.SITE: workload.site, labels.WORKLOAD: workload.name}
        self.secrets = [*test.secrets, *(name for name in cluster.secrets if name not in test.env)]
        self.kept_marker = f"{workload.name}.kept"
        parts = math.ceil(workload.workdir.size / PART_BYTES) if workload.workdir else 0
        self.parts = [f"{workload.name}.workdir-{n}" for n in range(parts)]  # the workdir's ConfigMaps
        # It differs between attempts, since pods on the nodes' network share their ports.
        self.port = PORTS[int(fingerprint(workload.name), 16) % len(PORTS)]

    @staticmethod
    def of(workload: Workload) -> "Shape":
        cluster, test = workload.target, workload.test
        assert isinstance(cluster, Cluster)
        if problems := list(cluster.problems(test)):
            raise BadInput(*(f"test {test.id!r}: {problem}" for problem in problems))
        return cluster.shape(workload)

    @property
    def hosts(self) -> int:
        """The number of containers that must exit 0."""
        return self.jobs * self.pods_per_job * len(self.containers)

    def hosts_in(self, pod: Json) -> dict[str, int]:
        """Return the host index of each of the test's own containers in a pod."""
        tags = (pod["metadata"].get("labels") or {}) | (pod["metadata"].get("annotations") or {})
        if tags.get(labels.REPLICATED_JOB, self.job) != self.job:
            return {}
        index = int(tags.get(labels.JOB_INDEX, 0)) * self.pods_per_job + int(tags[labels.COMPLETION_INDEX])
        return {name: index * len(self.containers) + n for n, name in enumerate(self.containers)}

    @property
    def first_pod(self) -> str:
        """The first pod's name in the cluster's DNS."""
        name = self.workload.name
        return f"{name}-{self.job}-0-0.{name}" if self.cluster.jobset else f"{name}-0.{name}"

    @property
    def limits(self) -> Json:
        """The hardware that one host asks for."""
        if not (hardware := self.workload.test.hardware):
            return {}
        if hardware.resource:
            return {hardware.resource: hardware.chips_per_host // len(self.containers)}
        # The rest is left for the node's own pods.
        return {"cpu": hardware.vcpus * 95 // 100 or "500m"} if hardware.vcpus else {}

    def test_pod(self) -> Json:
        """Return the template of the pods that run the scripts."""
        hardware, container = self.workload.test.hardware, own_container(self, {}, self.limits)
        container["volumeMounts"] = mounts({"dshm": "/dev/shm"})
        # If a patch puts the pod on its node's network, the scheduler finds a node where the port is free.
        container["ports"] = [{"containerPort": self.port}]
        spec: Json = {"containers": [container], "volumes": [shared_memory()]}
        if hardware and hardware.node_selector:
            spec["nodeSelector"] = dict(hardware.node_selector)
        if hardware and hardware.resource:
            spec["tolerations"] = [tolerate(hardware.resource)]
        return self.pod(spec)

    def pod(self, spec: Json, annotations: Json | None = None) -> Json:
        """Return a pod template with what all of the workload's pods have."""
        common: Json = {"restartPolicy": "Never", "terminationGracePeriodSeconds": 30}
        if self.cluster.jobset:
            common["dnsPolicy"] = "ClusterFirstWithHostNet"
        else:
            common["subdomain"] = self.workload.name
        named = {"priorityClassName": self.priority, "serviceAccountName": self.cluster.service_account}
        metadata = {"labels": dict(self.labels)} | ({"annotations": annotations} if annotations else {})
        return {"metadata": metadata, "spec": common | spec | {k: name for k, name in named.items() if name}}

    def adapt(self, jobset: Json) -> None:
        """Add a provider's own parts to the JobSet."""


def mounts(paths: dict[str, str]) -> list[Json]:
    return [{"name": volume, "mountPath": path} for volume, path in paths.items()]


def shared_memory(limit: str | None = None) -> Json:
    return {"name": "dshm", "emptyDir": {"medium": "Memory"} | ({"sizeLimit": limit} if limit else {})}


def tolerate(key: str) -> Json:
    return {"key": key, "operator": "Exists"}


FOLDER = "/seatrial/workdir"
PART_BYTES = 1_000_000  # a ConfigMap holds 1 MiB
KEY = "part"


def part_data(archive: bytes, index: int) -> dict[str, str]:
    """Return the `binaryData` of one ConfigMap."""
    return {KEY: base64.b64encode(archive[index * PART_BYTES : (index + 1) * PART_BYTES]).decode()}


def _unpack_script(shape: Shape) -> str:
    parts = " ".join(f"{FOLDER}-{index}/{KEY}" for index in range(len(shape.parts)))
    unpack = f'mkdir -p "$SEATRIAL_WORKDIR" && cat {parts} | tar -xzmof - -C "$SEATRIAL_WORKDIR"'
    report = f'echo "{labels.NO_WORKDIR}: $SEATRIAL_MESSAGE" >{_MESSAGE_PATH}'
    return f'SEATRIAL_MESSAGE=$({{ {unpack}; }} 2>&1) && cd "$SEATRIAL_WORKDIR" || {{ {report}; exit 1; }}'


def with_workdir(template: dict[str, Any], shape: Shape) -> dict[str, Any]:
    """Return a pod template in which the test's containers have the archive's parts, and each an empty folder."""
    if not (names := shape.parts):
        return template
    volumes = [{"name": f"seatrial-part-{n}", "configMap": {"name": name}} for n, name in enumerate(names)]
    parts = [{"name": f"seatrial-part-{n}", "mountPath": f"{FOLDER}-{n}"} for n in range(len(names))]
    spec, containers = template["spec"], []
    for container in spec["containers"]:
        if container["name"] in shape.containers:
            own = {"name": "seatrial-workdir", "mountPath": FOLDER, "subPath": container["name"]}
            container = container | {"volumeMounts": [*container["volumeMounts"], own, *parts]}
        containers.append(container)
    volumes = [*spec.get("volumes", []), {"name": "seatrial-workdir", "emptyDir": {}}, *volumes]
    return template | {"spec": spec | {"containers": containers, "volumes": volumes}}


# Its arguments are setup and run, and it uses no program but bash. Its variables have our reserved prefix,
# so that it changes none of the test's. With `set -m` each script gets a process group, so SIGTERM reaches
# the program that the script is waiting for; the script's own trap makes it wait on, until that has ended.
_WRAPPER = """\
echo {first_line}
export SEATRIAL_HOST_INDEX=$(((SEATRIAL_JOB_INDEX * {pods} + SEATRIAL_POD_INDEX) * {containers} + {container}))
unset SEATRIAL_JOB_INDEX SEATRIAL_POD_INDEX
stop() {{
  SEATRIAL_STOPPED=1 SEATRIAL_WOKEN=1
  [ -z "$SEATRIAL_CHILD" ] || kill -TERM -- "-$SEATRIAL_CHILD" 2>/dev/null
}}
step() {{
  set -m
  "$BASH" -euo pipefail -c "trap 'exit 143' TERM; $2" "$1" </dev/null &
  SEATRIAL_CHILD=$!
  set +m
  [ -z "$SEATRIAL_STOPPED" ] || stop
  while SEATRIAL_WOKEN=; wait "$SEATRIAL_CHILD"; SEATRIAL_CODE=$?; [ -n "$SEATRIAL_WOKEN" ]; do :; done
  # A script that was cut short has not passed, even if it exits 0.
  [ -z "$SEATRIAL_STOPPED" ] || [ "$SEATRIAL_CODE" != 0 ] || SEATRIAL_CODE=143
  return "$SEATRIAL_CODE"
}}
{drain}
trap stop TERM INT
{prelude}
if [ -n "$1" ] && ! step setup "$1"; then
  {{ printf {setup_failed} >{message_path}; }} 2>/dev/null
else
  step run "$2"
fi
[ -n "$SEATRIAL_STOPPED" ] || drain {message_path} 8>&2 2>/dev/null
{hold}exit "$SEATRIAL_CODE"
"""
# With `keep`, the container outlives its script, unless JobSet would restart it, and reports the script's end
# in its log. It then waits until the flow deletes it or its Job's deadline passes.
_HOLD = r"""if [ -z "$SEATRIAL_STOPPED" ] && ! (({restarts})); then
  SEATRIAL_MESSAGE=$(<{message_path})
  printf '{mark}%s %s\n' "$SEATRIAL_CODE" "${{SEATRIAL_MESSAGE//$'\n'/$'\t'}}"
{wait}fi
"""
_STAY_ENDED = '[ -z "$SEATRIAL_KEPT" ] || { echo "seatrial: it was kept, so it does not run again"; exit 1; }'
# A pod with an ended container is not ready, and Kueue evicts a workload for that. So of two hosts in a pod,
# one that passes waits for the other.
_AWAIT_SIBLING = """if {{ : >{folder}/{own}; }} 2>/dev/null && ((SEATRIAL_CODE == 0)); then
  SEATRIAL_MESSAGE=$(<{message_path})
{wait}fi
"""
# `drained` records the wait, so that the time of the script's end can be worked out from the container's.
_WAIT = r"""  [[ $SEATRIAL_MESSAGE =~ drained\ ([0-9]+) ]] && SECONDS=${{BASH_REMATCH[1]}} || SECONDS=0
  exec 9<> <(:)
  while [ -z "$SEATRIAL_STOPPED" ] && {condition}; do read -t 1 -u 9; done
  printf 'drained %s\n%s' $SECONDS "$SEATRIAL_MESSAGE" >{message_path}
"""
# The container's end kills what the script left, such as a filter that still holds the end of the log. So
# `drain` waits while such processes have our output open and write anything, as /proc shows. It adds how
# long it waited, and the names of those that are left, to the termination message.
_DRAIN = r"""scan() {
  local dir stat name word
  left=() written=
  for dir in /proc/[0-9]*; do
    read -r stat <"$dir/stat" && set -- ${stat##*) } || continue
    [[ $1 != [ZX] && $2 != 0 && $dir != /proc/$$ && $dir != /proc/$! && ($$ == 1 || $4 == $$) ]] || continue
    name=${stat#*(} name=${name%)*}
    while read -rd '' word; do [[ $word == *.py ]] && name+=" ${word##*/}" && break; done <"$dir/cmdline"
    left+=("${name:0:80}")
    for word in "$dir"/fd/*; do
      [[ $word -ef /proc/$$/fd/1 || $word -ef /proc/$$/fd/8 || ! -r $dir/fd ]] || continue
      written+=. && { read -r word && read -r word && written+=$word; } <"$dir/io"
      break
    done
  done
}
drain() {
  local left written before began=$SECONDS changed=$SECONDS
  scan
  ((${#left[@]})) || return
  exec 9<> <(:)
  while before=$written; read -t 0.25 -u 9; scan; [[ $written ]]; do
    [[ $SEATRIAL_STOPPED ]] && { ((SEATRIAL_CODE)) || SEATRIAL_CODE=143; return; }
    [[ $written == "$before" ]] || changed=$SECONDS
    ((SECONDS - changed <= 5 && SECONDS - began < 60)) || break
  done
  { printf '\ndrained %s' $((SECONDS - began)); printf '\nkilled %s' "${left[@]:0:20}"; } >>"$1"
}"""
_MESSAGE_PATH = "/dev/termination-log"
ENDED_FOLDER = "/seatrial/ended"  # shared by the hosts of a pod


def literal(text: str) -> str:
    """Escape text, since Kubernetes expands $(NAME) and $$ in commands and variables."""
    return text.replace("$", "$$")


def variables(values: Mapping[str, str | int | Json]) -> list[Json]:
    """Return a container's `env`. Text is passed literally, and a mapping becomes `valueFrom`."""
    return [
        {"name": name} | ({"valueFrom": value} if isinstance(value, dict) else {"value": literal(str(value))})
        for name, value in values.items()
    ]


def annotation(key: str) -> Json:
    return {"fieldRef": {"fieldPath": f"metadata.annotations['{key}']"}}


def own_container(
    shape: Shape, env: Mapping[str, str | int | Json], limits: Json, index: int = 0, prelude: str = ""
) -> Json:
    """Return the test's container. Its variables win over `env`, and `prelude` joins the wrapper."""
    workload, test = shape.workload, shape.workload.test
    ours: Json = {
        "SEATRIAL_HOST_COUNT": shape.hosts,
        "SEATRIAL_COORDINATOR": f"{shape.first_pod}:{shape.port}",
        "SEATRIAL_POD_INDEX": annotation(labels.COMPLETION_INDEX),
    }
    if shape.cluster.jobset:
        ours["SEATRIAL_JOB_INDEX"] = annotation(labels.JOB_INDEX)
    if shape.options.objects:
        ours["SEATRIAL_OBJECT_PREFIX"] = f"{workload.name}-"
    if workload.workdir:
        ours["SEATRIAL_WORKDIR"] = FOLDER
        prelude += f"\n{_unpack_script(shape)}"
    if workload.keep:
        ours["SEATRIAL_KEPT"] = {
            "configMapKeyRef": {"name": shape.kept_marker, "key": "kept", "optional": True}
        }
        prelude += f"\n{_STAY_ENDED}"  # after the trap that ends a legacy daemon
    if workload.keep and shape.options.max_restarts:
        ours["SEATRIAL_RESTARTS"] = annotation(labels.RESTART_ATTEMPT)
    secrets = {name: {"secretKeyRef": {"name": workload.name, "key": name}} for name in shape.secrets}
    wrapper = _WRAPPER.format(
        pods=shape.pods_per_job,
        containers=len(shape.containers),
        container=index,
        drain=_DRAIN,
        first_line=labels.FIRST_LINE,
        prelude=prelude,
        hold=_hold(shape) if workload.keep else _await_sibling(shape, index),
        setup_failed=labels.SETUP_FAILED,
        message_path=_MESSAGE_PATH,
    )
    return {
        "name": shape.containers[index],
        "image": workload.image,
        # A digest names its bytes; a tag may have moved since the node last pulled it.
        "imagePullPolicy": "IfNotPresent" if "@" in (workload.image or "") else "Always",
        "command": ["bash", "-c", literal(wrapper), "seatrial"],
        "args": [literal(test.setup or ""), literal(test.run)],
        "env": variables({**env, **shape.env, **secrets, **ours}),
        "terminationMessagePath": _MESSAGE_PATH,
        "securityContext": {"privileged": shape.privileged},
        "resources": {"limits": limits},
        "volumeMounts": [],
    }


def _hold(shape: Shape) -> str:
    workload, limit = shape.workload, shape.options.max_restarts
    codes = " || ".join(f"SEATRIAL_CODE == {code}" for code in RESTART_CODES)
    seconds = int((workload.test.timeout + EXPIRY_MARGIN + workload.extra_time).total_seconds())
    return _HOLD.format(
        restarts=f"SEATRIAL_RESTARTS < {limit} && ({codes})" if limit else 0,
        mark=labels.SCRIPT_ENDED.replace("\x1e", r"\036"),
        wait=_WAIT.format(condition=f"((SECONDS < {seconds}))", message_path=_MESSAGE_PATH),
        message_path=_MESSAGE_PATH,
    )


def _await_sibling(shape: Shape, index: int) -> str:
    if len(shape.containers) == 1:
        return ""
    wait = _WAIT.format(condition=f"[ ! -e {ENDED_FOLDER}/{1 - index} ]", message_path=_MESSAGE_PATH)
    return _AWAIT_SIBLING.format(folder=ENDED_FOLDER, own=index, wait=wait, message_path=_MESSAGE_PATH)
