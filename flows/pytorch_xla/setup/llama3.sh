# shellcheck shell=bash
git clone --branch flash_attention https://github.com/pytorch-tpu/transformers.git ~/transformers
curl --fail --location --silent --show-error --output ~/google-cloud-cli.tar.gz \
  https://dl.google.com/dl/cloudsdk/channels/rapid/downloads/google-cloud-cli-linux-x86_64.tar.gz
tar --extract --gzip --file ~/google-cloud-cli.tar.gz --directory ~
~/google-cloud-sdk/install.sh --quiet
~/google-cloud-sdk/bin/gsutil cp -r gs://pytorch-airflow/llama_3/ ~
sudo pip install --constraint ~/hf-constraints.txt --editable ~/transformers
