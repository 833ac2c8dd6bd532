"""Images. A run fills in {date} in those that are built each night, and holds all its tests to one digest."""

_REGISTRY = "gcr.io/tpu-prod-env-multipod"

MAXTEXT_TPU_STABLE = _REGISTRY + "/maxtext_jax_stable_stack:{date}"
MAXTEXT_TPU_NIGHTLY = _REGISTRY + "/maxtext_jax_nightly:{date}"
MAXTEXT_GPU_PINNED = _REGISTRY + "/maxtext_gpu_jax_pinned:{date}"
MAXTEXT_GPU_STABLE = _REGISTRY + "/maxtext_gpu_jax_stable_stack:{date}"

PYTORCH_XLA_2_7_CUDA = "us-central1-docker.pkg.dev/tpu-pytorch-releases/docker/xla:r2.7.0-rc3_3.10_cuda_12.6"
