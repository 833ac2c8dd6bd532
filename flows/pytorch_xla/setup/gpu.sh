# shellcheck shell=bash
nvidia-smi
pip uninstall --yes torch torchvision
