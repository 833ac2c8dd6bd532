"""Decide what each step of a DAG, beside xlml's usual ones, means for its tests."""

import re
from collections.abc import Iterator

from seatrial.judge.own_checks import LogContains
from seatrial.xlml.child.marks import MARK
from seatrial.xlml.convert import Call, Json
from seatrial.xlml.scripts import Unportable

# The tasks in xlml's own package whose work Seatrial does itself.
_USUAL = re.compile(
    r"generate_\w+|(create|delete)_\w+_request|wait_for_(ready_queued_resource|\w+_(deletion|creation))"
    r"|wait_for_workload_(start|completion)|ssh_(tpu|host)|run_workload|clean_up_\w+|process_metrics"
    r"|get_(ip_address|existing_resource)|obtain_persist_ssh_keys|xplane_to_metrics|deploy_job"
    r"|wait_all_pods_ready|stream_logs|task_path_decider"
)
_INTERRUPTION = ("wait_for_workload_reach_step", "wait_for_file_to_exist", "delete_node")
_CLEAN_UP = re.compile(
    r"(?!.*(valid|check|verif|assert))(scale_down|clean_?up|tear_?down|wait_for_cpc_deletion)"
)
_TERM = re.compile(r'(?:(?:textPayload|jsonPayload\.message)(:|=~))?"([^"\\]*(?:\\[^"][^"\\]*)*)"')


def is_usual(task: Json) -> bool:
    is_xlmls = task["call"] is not None and task["module"].startswith("xlml.")
    if task["name"] in ("EmptyOperator", "generate_timestamp"):
        return True
    return is_xlmls and bool(_USUAL.fullmatch(task["name"]) or task["name"] in _INTERRUPTION)


def is_clean_up(task: Json) -> bool:
    return bool(task["is_teardown"] or _CLEAN_UP.match(task["name"]))


def prepares(task: Json) -> bool:
    return not is_clean_up(task) and not task["name"].startswith(("validate", "check"))


def interruption(call: Call) -> tuple[int, bool] | None:
    """Return the step at which xlml deletes a node of the test, and whether that is the last node."""
    if not call.named(*_INTERRUPTION):
        return None
    reach, delete = call.named("wait_for_workload_reach_step"), call.named("delete_node")
    if len(reach) != 1 or len(delete) != 1 or call.settings.get("check_file_exists"):
        raise Unportable(
            "it deletes a node once a checkpoint's file exists, and steps cannot wait for a file"
        )
    call.notes.append("its steps kill a pod, where xlml deleted the pod's node")
    return int(reach[0]["args"]["expect_reach_to_step"]), bool(delete[0]["args"].get("last_node"))


def checks_for(task: Json) -> list[LogContains]:
    """Return the checks that do what a step did, if it is one of xlml's helpers that search the test's log."""
    args, regexes = task["args"], []
    is_helper = task["module"].endswith(("validation_util", "xlml.utils.xpk")) and not MARK.search(repr(args))
    if is_helper and task["name"] == "validate_checkpoint_at_steps_are_saved":
        regexes = [
            _on_one_line(["'event_type': 'save'", rf"'step': {step}\b"]) for step in args["steps_to_validate"]
        ]
    elif is_helper and task["name"] == "validate_log_exist" and args.get("namespace", "default") == "default":
        regexes = [_on_one_line(list(_terms(args["text_filter"] or "")))]
    elif is_helper and "expect_log_contains" in args and args.get("expected_count", 1) == 1:
        texts = args["expect_log_contains"]
        regexes = [re.escape(text) for text in ([texts] if isinstance(texts, str) else texts)]
    if not regexes:
        raise Unportable(f"the step {task['name']} may decide its verdict, and has no counterpart here")
    return [LogContains(regex) for regex in regexes]


def _terms(query: str) -> Iterator[str]:
    """Yield a regular expression for each condition of a Cloud Logging query, if they are joined by AND."""
    for condition in query.split(" AND "):
        terms = [
            _TERM.fullmatch(term) for term in condition.removeprefix("(").removesuffix(")").split(" OR ")
        ]
        if not all(terms):
            raise Unportable(f"the log query {query} decides its verdict, and cannot be translated")
        yield "|".join(dict.fromkeys(_as_regex(term[1], term[2]) for term in terms if term))


def _as_regex(operator: str | None, text: str) -> str:
    """Return the regular expression for a term. Cloud Logging ignores letter case, except with `=~`."""
    return text if operator == "=~" else "(?i:{})".format(re.escape(text).replace("\\ ", " "))


def _on_one_line(regexes: list[str]) -> str:
    return regexes[0] if len(regexes) == 1 else "^" + "".join(f"(?=.*(?:{regex}))" for regex in regexes)
