"""Which build of PyTorch suits a machine's cards and driver."""

import os
import subprocess
from dataclasses import dataclass

# The last release that has a build for GTX 10-series cards.
TORCH_VERSION = "2.14.1"


class SetUpError(Exception):
    """Something that the user must put right."""

    def __init__(self, problem: str, hint: str) -> None:
        super().__init__(f"error: {problem}\nhint: {hint}")


@dataclass(frozen=True)
class Card:
    name: str
    capability: tuple[int, int]
    driver: int  # the major version

    def __str__(self) -> str:
        return f"{self.name} (compute capability {self.capability[0]}.{self.capability[1]})"


@dataclass(frozen=True)
class Build:
    name: str
    oldest_card: tuple[int, int]
    newest_card: tuple[int, int]
    least_driver: int

    def has_code_for(self, card: Card) -> bool:
        return self.oldest_card <= card.capability <= self.newest_card


# The first is what a plain `pip install torch` gives.
BUILDS = (Build("cu130", (7, 5), (12, 9), 580), Build("cu126", (5, 0), (9, 0), 525))


def parse_cards(listing: str, visible: str | None) -> list[Card]:
    """Reads nvidia-smi's rows. `visible` is CUDA_VISIBLE_DEVICES."""
    wanted = None if visible is None else [name.strip() for name in visible.split(",")]
    cards = []
    for row in listing.strip().splitlines():
        index, uuid, capability, driver, name = (field.strip() for field in row.split(",", 4))
        if wanted is None or any(w == index or (w and uuid.startswith(w)) for w in wanted):
            major, minor = capability.split(".")
            cards.append(Card(name, (int(major), int(minor)), int(driver.split(".")[0])))
    return cards


def find_cards() -> list[Card]:
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible in ("", "-1"):
        return []
    query = "--query-gpu=index,uuid,compute_cap,driver_version,name"
    try:
        listing = subprocess.check_output(
            ["nvidia-smi", query, "--format=csv,noheader"], text=True, timeout=60
        )
        return parse_cards(listing, visible)
    except FileNotFoundError:
        return []
    except (subprocess.SubprocessError, ValueError) as error:
        raise SetUpError(
            "nvidia-smi is installed, but does not list the GPUs",
            "install an NVIDIA driver of version 525 or newer, and reboot; "
            "or set CUDA_VISIBLE_DEVICES= to train on CPUs",
        ) from error


def choose_build(cards: list[Card]) -> str:
    able = [build for build in BUILDS if all(build.has_code_for(card) for card in cards)]
    for build in able:
        if all(card.driver >= build.least_driver for card in cards):
            return build.name
    listed = ", ".join(sorted({str(card) for card in cards}))
    if able:
        raise SetUpError(
            f"the NVIDIA driver, version {cards[0].driver}, is too old to use {listed}",
            f"install version {min(build.least_driver for build in able)} or newer",
        )
    raise SetUpError(
        f"no one build of PyTorch {TORCH_VERSION} runs on {listed}",
        "name the cards to use in CUDA_VISIBLE_DEVICES, by the UUIDs of `nvidia-smi -L`, "
        "or set TORCH_PYTHON to a Python whose PyTorch supports them",
    )


def check_architectures(cards: list[Card], architectures: list[str]) -> None:
    """Refuses an installed PyTorch that has no code for a card. Names are such as sm_86."""

    def runs(architecture: str, card: Card) -> bool:
        kind, _, digits = architecture.partition("_")
        target = divmod(int(digits.rstrip("af")), 10)
        # Machine code serves its own generation; PTX, named compute_, serves all later ones.
        return target <= card.capability and (kind == "compute" or target[0] == card.capability[0])

    for card in cards:
        if not any(runs(architecture, card) for architecture in architectures):
            raise SetUpError(
                f"this PyTorch cannot use {card}: it has code for "
                f"{', '.join(architectures) or 'CPUs only'}",
                "remove .venv and run `make build` without TORCH_PYTHON or TORCH_BUILD; "
                "or set CUDA_VISIBLE_DEVICES= to train on CPUs",
            )


def cuda_headers(cuda: str) -> list[str]:
    """PyTorch's CUDA wheels lack two sets of headers that their own headers include."""
    if cuda.startswith("12."):
        return [f"nvidia-cuda-nvcc-cu12=={cuda}.*", f"nvidia-cuda-cccl-cu12=={cuda}.*"]
    return [f"nvidia-cuda-crt=={cuda}.*", f"nvidia-cuda-cccl=={cuda}.*"] if cuda else []
