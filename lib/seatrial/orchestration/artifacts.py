"""Publish a page on a flow run in Prefect's UI."""

from prefect import get_client
from prefect.artifacts import acreate_markdown_artifact
from prefect.client.schemas.filters import ArtifactFilter
from prefect.client.schemas.objects import FlowRun


async def replace_artifact(flow_run: FlowRun, key: str, description: str, markdown: str) -> None:
    """Publish a Markdown artifact, and delete those of the same key from the run's earlier tries."""
    ours = ArtifactFilter.model_validate({"key": {"any_": [key]}, "flow_run_id": {"any_": [flow_run.id]}})
    new = await acreate_markdown_artifact(markdown, key, description)
    async with get_client() as client:
        for artifact in await client.read_artifacts(artifact_filter=ours):
            if artifact.id != new:
                await client.delete_artifact(artifact.id)
