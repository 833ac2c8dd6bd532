"""The `cluster` fixture: a real Kubernetes control plane on loopback, with stand-ins for nodes, JobSet and Kueue.

Every call is synchronous, and may be made from an async test: the stand-ins have a thread of their own.
Objects are dicts. Where a pod, node or JobSet is asked for, give the object or its name.

Connecting
    cluster.url, .ca_file (Path), .token (an admin's), .kubeconfig (dict), .kubeconfig_file (Path)
    cluster.namespace       fresh for each test, with the LocalQueue `multislice-queue` (= cluster.queue)
    cluster.published_crds  whether the JobSet and Workload CRDs are the published ones, or have no schema
    xpk's priority classes exist. The ServiceAccount `xpk-sa` does not. JobSet's and Kueue's webhook (defaults,
    name limits, suspend) covers cluster.namespace alone, so `default` shows the bare CRD to a dry run.

Looking and changing, as an admin. `kind` is "Pod", "JobSet", "Workload", ...; errors raise httpx.HTTPStatusError.
    cluster.get(kind, name) -> object or None        cluster.list(kind, labels="a=b") -> objects
    cluster.create(object, dry_run=False)            strict; one with no namespace, such as a ClusterRole or
                                                     GKENetworkParamSet, is removed after the test too
    cluster.patch(kind, name, merge_patch)           cluster.delete(kind, name)
    cluster.api                                      an httpx.Client, for all else
    cluster.logs(pod, container=None, **params) -> bytes
    cluster.wait_for_pods(count=1, phase="Running", labels="") -> pods, by name. It blocks: in an async test
                                                     whose own tasks must go on, use asyncio.to_thread
    cluster.token_for(service_account) -> str
    cluster.runs            each container start: .pod, .container, .image, .node, .argv, .env
    cluster.leftovers() -> ["Kind/name", "process POD/CONTAINER"]; the garbage collector takes a moment, so
                                                     wait for it to be empty

Hardware and images. A cluster starts with no node, and no image but the sidecars'.
    cluster.add_nodes(accelerator, count=1, pool=None, labels=None, topology=None) -> node names
        "v4-8": `count` slices, a pool each (POOL, or POOL-0, POOL-1, ...). "h100-80gb-8": `count` nodes.
        "n2-standard-64-1": `count` times that many hosts. Pathways needs add_nodes("n2-standard-64-1", pool="cpu-np").
    cluster.add_node(resources, labels=None) -> name     of no provider, with a taint for each resource
    cluster.remove_nodes(pool)
    cluster.add_image(name, folder=None, command=None, entrypoint=(), env=None)
        Containers start in `folder` (default: an empty one), with its bin/ first on PATH. A name with no tag
        matches every tag, and any name matches its repository by digest. `command` replaces the container's
        command and args. The Pathways, TCPX and TCPXO images wait for SIGTERM or for
        /usr/share/workload/workload_terminated. An unknown image gives ErrImagePull, then ImagePullBackOff.

Containers are processes of this machine, and see its files, such as `tmp_path`.
    In command, args and env, the termination message's path and the mount paths of emptyDir, CSI, Secret and
    ConfigMap volumes (but not /tmp and /dev/shm) are rewritten to a folder of the pod's; `runs` has them as sent.
    HOME and TMPDIR are empty folders. KUBECONFIG holds the ServiceAccount's token, unless automount is off.
    cluster.url_for_pods = cluster.proxy.url   the server in the KUBECONFIG of pods that start from now on
    As for a real PID 1, SIGTERM does nothing to a main process that has no handler for it.
    cluster.max_grace = 1       cuts every grace period to that many seconds (default: None)
    cluster.lift_gates = False  leaves gke.io/topology-aware-auto-* scheduling gates in place
    stdout and stderr are one pipe. Lines that are read together share a timestamp. There is no DNS, but a
    variable that is a peer's HOST.SUBDOMAIN:PORT becomes 127.0.0.1:PORT, if the pod could have looked it up.

Kueue admits at once, unless told otherwise. It chooses no flavor, and never preempts by itself.
    cluster.set_quota({"google.com/tpu": 8}, queue=...)   creates the queue if need be. Gives Kueue's "insufficient
                                      unused quota", "maximum capacity" or "unavailable in ClusterQueue"
    cluster.hold(message=...)         admit nothing more, and give this reason
    cluster.set_flavors("a", "b")     in the ClusterQueue, which starts with "default"
    cluster.admit()                   end the hold
    cluster.evict(jobset, reason="Preempted")   and hold, until admit()
    A queue that does not exist is Inadmissible. The max-exec-time label deactivates the Workload.
    cluster.kueue.recovery_seconds    evict a workload that was ready, and has not been for so long (default: 1800)
    cluster.kueue.selects_the_namespace = False   admit nothing, as for a request above its limit or a LimitRange
    A JobSet with an unknown priority class gets no Workload.

When no pod appears, look in cluster.list("Event"): a Job or pod that the API server refuses shows only there.

Faults
    cluster.oom_kill(pod, container=None)
    cluster.preempt(pod, reason="PreemptionByScheduler")   DisruptionTarget, then a graceful delete. With
                                      "TerminationByKubelet" (a spot reclaim) the pod fails and stays
    cluster.evict_pod(pod, message)   its kubelet kills it: Failed and Evicted, with no status of its containers
    cluster.remove_pod(pod)           gone at once with no last status; its Job does not count it, and makes another
    cluster.lose_node(node)           its processes die unreported; its pods stay Running, with Ready=False
    cluster.remove_node(node)         the same, then what the pod collector does: DeletionByPodGC, Failed, deleted
    cluster.drop_log_streams(cleanly=True)   ends every open log request, or cuts its connection
    cluster.rotate_log(pod, container=None)  new requests no longer get what was written so far
    cluster.hold_log(pod, held=True)         open requests fall behind; each then ends its file, and goes to the newest
    cluster.restart_api_server()      returns when it is ready again (seconds)

cluster.proxy stands in front of the API server, with its own .url, .kubeconfig and .kubeconfig_file (same CA, token).
    A rule takes method=None, path="" (a regular expression, searched in the path with its query) and times=1
    (None: always). The first that matches applies. It returns a rule, with .hits and .release(), which ends it.
    proxy.answer(status, message=None, headers=None, ...)   a Status, without forwarding
    proxy.lose_reply(...)             forwards, then cuts the connection
    proxy.hang(...)                   accepts, and neither forwards nor answers
    proxy.hold_reply(...)             forwards, and answers after release(); .hits counts once the server has replied
    proxy.cut_watches(expired=False)  cuts open watches, or ends them with a 410 ERROR event
    proxy.clear()                     releases every rule
    proxy.requests                    each with .at (time.time()), .method, .path, .query (dict), .token, .body, .status
    proxy.open_watches                the requests among them that are watches still open

The stand-ins differ from a live GKE cluster in these ways:

- There are no images, devices, resource limits, DNS or pod networks. The Pathways and GPUDirect sidecars only wait.
- Volumes are not mounted. Their paths are rewritten in a container's command, arguments and variables, but not in
  script files. `/tmp`, `/dev/shm` and host paths are the machine's own.
- A pod's token is reached through `KUBECONFIG`, and `kubectl exec` has no terminal.
- stdout and stderr keep their order, which a real runtime does not promise.
- GKE's `TPU_WORKER_*` and `MEGASCALE_*` variables are not injected.
- Kueue chooses no flavor, and has no admission checks or priorities. JobSet has no `dependsOn`, and its exclusive
  placement uses pod affinity. Without `../shared/data/crds`, their CRDs have no schema.
- A lost node's pods stay until the test removes the node. Back-offs last half a second.
"""
