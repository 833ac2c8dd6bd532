# shellcheck shell=bash
pip install --constraint ~/hf-constraints.txt tensorboardX google-cloud-storage transformers evaluate scikit-learn
