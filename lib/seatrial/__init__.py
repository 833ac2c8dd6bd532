"""Prefect flows for nightly ML tests. Names load on first use, so that the command starts quickly."""

from importlib import import_module
from typing import Any

_EXPORTS = {
    "spec.checks": ["Threshold"],
    "spec.errors": ["BadInput"],
    "spec.result": ["Result"],
    "spec.sources": ["JsonLines", "LogPattern", "TensorBoard"],
    "spec.stores": ["SqliteHistory"],
    "spec.options": ["GkeOptions"],
    "spec.targets": ["GkeCluster", "Local", "NodePool"],
    "spec.test": ["Test"],
    "site.block": ["Site"],
    "engine.comebacks": ["revive"],
    "engine.janitor": ["janitor"],
    "engine.subflow": ["run_test"],
    "engine.suite": ["suite"],
    "engine.tasks": ["cleanup", "provision", "provisioned", "run_workload", "validate_metrics"],
}
_MODULES = {name: module for module, names in _EXPORTS.items() for name in names}

__all__ = sorted(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'seatrial' has no attribute {name!r}")
    return getattr(import_module(f"seatrial.{_MODULES[name]}"), name)
