"""What Seatrial says of the night: its rows in BigQuery, its result.json files and its states in Prefect."""

import json
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

TABLES = ("job_history", "metric_history", "metadata_history", "seatrial_history")


@dataclass
class Told:
    tables: dict
    files: dict  # each result.json, by the name of its attempt
    subflows: dict  # the names of the states of each test's subflows, oldest first
    created: dict  # the time of each subflow, by its id

    def __post_init__(self):
        """Each whole result, oldest first, with its `table`, `uuid`, `name`, and the times `at` and `judged`."""
        metadata = self.tables["metadata_history"]
        wholes = [
            ("job_history", row["job_uuid"], row["metadata_value"])
            for row in metadata
            if row["metadata_key"] == "seatrial_result"
        ]
        wholes += [
            ("seatrial_history", row["uuid"], row["result"]) for row in self.tables["seatrial_history"]
        ]
        self.results = [json.loads(text) | {"table": table, "uuid": uuid} for table, uuid, text in wholes]
        for result in self.results:
            result["name"] = result["output"] and Path(result["output"]).name
            result["at"] = datetime.fromisoformat(result["ended_at"]).timestamp()
            # An attempt that ends as its run is cancelled is first judged by a subflow of the Retry.
            subflow = (result["subflow_link"] or "").rpartition("/")[2]
            result["judged"] = max(result["at"], self.created.get(subflow, 0))
        self.results.sort(key=lambda result: result["at"])

    def of(self, test):
        return [result for result in self.results if result["id"] == test]


def read(stage, runs):
    subflows, created = {}, {}
    for run in runs.values():
        query, found = {"flow_runs": {"parent_flow_run_id": {"any_": run.ids}}, "sort": "ID_DESC"}, []
        while page := stage.installation.api.post(
            "/flow_runs/filter", json=query | {"offset": len(found)}
        ).json():
            found += page
        for subflow in sorted(found, key=lambda subflow: subflow["created"]):
            subflows.setdefault(subflow["name"], []).append(subflow["state_name"])
            created[subflow["id"]] = datetime.fromisoformat(subflow["created"]).timestamp()
    files = {file.name.split(".")[0]: result for file, result in stage.documents("*/*.result.json").items()}
    return Told({table: stage.bigquery.rows(table) for table in TABLES}, files, subflows, created)
