"""Gives a model on the meta device its first weights from safetensors files."""

import json
import os
import re
from collections import defaultdict
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from abreast._state import identity, plain_values
from abreast._torch.meta_init import is_lora_layer
from abreast.errors import InputError

INDEX = "model.safetensors.index.json"
# PEFT adds these to the names of the layers that it adapts or trains whole.
WRAPPERS = re.compile(r"\.(base_layer|original_module|modules_to_save\.[^.]+)(?=\.)")
DIGESTED_ELEMENTS = 64  # Reading each of these may bring a page of the file into memory.


def files_in(path: Path) -> list[Path]:
    """Returns the files of a folder that `transformers` has saved, or the one that is named."""
    if (path / INDEX).is_file():
        names = json.loads((path / INDEX).read_bytes())["weight_map"].values()
        return [path / name for name in sorted(set(names))]
    return [path / "model.safetensors" if path.is_dir() else path]


def some_of(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


class Pretrained:
    """Maps the files, so that a worker reads only the parts of them that it holds."""

    def __init__(self, path: str | os.PathLike[str], model: nn.Module) -> None:
        self.path = Path(path)
        try:
            handles: list[Any] = [safe_open(file, "pt") for file in files_in(self.path)]
        except (OSError, ValueError, KeyError, SafetensorError) as error:
            raise InputError(f"init= cannot read the weights in {path}: {error}") from None
        self.handles: dict[str, Any] = {key: x for x in handles for key in x.keys()}  # noqa: SIM118
        self.keys: dict[str, str] = {}  # This has the file's name for each of the model's.
        self.match(model)

    def match(self, model: nn.Module) -> None:
        """The files may hold one submodule, as those of a model without its head do."""
        names: dict[Tensor, list[str]] = defaultdict(list)
        for listing in (model.named_parameters, model.named_buffers):
            for name, tensor in listing(remove_duplicate=False):
                names[tensor].append(name)

        # A copy of a tied layer has its weights under the other name.
        tied: dict[str, list[str]] = defaultdict(list)
        for aliases in names.values():
            for name in aliases:
                tied[WRAPPERS.sub("", name)] += [WRAPPERS.sub("", x) for x in aliases]

        def keys_under(prefix: str) -> dict[str, str]:
            return {
                aliases[0]: key
                for aliases in names.values()
                for name in tied[WRAPPERS.sub("", aliases[0])]
                if (key := name.removeprefix(prefix)) in self.handles
            }

        prefixes = [f"{name}." for name, _ in model.named_modules() if name.count(".") < 3]
        self.keys = max(map(keys_under, prefixes), key=len)
        adapters = tuple(f"{name}.lora_" for name, x in model.named_modules() if is_lora_layer(x))
        missing = []
        for tensor, (name, *_) in names.items():
            if name in self.keys:
                shape = tuple(self.handles[self.keys[name]].get_slice(self.keys[name]).get_shape())
                if shape != tensor.shape:
                    raise InputError(
                        f"{name} has the shape {tuple(tensor.shape)}, and {shape} in {self.path}"
                    )
            elif (
                tensor.is_meta
                and isinstance(tensor, nn.Parameter)
                and not name.startswith(adapters)
            ):
                missing.append(name)
        if missing:
            raise InputError(
                f"{self.path} has no weights for {some_of(missing)}",
                "make any new layers outside the meta device, so that they have their own",
            )

    def get(self, name: str) -> Tensor | None:
        key = self.keys.get(name)
        return None if key is None else self.handles[key].get_tensor(key)

    def facts(self) -> identity.Facts:
        digests = [plain_values.digest(self.get(name), DIGESTED_ELEMENTS) for name in self.keys]
        return {"the fingerprint of the weights of init=": identity.fingerprint(digests)}
