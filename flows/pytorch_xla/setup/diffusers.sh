# shellcheck shell=bash
git clone https://github.com/pytorch-tpu/diffusers.git ~/diffusers
sudo pip install --constraint ~/hf-constraints.txt --editable ~/diffusers
pip install --constraint ~/hf-constraints.txt --requirement ~/diffusers/examples/text_to_image/requirements.txt
