# shellcheck shell=bash
mkdir -p ~/.cache/huggingface/accelerate
cat >~/.cache/huggingface/accelerate/default_config.yaml <<END
compute_environment: LOCAL_MACHINE
distributed_type: XLA
downcast_bf16: "no"
machine_rank: 0
main_training_function: main
mixed_precision: "no"
num_machines: 1
num_processes: null
rdzv_backend: static
same_network: true
tpu_env: []
tpu_use_cluster: false
tpu_use_sudo: false
use_cpu: false
END
PATH=~/.local/bin:$PATH accelerate env
