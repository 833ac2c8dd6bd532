"""The labels and annotations on a workload's objects."""

# Labels on the JobSet or Job, its Service and Secret, and every pod.
SITE = "seatrial.dev/site"
WORKLOAD = "seatrial.dev/workload"
NODE_POOL = "seatrial.dev/node-pool"  # only if the target scales one

# An annotation on the JobSet or Job: a `Resource`, as JSON.
RESOURCE = "seatrial.dev/resource"

# An annotation that `interrupt` puts on the JobSet or Job: the latest `Kill`, as JSON.
KILL = "seatrial.dev/interrupted"

# An annotation that `keep` puts on the JobSet or Job.
KEPT = "seatrial.dev/kept"

# A line of a container's termination message, if it was `setup` that failed.
SETUP_FAILED = "setup"

# The start of a container's termination message, if it could not unpack the workdir.
NO_WORKDIR = "the workdir cannot be unpacked"

QUEUE = "kueue.x-k8s.io/queue-name"
REPLICATED_JOB = "jobset.sigs.k8s.io/replicatedjob-name"
JOB_INDEX = "jobset.sigs.k8s.io/job-index"
RESTART_ATTEMPT = "jobset.sigs.k8s.io/restart-attempt"
COMPLETION_INDEX = "batch.kubernetes.io/job-completion-index"

# The first line of a host's log. It is not stored, and shows that the node has not rotated the start away.
FIRST_LINE = "seatrial: start of the log"
# A container that outlives its script prints this, the exit code and its termination message.
SCRIPT_ENDED = "\x1eseatrial ended "
