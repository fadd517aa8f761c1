"""Runs `abreast doctor`, and reads its answer."""

import json
import os

from bench import processes
from harness import BUILD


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
