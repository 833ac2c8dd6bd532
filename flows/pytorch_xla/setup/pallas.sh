# shellcheck shell=bash
pip install 'torch_xla[pallas]' \
  --find-links https://storage.googleapis.com/jax-releases/jax_nightly_releases.html \
  --find-links https://storage.googleapis.com/jax-releases/jaxlib_nightly_releases.html
