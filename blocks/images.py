"""Images that are built each night. A run fills in {date}, and holds all its tests to one digest."""

_REGISTRY = "gcr.io/tpu-prod-env-multipod"

MAXTEXT_TPU_STABLE = _REGISTRY + "/maxtext_jax_stable_stack:{date}"
MAXTEXT_TPU_NIGHTLY = _REGISTRY + "/maxtext_jax_nightly:{date}"
MAXTEXT_GPU_PINNED = _REGISTRY + "/maxtext_gpu_jax_pinned:{date}"
MAXTEXT_GPU_STABLE = _REGISTRY + "/maxtext_gpu_jax_stable_stack:{date}"
