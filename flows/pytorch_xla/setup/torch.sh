# shellcheck shell=bash
pip install torch==2.7 ${TORCH_INDEX:+--index-url "$TORCH_INDEX"}
pip install --user --no-use-pep517 \
  git+https://github.com/pytorch/vision.git@d23a6e1664d20707c11781299611436e1f0c104f
