"""Runs `abreast doctor`, and reads its answer."""

import json
import os
from dataclasses import dataclass, field

from bench import processes
from harness import BUILD, ROOT


def consult(*arguments, text=None, variables=None, program=BUILD / "bin" / "abreast"):
    given = text.encode() if isinstance(text, str) else text
    return processes.run(
        [program, "doctor", *map(str, arguments), *([] if text is None else ["-"])],
        input=given,
        timeout=120,
        env=os.environ | (variables or {}),
    )


class Diagnosis:
    def __init__(self, *arguments, **options):
        result = consult("--json", *arguments, **options)
        assert result.returncode in (0, 1), result.stderr
        answer = json.loads(result.stdout)
        self.findings, self.links = answer["findings"], answer["links"]
        assert result.returncode == bool(self.codes("error"))

    def codes(self, *severities):
        return [f["code"] for f in self.findings if not severities or f["severity"] in severities]

    @property
    def faults(self):
        return self.codes("error", "warning")

    def __getitem__(self, code):
        (finding,) = (f for f in self.findings if f["code"] == code)
        return finding

    def said(self, code="shows"):
        return "\n".join(f["message"] for f in self.findings if f["code"] == code)


def diagnose(text):
    return Diagnosis(text=text)


@dataclass
class Signature:
    certain: bool
    conditional: bool = False  # other lines of a log decide whether it counts
    logs: list[str] = field(default_factory=list)


@dataclass
class Rule:
    code: str
    traits: list[str]
    signatures: list[Signature] = field(default_factory=list)
    innocent_logs: list[str] = field(default_factory=list)


def read_rules():
    """The doctor's rules, with the wordings that their files give as tests."""
    rules = []
    for file in sorted((ROOT / "src/apps/doctor/rules").glob("*.txt")):
        for line in file.read_text().splitlines():
            key, _, value = line.strip().partition(": ")
            log = value.replace("\\n", "\n") + "\n"
            if key == "rule":
                code, *traits = value.split()
                rules.append(Rule(code, traits))
            elif key in ("certain", "guess", "passing"):
                rules[-1].signatures.append(Signature(key == "certain", key == "passing"))
            elif key == "unless":
                rules[-1].signatures[-1].conditional = True
            elif key == "log":
                rules[-1].signatures[-1].logs.append(log)
            elif key == "not":
                rules[-1].innocent_logs.append(log)
    return rules


def wrapped(text, width):
    return "".join(
        f"{line[i : i + width]}\n" for line in text.splitlines() for i in range(0, len(line), width)
    )
