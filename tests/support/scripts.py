"""Runs a user's script, as a process of its own."""

import json
import os
import sys
import textwrap
from pathlib import Path

from harness import BUILD, ROOT

# The collector is kept off the libraries' objects, which saves a quarter of a script's time.
HEAD = """
import gc; gc.disable()
import os, sys, torch, abreast
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset
from modules import *
gc.freeze(); gc.set_threshold(100_000); gc.enable()
"""


class Scripts:
    def __init__(self, runner):
        self.runner = runner
        self.folder = runner.folder
        paths = [BUILD / "python", Path(__file__).parent, ROOT, ROOT / "tools"]
        paths += filter(None, [os.environ.get("PYTHONPATH")])
        runner.variables["PYTHONPATH"] = ":".join(map(str, paths))

    def start(self, text, *arguments, prefix=(), variables=None):
        (path := self.runner.path(".py")).write_text(HEAD + textwrap.dedent(text))
        return self.start_file(path, *arguments, prefix=prefix, variables=variables)

    def start_file(self, path, *arguments, prefix=(), variables=None):
        words = ["env", "-C", self.folder, *prefix, sys.executable, path, *arguments]
        return self.runner.spawn([str(word) for word in words], variables)

    def uneven(self):
        """The options for two devices, of which the second takes three times as much."""
        return self.runner.devices(2) | {"shares": "1,3"}

    def report(self, out):
        return json.loads((self.folder / out / "report.json").read_text())
