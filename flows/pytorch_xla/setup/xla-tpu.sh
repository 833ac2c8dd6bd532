# shellcheck shell=bash
storage=https://storage.googleapis.com
pip install "$storage/pytorch-xla-releases/wheels/tpuvm/torch_xla-2.7.0rc3-cp310-cp310-linux_x86_64.whl"
pip install 'torch_xla[tpu]' \
  --find-links "$storage/libtpu-releases/index.html" \
  --find-links "$storage/libtpu-wheels/index.html"
pip install pillow
git clone --depth 1 https://github.com/pytorch/pytorch.git ~/pytorch
git clone --branch v2.7.0-rc3 https://github.com/pytorch/xla.git ~/pytorch/xla
