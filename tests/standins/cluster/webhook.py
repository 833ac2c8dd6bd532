"""What JobSet's and Kueue's webhooks do to a new JobSet: defaults, limits on names, and suspension."""

import json
import re

from aiohttp import web

from tests.standins.cluster.api import base64_of, labels_of, name_of

QUEUE = "kueue.x-k8s.io/queue-name"
COVERED = {"test-cluster/webhook": "true"}  # the label of the namespaces that it covers


def configuration(url, ca):
    rule = {"apiGroups": ["jobset.x-k8s.io"], "apiVersions": ["*"], "resources": ["jobsets"]}
    hook = {
        "name": "vjobset.kb.io",
        "clientConfig": {"url": url, "caBundle": base64_of(ca)},
        "rules": [rule | {"operations": ["CREATE"]}],
        "namespaceSelector": {"matchLabels": COVERED},
        "sideEffects": "None",
        "admissionReviewVersions": ["v1"],
        "timeoutSeconds": 30,
    }
    return {"kind": "MutatingWebhookConfiguration", "metadata": {"name": "jobset"}, "webhooks": [hook]}


async def review(request):
    body = await request.json()
    asked = body.pop("request")
    fill_in(jobset := asked["object"])
    if problem := next(problems(jobset), None):
        answer = {"allowed": False, "status": {"code": 403, "reason": "Forbidden", "message": problem}}
    else:
        patch = json.dumps([{"op": "add", "path": "/spec", "value": jobset["spec"]}])
        answer = {"allowed": True, "patchType": "JSONPatch", "patch": base64_of(patch.encode())}
    return web.json_response(body | {"response": answer | {"uid": asked["uid"]}})


def fill_in(jobset):
    spec = jobset.setdefault("spec", {})
    spec.setdefault("successPolicy", {"operator": "All"})
    spec.setdefault("startupPolicy", {"startupPolicyOrder": "AnyOrder"})
    spec["network"] = {"enableDNSHostnames": True, "publishNotReadyAddresses": True} | spec.get("network", {})
    for index, rule in enumerate(spec.get("failurePolicy", {}).get("rules", [])):
        rule.setdefault("name", f"failurePolicyRule{index}")
    for replicated in spec.setdefault("replicatedJobs", []):
        replicated.setdefault("replicas", 1)
        job = replicated.setdefault("template", {}).setdefault("spec", {})
        job.setdefault("completionMode", "Indexed")
        job.setdefault("template", {}).setdefault("spec", {}).setdefault("restartPolicy", "OnFailure")
    if QUEUE in labels_of(jobset):
        spec["suspend"] = True


def problems(jobset):
    spec = jobset["spec"]
    for replicated in spec["replicatedJobs"]:
        job = replicated["template"]["spec"]
        names = {
            "job": f"{jobset['metadata'].get('name', 'xxxxx')}-{replicated['name']}-{replicated['replicas'] - 1}"
        }
        if job["completionMode"] == "Indexed" and "completions" in job:
            names["pod"] = f"{names['job']}-{job['completions'] - 1}-abcde"
        for what, name in names.items():
            if len(name) > 63:
                yield f"JobSet name is too long, {what} names generated for this JobSet will exceed 63 characters"
            if not re.fullmatch(r"[a-z]([-a-z0-9]*[a-z0-9])?", name):
                yield "a DNS-1035 label must consist of lower case alphanumeric characters or '-'"
    if "coordinator" in spec and len(coordinator(jobset)) > 63:
        yield f"spec.coordinator: the label value {coordinator(jobset)!r} must be no more than 63 characters"
    rules = spec.get("failurePolicy", {}).get("rules", [])
    for rule in rules:
        if not re.fullmatch(r"[A-Za-z]([A-Za-z0-9_,:]*[A-Za-z0-9_])?", rule["name"]):
            yield f"invalid failure policy rule name '{rule['name']}'"
    known = [replicated["name"] for replicated in spec["replicatedJobs"]]
    for policy in [spec["successPolicy"], *rules]:
        for target in set(policy.get("targetReplicatedJobs", [])) - set(known):
            yield f"invalid replicatedJob name '{target}' does not appear in .spec.ReplicatedJobs"


def subdomain(jobset):
    return jobset["spec"]["network"].get("subdomain") or name_of(jobset)


def coordinator(jobset):
    chosen = jobset["spec"]["coordinator"]
    host = (
        f"{name_of(jobset)}-{chosen['replicatedJob']}-{chosen.get('jobIndex', 0)}-{chosen.get('podIndex', 0)}"
    )
    return f"{host}.{subdomain(jobset)}"
