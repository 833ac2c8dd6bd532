# shellcheck shell=bash
pip install tensorboardX google-cloud-storage
