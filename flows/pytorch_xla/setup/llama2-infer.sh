# shellcheck shell=bash
git clone --branch llama2-google-next-inference https://github.com/pytorch-tpu/llama.git ~/llama
pip install --requirement ~/llama/requirements.txt
pip install --editable ~/llama
mkdir -p ~/llama/7B
cat >~/llama/7B/params.json <<END
{"dim": 4096, "multiple_of": 256, "n_heads": 32, "n_layers": 32, "norm_eps": 1e-05, "vocab_size": -1}
END
