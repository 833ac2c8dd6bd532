"""Puts pytorch.sh in place of the suite's programs, and tells it what the facts expect."""

import os
import re
import shlex
from pathlib import Path

PROGRAMS = ["sudo", "pip", "git", "gsutil", "curl", "install.sh", "nvidia-smi"]
PROGRAMS += ["python", "python3", "torchrun", "run_tests.sh", "installed/accelerate"]
REPOSITORIES = """\
xla.git test/test_train_mp_mnist.py test/test_train_mp_imagenet.py test/spmd/test_train_spmd_imagenet.py
xla.git test/pjrt/test_train_hf_transformer.py test/tpu/run_tests.sh
diffusers.git examples/text_to_image/train_text_to_image_xla.py examples/text_to_image/requirements.txt
llama.git example_text_completion.py requirements.txt
transformers.git examples/pytorch/language-modeling/run_clm.py
"""
IN_BASH = {
    "{output}": "$SEATRIAL_OUTPUT",
    "{host}": "${HOSTNAME##*-}",
    "{first_pod}": "${HOSTNAME%-*}-0.${HOSTNAME%-*}",
    "~": "$HOME",
}
# What the facts name only in prose, as it must show in the log.
IN_PROSE = {
    "tpu-base": ["setuptools>=70.0.0,<71.0.0", "libopenblas-base libsndfile-dev", "torch_xla[tpu]", "pillow"],
    "gpu-base": ["nvidia-smi", "uninstall --yes torch torchvision"],
    "tensorboard": ["tensorboardX google-cloud-storage"],
    "hf-pins": ["accelerate==1.2.1", "datasets==3.2.0", "evaluate==0.4.3", "huggingface-hub==0.27.1"],
    "accelerate": ["pytest accelerate", "safetensors==0.5.0", "tokenizers==0.19.1"],
    "accelerate-config": ["distributed_type: XLA"],
    "bert": ["tensorboardX google-cloud-storage transformers evaluate scikit-learn"],
    "pallas": ["torch_xla[pallas]"],
    "diffusers": ["text_to_image/requirements.txt"],
    "llama2-tokenizer": ["spiece.model"],
    "llama2-infer": ['"vocab_size": -1'],
    "llama2-train": ["sudo pip uninstall", "datasets evaluate scikit-learn accelerate"],
    "llama3-sources": ["install.sh"],
    "llama3-deps": ["datasets evaluate scikit-learn accelerate"],
    "ci": ["rich"],
}
_NAMED = r"(?:https|gs)://[^\s,]*[^\s,.]|\w+==[\d.]*\d|\b[0-9a-f]{40}\b|/whl/[\w/]+|(?<=tag )\S+|(?<=, branch )[\w-]+"


def install(folder, tests, latency=7.9, status=0):
    files = dict.fromkeys(PROGRAMS, Path(__file__).with_suffix(".sh").read_text())
    files |= {"repositories": REPOSITORIES, "latency": str(latency), "status": str(status)}
    files |= {f"expected/{test['id']}": _expectation(test) for test in tests}
    for name, text in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)
        (folder / name).chmod(0o755)


def confine(image):
    """Pods of the test cluster are plain processes. This image's have no privileges, network or lasting home."""
    (homes := image / "homes").mkdir()
    homes.chmod(0o777)
    (image / "bin").mkdir()
    nobody = "--reuid=65534 --regid=65534 --clear-groups" if os.getuid() == 0 else ""
    enter = f'export HOME=$(mktemp -d -p {homes}) && cd "$HOME" && exec /bin/bash "$@"'
    (image / "bin" / "bash").write_text(
        f"#!/bin/sh\nexec setpriv {nobody} --no-new-privs unshare --user --net /bin/sh -c '{enter}' sh \"$@\"\n"
    )
    (image / "bin" / "bash").chmod(0o755)


def marks_of_setup(suite, test):
    """Every address, version, commit and branch in the facts of the test's set-up, and its packages."""
    prose = " ".join(step for name in test["setup"] for step in suite["setups"][name])
    return re.findall(_NAMED, prose) + [mark for name in test["setup"] for mark in IN_PROSE[name]]


def _expectation(test):
    words = " ".join(f'"{word}"' for word in [Path(test["words"][0]).name, *test["words"][1:]])
    for placeholder, variable in IN_BASH.items():
        words = words.replace(placeholder, variable)
    variables = shlex.join(f"{name}={value}" for name, value in test["env"].items())
    folder = Path("$HOME", test["command"].get("cwd", ""))
    return f"words=({words})\nvariables=({variables})\nfolder={folder}\n"
