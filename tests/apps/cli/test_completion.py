"""Shell completion, in a real bash."""

import subprocess

import pytest

from harness import BUILD

SCRIPT = """source <("$0" completion)
COMP_WORDS=("$@") COMP_CWORD=$(($# - 1))
$(complete -p "${1##*/}" | sed -E 's/.*-F ([a-z_]+).*/\\1/')
echo "${COMPREPLY[@]}"
"""


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        (["abreast", "p"], "predict plan"),
        (["abreast", "train", "m.keras", "--batch"], "--batch-size --batch-norm"),
        (["abreast", "run", "--dev"], "--devices"),
        (["abreast", "train", "--precision", ""], "fp32 bf16 fp16"),
        (["abreast", "train", "--precision", "=", "b"], "bf16"),
        (["abreast", "train", "--x", ""], ""),
        (["abreast", "train", "--shares", ""], ""),
        (["abreast", "nonsense", "--"], ""),
        (["abreast-speech", "tra"], "train transcribe"),
        (["abreast-detect", "train", "--preset", ""], "full tiny"),
    ],
)
def test_completion(words, expected):
    command = ["bash", "-c", SCRIPT, BUILD / "bin" / "abreast", BUILD / "bin" / words[0]]
    printed = subprocess.check_output([*command, *words[1:]], stderr=subprocess.STDOUT, text=True)
    assert printed.strip() == expected
