# shellcheck shell=bash
pip install --constraint ~/hf-constraints.txt pytest accelerate
