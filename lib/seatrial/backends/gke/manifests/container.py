"""The container that runs a test's scripts."""

from collections.abc import Mapping
from typing import Any

from seatrial.backends.gke.manifests import labels
from seatrial.backends.gke.manifests.shape import Shape

Json = dict[str, Any]

# Arguments: setup, run. It uses no program but bash. With `set -m` each script gets a process group, so
# SIGTERM reaches the program that it is waiting for; the script's own trap makes it wait for that to end.
_WRAPPER = """\
export SEATRIAL_HOST_INDEX=$(((SEATRIAL_JOB_INDEX * {pods} + SEATRIAL_POD_INDEX) * {containers} + {container}))
unset SEATRIAL_JOB_INDEX SEATRIAL_POD_INDEX
child= stopped=
trap 'stopped=1; [ -z "$child" ] || kill -TERM -- "-$child" 2>/dev/null' TERM INT
{on_exit}step() {{
  [ -z "$stopped" ] || return 143
  set -m
  "$BASH" -euo pipefail -c "trap 'exit 143' TERM; $2" "$1" </dev/null &
  child=$!
  set +m
  [ -z "$stopped" ] || kill -TERM -- "-$child"
  while wait "$child"; code=$?; kill -0 "$child" 2>/dev/null; do :; done
  return "$code"
}}
if [ -n "$1" ]; then
  step setup "$1" || {{ code=$?; {{ printf {setup_failed} >{message_path}; }} 2>/dev/null; exit "$code"; }}
fi
step run "$2"
"""
_MESSAGE_PATH = "/dev/termination-log"


def literal(text: str) -> str:
    """Kubernetes expands $(NAME) and $$ in commands and variables. This makes text arrive as it is."""
    return text.replace("$", "$$")


def variables(values: Mapping[str, str | int | Json]) -> list[Json]:
    """Text is literal, and a mapping says where the value comes from."""
    return [
        {"name": name} | ({"valueFrom": value} if isinstance(value, dict) else {"value": literal(str(value))})
        for name, value in values.items()
    ]


def annotation(key: str) -> Json:
    return {"fieldRef": {"fieldPath": f"metadata.annotations['{key}']"}}


def own_container(
    shape: Shape, env: Mapping[str, str | int | Json], limits: Json, index: int = 0, on_exit: str = ""
) -> Json:
    """`env` is what the hardware needs; the test's own variables win over it."""
    workload, test = shape.workload, shape.workload.test
    ours: Json = {
        "SEATRIAL_HOST_COUNT": shape.hosts,
        "SEATRIAL_POD_INDEX": annotation(labels.COMPLETION_INDEX),
    }
    if shape.cluster.jobset:
        ours["SEATRIAL_JOB_INDEX"] = annotation(labels.JOB_INDEX)
    secrets = {name: {"secretKeyRef": {"name": workload.name, "key": name}} for name in test.secrets}
    wrapper = _WRAPPER.format(
        pods=shape.pods_per_job,
        containers=len(shape.containers),
        container=index,
        on_exit=on_exit and f"trap '{on_exit}' EXIT\n",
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
        "env": variables({**env, **workload.env, **secrets, **ours}),
        "terminationMessagePath": _MESSAGE_PATH,
        "securityContext": {"privileged": shape.cluster.jobset},
        "resources": {"limits": limits},
        "volumeMounts": [],
    }


def host_path(name: str, path: str) -> Json:
    return {"name": name, "hostPath": {"path": path}}


def mounts(paths: Mapping[str, str]) -> list[Json]:
    return [{"name": volume, "mountPath": path} for volume, path in paths.items()]


def shared_memory(limit: str | None = None) -> Json:
    return {"name": "dshm", "emptyDir": {"medium": "Memory"} | ({"sizeLimit": limit} if limit else {})}
