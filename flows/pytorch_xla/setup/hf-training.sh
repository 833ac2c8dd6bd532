# shellcheck shell=bash
pip install --constraint ~/hf-constraints.txt datasets evaluate scikit-learn accelerate
