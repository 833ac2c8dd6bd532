# shellcheck shell=bash
pip install --upgrade 'setuptools>=70.0.0,<71.0.0'

# On a fresh VM, unattended-upgrades holds the apt lock. It may also be gone already.
sudo systemctl disable --now unattended-upgrades || true
sudo killall --signal KILL unattended-upgrades || true
sudo dpkg --configure --pending || true
sudo rm -f /var/lib/dpkg/lock-frontend || true
sudo apt-get purge --yes unattended-upgrades || true

sudo apt-get update
sudo apt-get install --yes libopenblas-base libsndfile-dev
