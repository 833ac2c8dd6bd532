# shellcheck shell=bash
pip install expecttest==0.1.6 rich
