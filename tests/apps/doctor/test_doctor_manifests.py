"""`abreast doctor` on Kubernetes manifests."""

import json
import re
import subprocess
import textwrap

import pytest

from doctor import Diagnosis, consult, diagnose
from harness import DATA, ROOT, needs_data

ROLE = """\
    {role}:
      replicas: {count}
      restartPolicy: OnFailure
      template:
        spec:
          containers:
            - name: tensorflow
              image: example.org/rice:1
              command: [python, train.py]
              resources:
                limits:
                  cpu: 4
                  nvidia.com/gpu: 1
"""
JOB = (
    "apiVersion: kubeflow.org/v1\nkind: TFJob\nmetadata:\n  name: rice\nspec:\n  tfReplicaSpecs:\n"
    + ROLE.format(role="Chief", count=1)
    + ROLE.format(role="Worker", count=2)
)
GPU = "                  nvidia.com/gpu: 1\n"
IMAGE = "              image: example.org/rice:1\n"


def changed(old, new):
    assert old in JOB
    return JOB.replace(old, new, 1)


MISSPELLED = changed("resources:", "resorces:")
CASES = [
    ("misspelled-field", MISSPELLED, 16, "'resources' was meant: nothing under it is reserved"),
    ("misplaced-field", changed(IMAGE, IMAGE + "              limits: {cpu: 1}\n"), 15, "'limits'"),
    ("replica-without-gpu", changed(GPU, ""), 7, "Chief trains, but has no GPU while Worker has"),
    ("container-name", changed("name: tensorflow", "name: rice"), 13, "named 'tensorflow'"),
    ("gpu-without-limit", changed("limits:", "requests:"), 19, "under requests alone"),
    ("manifest-unreadable", changed("train.py]", "train.py"), 16, "cannot be read"),
    ("one-cpu", changed("cpu: 4", "cpu: 1000m"), 16, "Chief trains on one CPU"),
    ("several-gpus-one-process", changed("gpu: 1", "gpu: 4"), 15, "Chief has 4 GPUs"),
    (
        "several-gpus-one-process",
        changed("gpu: 1", "gpu: 4").replace("python", "torchrun, --nproc_per_node=1"),
        15,
        "4 GPUs",
    ),
    ("misspelled-field", changed("nvidia.com/gpu", "nvidia/gpu"), 19, "'nvidia.com/gpu' was meant"),
    ("restart-policy", changed("OnFailure", "onFailure"), 9, "no such policy"),
    ("no-shared-memory", changed("gpu: 1", "gpu: 2"), 16, "no volume at /dev/shm"),
    ("sidecar", changed(GPU, GPU + "            - {name: proxy, image: p}\n"), 20, "'proxy'"),
    ("restart-policy", changed("OnFailure", "ExitCode"), 9, "ends the run"),
    ("never-restarts", changed("OnFailure", "Never"), 9, "Chief is never restarted"),
    ("unknown-field", changed(IMAGE, IMAGE + "              flavour: mild\n"), 15, "'flavour'"),
]


def test_a_sound_job_has_no_fault():
    found = diagnose(JOB)
    assert found.faults == []
    assert found.said() == "a TFJob of 1 Chief with 1 GPU, 2 Worker with 1 GPU each"


@pytest.mark.parametrize(("code", "text", "line", "words"), CASES, ids=[case[0] for case in CASES])
def test_each_rule(code, text, line, words):
    finding = diagnose(text)[code]
    assert words in finding["message"]
    assert finding["line"] == line


def pytorch_job(command, spec=""):
    job = JOB.replace("TFJob", "PyTorchJob").replace("  tfReplica", spec + "  pytorchReplica")
    job = job.replace("tensorflow", "pytorch").replace("Chief", "Master")
    return job.replace("gpu: 1", "gpu: 4").replace("python, train.py", command)


@pytest.mark.parametrize(
    ("code", "text"),
    [
        ("more-processes-than-gpus", pytorch_job("torchrun, --nproc_per_node=8, a.py")),
        ("more-processes-than-gpus", pytorch_job("sh, -c, torchrun --nproc-per-node 8 a.py")),
        ("more-processes-than-gpus", pytorch_job("deepspeed, --num_gpus, 8, a.py")),
        ("more-processes-than-gpus", pytorch_job("torchrun, a.py", '  nprocPerNode: "8"\n')),
        (
            "more-processes-than-gpus",
            pytorch_job("accelerate launch --num_machines 3 --num_processes 24"),
        ),
        (None, pytorch_job("accelerate launch --num_machines 3 --num_processes 12")),
        (None, pytorch_job("torchrun, --nproc_per_node=gpu, a.py", '  nprocPerNode: "8"\n')),
        (None, pytorch_job("torchrun, --nnodes=3, --nproc_per_node=4, a.py")),
        (None, pytorch_job("torchrun, '--nnodes=1:4', a.py")),
        ("fewer-processes-than-gpus", pytorch_job("torchrun, --nproc_per_node=2, a.py")),
        ("host-count-differs", pytorch_job("torchrun, --nnodes=2, a.py")),
    ],
)
def test_what_the_launcher_is_told(code, text):
    assert set(diagnose(text).faults) - {"no-shared-memory"} == {code} - {None}


def test_what_its_author_would_call_wrong_is_not_said():
    assert (
        diagnose(changed(GPU, "") + ROLE.format(role="PS", count=1).replace(GPU, "")).faults == []
    )
    script = changed("gpu: 1", "gpu: 2").replace("python, train.py", "bash, launch.sh")
    assert diagnose(script).faults == ["no-shared-memory"]


def test_the_rest_is_judged_as_it_will_be_once_mended():
    assert diagnose(MISSPELLED).faults == ["misspelled-field"]
    no_gpu_for_the_chief = changed(GPU, "").replace("resources:", "resorces:")
    assert set(diagnose(no_gpu_for_the_chief).faults) == {"misspelled-field", "replica-without-gpu"}


def check_published(files):
    assert files
    assert Diagnosis(*files).faults == []
    for file in files:
        text = file.read_text()
        for key in re.finditer(r'^[ "]*(resources|limits|nvidia\.com/gpu)"?:', text, re.MULTILINE):
            word, line = key[1], 1 + text.count("\n", 0, key.start(1))
            slips = {word[:i] + word[i + 1 :] for i in range(len(word))}
            slips |= {word.title(), word + "s", word[1] + word[0] + word[2:], "x" + word[1:]}
            for slip in slips:
                finding = diagnose(text[: key.start(1)] + slip + text[key.end(1) :])[
                    "misspelled-field"
                ]
                assert (finding["line"], finding["fix"]) == (line, f"write '{word}'"), (file, slip)


def test_our_own_manifests_and_each_slip_in_them():
    check_published(sorted((ROOT / "deploy").glob("*.yaml")))


@needs_data
def test_kubeflows_examples_and_each_slip_in_them():
    check_published(sorted((DATA / "manifests").glob("*.yaml")))


@pytest.mark.parametrize(
    ("form", "line"),
    [
        (MISSPELLED.replace("\n", "\r\n"), 16),
        (MISSPELLED.replace("\n", "\r"), 16),
        (MISSPELLED.encode("utf-16"), 16),
        (MISSPELLED.encode("utf-8-sig"), 16),
        (MISSPELLED.replace("kind", "\x1b[34mkind\x1b[0m"), 16),
        (f"apiVersion: v1\nkind: Service\n---\n{MISSPELLED}---\n{JOB}", 19),
        (f"It is slow.\n\n```yaml\n{MISSPELLED}```\n\nWhat now?\n", 19),
        (f"Here it is:\n{textwrap.indent(MISSPELLED, '    ')}Thanks", 17),
        (textwrap.indent(MISSPELLED, "> "), 16),
        (MISSPELLED.replace("\n", " "), 1),
        (MISSPELLED.replace(" ", "\N{NO-BREAK SPACE}"), 16),
        (MISSPELLED.partition("\n")[2], 15),
    ],
)
def test_as_people_paste_it(form, line):
    assert diagnose(form)["misspelled-field"]["line"] == line


@pytest.mark.parametrize("indent", [None, 2])
def test_json(indent):
    container = {"name": "a", "resources": {"limts": {"nvidia.com/gpu": 1}}}
    pod = {"apiVersion": "v1", "kind": "Pod", "spec": {"containers": [container]}}
    assert diagnose(json.dumps(pod, indent=indent))["misspelled-field"]["fix"] == "write 'limits'"


@pytest.mark.parametrize("ending", ["\n", "\r\n"])
def test_the_patch_applies(tmp_path, ending):
    broken = JOB.replace("resources:", "resorces:").replace("name: tensorflow", "name: rice", 1)
    (file := tmp_path / "my job.yaml").write_bytes(broken.replace("\n", ending).encode())
    patch = consult("--fix", file).stdout
    subprocess.run(["patch", "--binary", file], input=patch, check=True)
    assert file.read_bytes() == JOB.replace("\n", ending).encode()
    assert consult("--fix", file).stdout == b""


def test_alias_bombs_and_deep_nesting_are_refused():
    head = "apiVersion: v1\nkind: Pod\nspec:\n"
    bomb = "".join(f"  a{i}: &a{i} [{', '.join([f'*a{i - 1}'] * 9)}]\n" for i in range(1, 40))
    for body, words in [
        ("  a0: &a0 x\n" + bomb, "too large"),
        ("  a: &a [*a]\n", "deep"),
        ("  a: " + "[" * 100_000 + "\n", "deep"),
        ("  a:\n    " + "- " * 50_000 + "x\n", "deep"),
    ]:
        assert words in diagnose(head + body)["manifest-unreadable"]["message"]
