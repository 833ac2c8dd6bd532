# shellcheck shell=bash
git clone --branch llama2-google-next-training https://github.com/pytorch-tpu/transformers.git ~/transformers
sudo pip uninstall --yes transformers
sudo pip install --constraint ~/hf-constraints.txt --editable ~/transformers
