#!/bin/bash
# Stands for every program that the PyTorch/XLA suite starts, by the name that it is called under.
# Each prints its call and checks it. None installs, downloads or stops anything.
set -euo pipefail
programs=${0%/*} name=${0##*/}
echo "called: $name $*"

fail() {
  echo "$name: $*" >&2
  exit 1
}
need() {
  for path; do [ -e "$path" ] || fail "there is no $path"; done
}
become() {
  mkdir -p "${1%/*}"
  printf '#!/bin/bash\nexec %q "$@"\n' "$programs/${1##*/}" >"$1"
  chmod +x "$1"
}
[ "$UID" != 0 ] || fail "it runs as root"

pip() {
  [[ $1 == install || "$1 $2" == "uninstall --yes" ]] || fail "it would prompt, or has no command $1"
  while shift && (($#)); do
    case $1 in
    --constraint) shift && sed 's/^/constraint: /' "$1" ;;
    --requirement | --editable) shift && need "$1" ;;
    --index-url | --find-links) shift && { [[ $1 == https://* ]] || fail "$1 is no URL"; } ;;
    --upgrade | --user | --no-use-pep517 | --yes) ;;
    -*) fail "no such option: $1" ;;
    # As with a real user install, it is not on the default PATH.
    accelerate) become ~/.local/bin/accelerate && sed -i 's/accelerate /installed\/&/' ~/.local/bin/accelerate ;;
    esac
  done
}

clone() {
  local url=${*: -2:1} folder=${*: -1} file
  [[ "$*" =~ ^clone\ (--depth\ 1\ |--branch\ [^\ ]+\ )?https://[^\ ]+\ [^\ ]+$ ]] || fail "bad arguments"
  [ ! -e "$folder" ] || fail "$folder exists"
  mkdir -p "$folder"
  # shellcheck disable=SC2013 # one word a line
  for file in $(sed -n "s|^${url##*/} ||p" "$programs/repositories"); do become "$folder/$file"; done
}

copy() {
  case "$*" in
  "cp -r gs://pytorch-airflow/llama_3/ $HOME") mkdir -p ~/llama_3/tokenizer && touch ~/llama_3/{,fsdp_}config.json ;;
  "cp gs://"*/"${3##*/} $HOME/"*) mkdir -p "${3%/*}" && touch "$3" ;;
  *) fail "no such object" ;;
  esac
}

download() {
  [[ "$*" =~ ^--fail\ .*--output\ ([^\ ]+)\ https://[^\ ]+/google-cloud-cli-linux-x86_64.tar.gz$ ]] || fail "404"
  local archive=${BASH_REMATCH[1]}
  cd "$(mktemp -d)"
  become google-cloud-sdk/install.sh
  become google-cloud-sdk/bin/gsutil
  tar czf "$archive" google-cloud-sdk
}

train() {
  local words=() variables=() folder word
  # shellcheck source=/dev/null
  source "$programs/expected/${SEATRIAL_RUN_NAME%-20??-*}"
  [ "$PWD" = "$folder" ] || fail "it started in $PWD"
  [ "$(printf '[%s]' "$name" "$@")" = "$(printf '[%s]' "${words[@]}")" ] || fail "expected ${words[*]}"
  for word in "${variables[@]}"; do
    [ "$(printenv "${word%%=*}")" = "${word#*=}" ] || fail "expected $word"
  done
  for word; do
    case $word in
    *.py | *.json | *.model | */tokenizer/) need "${word#*=}" ;;
    llama/7B) cat llama/7B/params.json ;;
    esac
  done
  [ "$name" != torchrun ] || [[ $PATH == /usr/local/nvidia/bin:* && $LD_LIBRARY_PATH == /usr/local/nvidia/lib64:* ]]
  echo "trained on host $SEATRIAL_HOST_INDEX of $SEATRIAL_HOST_COUNT"
  for word in 2 3 18; do printf '| Training Epoch=%s Step=0 Loss=0.1\nEpoch %s train end\n' $word $word; done
  echo "  train_loss               =     3.1"
  [[ "$*" != diffusers/* ]] || echo "Average step time: 0.52"
  if [[ "$*" == llama/* ]]; then
    printf 'Totally decoded 1007 tokens in %s seconds\nprompt\n> text\n\n===\n\n' 99.0 "$(<"$programs/latency")"
    exit "$(<"$programs/status")"
  fi
}

case "$name $*" in
"sudo pip "*) shift && pip "$@" ;;
"sudo apt-get update" | "sudo apt-get install --yes "*) ;;
"sudo "*unattended-upgrades | "sudo dpkg "* | "sudo rm "*) fail "this may fail on a real VM too" ;;
"pip "*) pip "$@" ;;
"git "*) clone "$@" ;;
"gsutil "*) copy "$@" ;;
"curl "*) download "$@" ;;
"install.sh --quiet" | "nvidia-smi ") ;;
"accelerate env") cat ~/.cache/huggingface/accelerate/default_config.yaml ;;
python* | torchrun* | accelerate* | run_tests.sh*) programs=${programs%/installed} train "$@" ;;
*) fail "unexpected call" ;;
esac
