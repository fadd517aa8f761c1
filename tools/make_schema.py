"""Writes src/apps/doctor/schema.txt: the fields of Kubernetes' and Kubeflow's jobs.

They are read from the projects' Python clients, which are generated from the published OpenAPI
schemas. Nothing of those is imported.
"""

import ast
import re
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Iterator
from pathlib import Path

CLIENTS = ["kubernetes==37.0.3", "kubeflow-training==1.9.4", "kubeflow-trainer-api==2.3.0"]
KINDS = [
    "Pod",
    "Job",
    "TFJob",
    "PyTorchJob",
    "MPIJob",
    "TrainJob",
    "TrainingRuntime",
    "ClusterTrainingRuntime",
]
PREFIX = re.compile(
    r"^(?:IoK8s\w*?V\d\w*?|K8sIo\w*?V\d|KubeflowOrgV1|TrainerV1alpha1|JobsetV1alpha2|V[12])(?=[A-Z])"
)

# The MPI operator's v2beta1 has no client of its own there, and the trainer's earlier
# releases had these.
MORE = {
    "MPIJobSpec": [
        "launcherCreationPolicy",
        "mpiImplementation",
        "runLauncherAsWorker",
        "sshAuthMountPath",
    ],
    "TrainJobSpec": ["annotations", "labels", "podSpecOverrides", "podTemplateOverrides"],
    "TorchMLPolicySource": ["elasticPolicy", "numProcPerNode"],
}

Fields = dict[str, str]


def short_type(text: str) -> str:
    """Such as `Container[]` for a list, and `ReplicaSpec{}` for a map."""
    names = [name for name in re.findall(r"\w+", text) if PREFIX.match(name)]
    suffix = "[]" if "list[" in text.lower() else "{}" if re.search(r"[dD]ict[\[(]", text) else ""
    return PREFIX.sub("", names[0]) + suffix if names else ""


def fields_of(model: ast.ClassDef) -> Fields:
    tables = {}
    fields = {}
    for statement in model.body:
        if not isinstance(statement, ast.Assign | ast.AnnAssign) or statement.value is None:
            continue
        name = ast.unparse(
            statement.targets[0] if isinstance(statement, ast.Assign) else statement.target
        )
        if name in ("openapi_types", "attribute_map"):
            tables[name] = ast.literal_eval(statement.value)
        elif isinstance(statement, ast.AnnAssign) and not name.startswith("_"):
            alias = re.search(r"\balias='([\w$-]+)'\)$", ast.unparse(statement.value))
            fields[alias[1] if alias else name] = short_type(ast.unparse(statement.annotation))
    if not tables:
        return fields
    return {
        key: short_type(tables["openapi_types"][name])
        for name, key in tables["attribute_map"].items()
    }


def models_in(wheel: Path) -> Iterator[tuple[str, Fields]]:
    with zipfile.ZipFile(wheel) as archive:
        for name in archive.namelist():
            if "/models/" not in name or not name.endswith(".py") or "test" in name.split("/")[:-1]:
                continue
            for model in ast.parse(archive.read(name)).body:
                if isinstance(model, ast.ClassDef) and PREFIX.match(model.name):
                    yield PREFIX.sub("", model.name), fields_of(model)


def main() -> None:
    types: dict[str, Fields] = {name: dict.fromkeys(fields, "") for name, fields in MORE.items()}
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(
            [sys.executable, "-m", "pip", "download", "-q", "--no-deps", "-d", folder, *CLIENTS],
            check=True,
        )
        for wheel in sorted(Path(folder).iterdir()):
            for name, fields in models_in(wheel):
                known = types.setdefault(name, {})
                known |= {key: kind for key, kind in fields.items() if kind or key not in known}
    # What the cluster writes needs no check, and these stand for plain values.
    plain = {"FieldsV1", "IntOrString", "ManagedFieldsEntry", "Quantity", "RawExtension"}
    lines, waiting = {}, list(KINDS)
    while waiting:
        name = waiting.pop()
        words = []
        for key, kind in sorted(types[name].items()):
            inner = kind.rstrip("[]{}")
            is_checked = key != "status" and inner not in plain and bool(types.get(inner))
            words.append(f"{key}:{kind}" if is_checked else key)
            if is_checked and inner not in lines:
                waiting.append(inner)
        lines[name] = f"{name} {' '.join(words)}\n"
    head = f"# By tools/make_schema.py, from {', '.join(CLIENTS)}.\n"
    target = Path(__file__).resolve().parent.parent / "src/apps/doctor" / "schema.txt"
    target.write_text(head + "".join(sorted(lines.values())))


if __name__ == "__main__":
    main()
