"""Development: production's clusters at a lower priority, with no schedules and an output of its own."""

from blocks import prod
from seatrial import GkeOptions, Site

# Only production scales a node pool, so that a run here cannot take its nodes away.
AS_A_GUEST = {"options": GkeOptions(priority="low"), "node_pool": None}

site = Site(
    name="dev",
    output="gs://ml-auto-solutions/output/dev",
    targets={name: cluster.model_copy(update=AS_A_GUEST) for name, cluster in prod.clusters.items()},
)
