# shellcheck shell=bash
wheels=https://storage.googleapis.com/pytorch-xla-releases/wheels
pip install "$wheels/cuda/12.6/torch_xla-2.7.0rc3-cp310-cp310-linux_x86_64.whl"
git clone --branch v2.7.0-rc3 https://github.com/pytorch/xla.git pytorch/xla
