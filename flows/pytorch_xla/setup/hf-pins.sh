# shellcheck shell=bash
cat >~/hf-constraints.txt <<END
accelerate==1.2.1
datasets==3.2.0
evaluate==0.4.3
huggingface-hub==0.27.1
safetensors==0.5.0
tokenizers==0.19.1
END
