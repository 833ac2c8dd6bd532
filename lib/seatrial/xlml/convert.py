"""Turn one recorded call to xlml's API into a test and its target, and rewrite its scripts to mean the same."""

import re
import shlex
from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import timedelta
from typing import Any

from seatrial.backends.gke.target import GkeCluster
from seatrial.backends.vms.target import GpuVms, TpuVms
from seatrial.metrics.sources import JsonLines, TensorBoard
from seatrial.spec.errors import BadInput
from seatrial.spec.options import GkeOptions, VmOptions
from seatrial.spec.sources import Source
from seatrial.spec.target import Target
from seatrial.spec.test import Test
from seatrial.spec.xlml import gpu_name, job_script
from seatrial.xlml.child.marks import MARK, mark, parse

# A here-document, an escape, a quoted string or a comment.
_QUOTED = re.compile(
    r"""(?<!<)<<-?[ ]*(?P<quote>['"\\]?)(?P<end>\w+)['"]?[^\n]*(?P<body>\n.*?)^\t*(?P=end)$"""
    r"""|\\.|'[^']*'|"(?:\\.|[^"\\])*"|(?<!\S)\#[^\n]*""",
    re.DOTALL | re.MULTILINE,
)
# These cannot fail to any purpose, or end by SIGPIPE.
_HARMLESS_PIPE = re.compile(
    r"\b(yes|echo|printf|ls|cat|grep|cut|sort|head|tail|awk|sed|tr)\b[^|;&\n]*\|(?!\|)"
)


class Unportable(Exception):
    """A test cannot be imported. The message says why."""


def with_variables(script: str, variable: Callable[[str, str], str]) -> str:
    """Replace each mark by the shell's expansion for its kind and detail, also inside single quotes."""
    spans = list(_QUOTED.finditer(script))

    def replace(found: re.Match[str]) -> str:
        expansion = variable(*parse(found))
        span = next((each for each in spans if each.start() < found.start() < each.end()), None)
        if span and span["quote"] and found.start() > span.start("body"):
            raise Unportable(f"it needs {expansion} in a quoted here-document")
        return f"'\"{expansion}\"'" if span and span[0][0] == "'" else expansion

    return MARK.sub(replace, script)


def with_old_options(script: str, has_secrets: bool) -> str:
    """Turn off what `set -euo pipefail` adds to xlml's shell. A trace would print secrets, so those get none."""
    if not (found := re.match(r"set -xue[;\n]?", script)):
        return f"set +eu +o pipefail\n{script}"
    return f"set {'-ue' if has_secrets else '-xue'} +o pipefail\n{script[found.end() :]}"


def through_xpk(script: str) -> str:
    """Return what a pod received of a script, with one command a line where that changes nothing."""
    # xlml puts it between single quotes on xpk's command line, so its own single quotes are consumed.
    with suppress(ValueError):
        [script] = shlex.split(f"'{script}'")
    if re.search(r"\(\(|<<|;[;&]|\$\{[^}]*;|\$'|\"[^\"]*\$\([^)]*\"", script):
        return script
    pattern = rf"{_QUOTED.pattern}|(?P<semicolon>;(?! *(?:do|then)\b) *)"
    return re.sub(
        pattern, lambda found: "\n" if found["semicolon"] else found[0], script, flags=_QUOTED.flags
    )


def hides_a_failure(script: str) -> bool:
    """Return whether a command that matters has its exit status replaced by a pipe's."""
    return bool(re.search(r"(?<!\|)\|(?!\|)", _HARMLESS_PIPE.sub("", script)))


def as_glob(regex: str) -> str:
    """Return the glob for a regular expression that is matched from the start of a name."""
    glob = regex.removeprefix("^").replace(".*", "*").replace(".+", "?*").replace("\\.", ".")
    if re.search(r"[\\^$+|()\[\]]|\{\d", glob.removesuffix("$")):
        raise Unportable(f"its metrics are found by the regular expression {regex}, which is no glob")
    return glob[:-1] if glob.endswith("$") else glob.rstrip("*") + "*"


Json = dict[str, Any]
OS_LOGIN: Json = {"ssh_user": "your_os_login_user", "os_login_key": "OS_LOGIN_SSH_PRIVATE_KEY"}
NO_TIMEOUT = 3 * 3600  # xlml's clean-up deletes a TPU without a timeout after this long
_TIME = mark("time")
_DECIDING = ("wait_for_workload_completion", "ssh_tpu", "ssh_host", "stream_logs")
_REDUCE: Json = {"LAST": "last", "AVERAGE": "mean", "MEDIAN": "median"}


class Call:
    """One test of a DAG: the arguments of the call that defined it, and the tasks that the call made."""

    def __init__(self, dag: Json, index: int) -> None:
        self.dag, local = dag, dag["calls"][index]
        self.tasks = [task for task in dag["tasks"].values() if task["call"] == index]
        own = local.get("self") or {}
        self.settings = settings = local | own | (own.get("runner_config") or {})
        self.config = settings.get("task_test_config") or settings.get("test_cfg") or {}
        self.gcp = settings.get("task_gcp_config") or {}
        self.id: str = self.config.get("benchmark_id") or self.tasks[0]["id"]
        # The task that fails when the test's script does.
        self.deciding = (self.named(*_DECIDING) or self.tasks)[-1]
        self.group = self.deciding["id"].rpartition(self.id)[0].strip(".")
        self.notes: list[str] = []
        self.secrets: dict[str, str] = {}  # for each secret, its Airflow Variable
        self.env: dict[str, str] = {}
        self.shared: set[str] = set()  # the steps whose folders it shares

    def named(self, *names: str) -> list[Json]:
        return [task for task in self.tasks if task["name"] in names]

    def convert(self) -> tuple[Test, Target]:
        if self.deciding["name"] not in _DECIDING or not self.gcp:
            raise Unportable("it is not one of xlml's TPU VM, GPU VM, xpk or GKE Job tests")
        kind = {"ssh_tpu": self._on_tpu_vms, "ssh_host": self._on_gpu_vm, "stream_logs": self._as_job}
        try:
            target, fields = kind.get(self.deciding["name"], self._through_xpk)()
            self._template(
                repr([target, self.id, self.config["task_owner"], fields.get("options")]), allowed=()
            )
            fields = {"timeout": self.config["timeout"] or NO_TIMEOUT} | fields
            fields |= {key: timedelta(seconds=fields[key]) for key in ("timeout", "queue_timeout")}
            texts = {key: self._script(fields[key]) for key in ("setup", "run") if fields.get(key)}
            fields |= {key: with_old_options(text, bool(self.secrets)) for key, text in texts.items()}
            if "image" in fields:
                fields["image"] = self._template(fields["image"], ("date", "param"))
            test = Test(
                name=self.config["test_name"],
                owner=self.config["task_owner"] or None,
                group=self.group or None,
                metrics=[*self._metrics()],
                env=self.env,
                secrets=sorted(self.secrets),
                **fields,
            )
        except (BadInput, ValueError, KeyError, TypeError) as error:
            raise Unportable(f"Seatrial does not accept it: {error}") from None
        if not self.config["timeout"]:
            self.notes.append(f"xlml's config has no timeout, so it is {test.timeout}")
        return (test if target.id_for(test) == self.id else test.replace(id=self.id)), target

    def _through_xpk(self) -> tuple[Target, Json]:
        [launch], [start] = self.named("run_workload"), self.named("wait_for_workload_start")
        sent = launch["args"]
        is_h100 = sent["accelerator_type"].startswith("h100")
        target = self._cluster(
            sent["cluster_name"],
            namespace=sent.get("namespace") or "default",
            legacy_gpu_layout=is_h100,  # xlml pins xpk 0.4 for these
            topology_scheduler=sent["accelerator_type"] == "h100-mega-80gb-8",
            multi_tier_checkpointing=bool(sent.get("mtc_enabled")),
        )
        ramdisk = sent.get("ramdisk_directory")
        options = GkeOptions(
            priority=sent.get("priority"),
            max_restarts=sent.get("max_restart") or None,
            pathways=sent.get("use_pathways") or None,
            ramdisk="/" + ramdisk.lstrip("/") if ramdisk and not sent.get("use_pathways") else None,
        )
        if sent.get("use_vertex_tensorboard"):
            self.notes.append("no Vertex AI TensorBoard is set up for it")
        run = through_xpk(sent["run_cmds"])
        if setup := self.config["set_up_cmds"]:
            self.notes.append("its set_up_cmds, which xlml never sent to xpk, now run first, in its shell")
            run = _prefixed(run, setup)
        return target, {
            "accelerator": sent["accelerator_type"],
            "replicas": sent["num_slices"],
            "image": sent["docker_image"],
            "run": self._with_env(run, {"GCS_OUTPUT": sent["gcs_path"]}),
            "timeout": self.deciding["timeout"],
            "queue_timeout": start["timeout"],
            "options": options if options != GkeOptions() else None,
        }

    def _as_job(self) -> tuple[Target, Json]:
        config, gpu = self.config, self.config["accelerator"]
        return self._cluster(self.settings["cluster_name"], jobset=False, queue=None), {
            "accelerator": gpu_name(gpu["accelerator_type"], gpu["count"]),
            "replicas": config["num_hosts"],
            "image": config["docker_image"],
            "run": job_script([*config["entrypoint_script"], *config["test_command"]]),
            "timeout": config["timeout"] or 3600,
            "queue_timeout": self.settings["job_create_timeout"],
        }

    def _cluster(self, name: str, **fields: Any) -> Target:
        region = "-".join(self.gcp["zone"].split("-")[:2])
        return GkeCluster(project=self.gcp["project_name"], location=region, name=name, **fields)

    def _on_tpu_vms(self) -> tuple[Target, Json]:
        tpu, [setup, run] = self.config["accelerator"], [task["args"] for task in self.named("ssh_tpu")]
        billing = "spot" if tpu.get("preemptible") else "reserved" if tpu["reserved"] else "on_demand"
        login = OS_LOGIN if self.named("obtain_persist_ssh_keys") else {}
        script = self._with_env(run["cmds"], run["env"] or {})
        if setup["all_workers"] and not run["all_workers"]:
            script = _prefixed(script, ['[ "$SEATRIAL_HOST_INDEX" = 0 ] || exit 0'])
        return TpuVms(**self._place(billing, tpu["network"], tpu["subnetwork"]), **login), {
            "accelerator": tpu["name"],
            "replicas": self.config["num_slices"],
            "setup": setup["cmds"],
            "run": script,
            "queue_timeout": self.settings["tpu_create_timeout"],
            "options": VmOptions(
                runtime_version=tpu["runtime_version"], all_workers=setup["all_workers"] and None
            ),
        }

    def _on_gpu_vm(self) -> tuple[Target, Json]:
        gpu, settings, [*setup, run] = self.config["accelerator"], self.settings, self.named("ssh_host")
        fields = {
            "accelerator": gpu_name(gpu["accelerator_type"].replace("h200-80gb", "h200-141gb"), gpu["count"]),
            "setup": setup[0]["args"]["cmds"] if setup else None,
            "run": self._with_env(run["args"]["cmds"], run["args"].get("env") or {}),
            "queue_timeout": settings["gpu_create_timeout"],
        }
        # Scripts name this user's home folder, and containers that are named after it.
        user: Json = {"ssh_user": "cloud-ml-auto-solutions"}
        if instance := settings.get("existing_instance_name"):
            return GpuVms(**self._place("on_demand", None, None), instance=instance, **user), fields
        options = VmOptions(
            machine_type=gpu["machine_type"],
            boot_image=f"projects/{settings['image_project']}/global/images/family/{settings['image_family']}",
            disk_gb=gpu.get("disk_size_gb"),
            local_ssds=gpu["count"] if gpu.get("attach_local_ssd") else None,
            install_driver=settings.get("install_nvidia_drivers") or None,
        )
        billing = "reserved" if settings.get("reservation") else "on_demand"
        place = self._place(billing, gpu.get("subnetwork") and gpu["network"], gpu.get("subnetwork"))
        return GpuVms(**place, **user), fields | {"options": options}

    def _place(self, billing: str, network: str | None, subnetwork: str | None) -> Json:
        corrected = subnetwork and re.sub(r"/global/networks/[^/]+/regions/", "/regions/", subnetwork)
        if corrected != subnetwork:
            self.notes.append("the malformed path of its subnetwork is corrected in the target")
        place = {"project": self.gcp["project_name"], "zone": self.gcp["zone"], "billing": billing}
        return place | {"network": network or "default", "subnetwork": corrected or None}

    def _with_env(self, script: str, env: dict[str, str]) -> str:
        """Export variables as xlml did, through a shell. Seatrial sets GCS_OUTPUT to the test's own folder."""
        own = {("GCS_OUTPUT", mark("folder", task["id"])) for task in self.tasks}
        exports = [f"export {name}={value}" for name, value in env.items() if (name, value) not in own]
        return _prefixed(script, exports)

    def _metrics(self) -> Iterator[Source]:
        for args in (task["args"] for task in self.named("process_metrics")):
            config = args["task_metric_config"] or {}
            folder = args.get("folder_location") if config.get("use_runtime_generated_gcs_folder") else None
            if lines := config.get("json_lines"):
                yield JsonLines(self._path(folder, lines["file_location"]))
            if summary := config.get("tensorboard_summary"):
                location = summary["file_location"]
                location = as_glob(location) if summary.get("use_regex_file_location") else location
                # Some commits pass on the base folder in place of this step's result.
                for step in self.named("generate_tb_file_location"):
                    location = "{base_output_directory}/{run_name}/tensorboard".format(**step["args"])
                yield TensorBoard(
                    self._path(folder, location),
                    reduce=_REDUCE[summary["aggregation_strategy"]],
                    include=[*map(as_glob, summary["include_tag_patterns"] or [])],
                    exclude=[*map(as_glob, summary["exclude_tag_patterns"] or [])],
                )
            if config.get("profile"):
                self.notes.append("the metrics of its XProf profile are not read")

    def _path(self, folder: str | None, location: str) -> str:
        whole = location if not folder or "://" in location else f"{folder}/{location}"
        path = self._template(whole, ("date", "time", "run", "folder"))
        return re.sub(r"^\{output\}/*(?=[^/])|(?<=[^:]/)/+", "", path)

    def _script(self, script: str) -> str:
        return with_variables(script.replace(f"{self.id}-{_TIME}", _TIME), self._variable)

    def _variable(self, kind: str, detail: str) -> str:
        """Return the shell's expansion for a mark."""
        # xlml keeps a TPU's name in the Variable that has the test's id.
        if (kind, detail) == ("secret", self.id) and self.named("ssh_tpu"):
            return "${SEATRIAL_TPU_NAME}"
        if kind == "secret":
            self.secrets[name := re.sub(r"\W|^(?=\d)", "_", detail, flags=re.ASCII).upper()] = detail
            return f"${{{name}}}"
        if kind == "param":
            name, dash, fallback = detail.partition(":-")
            self.env[variable := "PARAM_" + re.sub(r"\W", "_", name).upper()] = mark("param", name)
            return f"${{{variable}{dash}{self._script(fallback)}}}"
        if kind == "date" and detail != "-":
            return f"${{SEATRIAL_DATE//-/{detail}}}"
        name, _, rest = self._placeholder(kind, detail, (kind,))[1:].partition("}")
        return f"${{SEATRIAL_{name.upper()}}}{rest}"

    def _template(self, text: str, allowed: tuple[str, ...]) -> str:
        """Return a text with Seatrial's placeholders for its marks, which must be of the allowed kinds."""
        text = text.replace(f"{self.id}-{_TIME}", _TIME)
        return MARK.sub(lambda found: self._placeholder(*parse(found), allowed), text)

    def _placeholder(self, kind: str, detail: str, allowed: tuple[str, ...]) -> str:
        if kind == "unknown":
            raise Unportable(f"it depends on {detail}")
        if kind not in allowed or (kind == "date" and detail != "-") or ":-" in detail:
            raise Unportable(
                f"it needs {mark(kind, detail)} outside a script, where that cannot be filled in"
            )
        if kind == "folder" and (step := self.dag["tasks"][detail]) not in self.tasks:
            self.shared.add(detail)
            name = step["args"]["benchmark_id"]
            same = [task for task in self.dag["tasks"].values() if task["args"].get("benchmark_id") == name]
            return "{shared}" + re.sub(r"[^\w.-]", "_", detail if same[1:] else name) + "/"
        names = {"date": "{date}", "time": "{run_name}", "run": "{run_id}", "folder": "{output}"}
        return names.get(kind, mark(kind, detail))


def _prefixed(script: str, lines: list[str]) -> str:
    """Return a script with these lines at its start, after its `set`."""
    first, rest = re.split(r"[;\n]|$", script, maxsplit=1) if script.startswith("set -xue") else ("", script)
    return "\n".join(filter(None, [first, *lines, rest]))
