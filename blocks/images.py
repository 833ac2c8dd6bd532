"""Images. A run fills in {date} in those that are built each night, and holds all its tests to one digest."""

_REGISTRY = "gcr.io/tpu-prod-env-multipod"

MAXTEXT_TPU_STABLE = _REGISTRY + "/maxtext_jax_stable:{date}"
MAXTEXT_TPU_NIGHTLY = _REGISTRY + "/maxtext_jax_nightly:{date}"
MAXTEXT_GPU_STABLE = _REGISTRY + "/maxtext_gpu_jax_stable:{date}"
# xlml names no pinned image any more. Without one, two Mixtral tests fail at once, and take no GPU.
MAXTEXT_GPU_PINNED = ""

PYTORCH_XLA_2_7_CUDA = "us-central1-docker.pkg.dev/tpu-pytorch-releases/docker/xla:r2.7.0-rc3_3.10_cuda_12.6"
