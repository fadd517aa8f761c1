"""The scripts that set up and check the project."""

import pytest

import check_folders
from torch_builds import SetUpError, check_architectures, choose_build, parse_cards

CAPABILITIES = {"K80": "3.7", "GTX 1060": "6.1", "V100": "7.0", "T4": "7.5", "RTX 5090": "12.0"}


def cards(driver, *names, visible=None):
    rows = [f"{i}, GPU-{i}f3, {CAPABILITIES[n]}, {driver}.1.2, {n}" for i, n in enumerate(names)]
    return parse_cards("\n".join(rows), visible)


@pytest.mark.parametrize(
    ("found", "build"),
    [
        ([], "cu130"),
        (cards(580, "T4", "RTX 5090"), "cu130"),
        (cards(535, "T4"), "cu126"),
        (cards(580, "V100"), "cu126"),
        (cards(580, "GTX 1060", "T4"), "cu126"),
        (cards(580, "GTX 1060", "RTX 5090", visible="1"), "cu130"),
        (cards(580, "GTX 1060", "RTX 5090", visible="GPU-0f"), "cu126"),
    ],
)
def test_picks_the_build_that_suits_the_cards_and_driver(found, build):
    assert choose_build(found) == build


@pytest.mark.parametrize(
    ("found", "remedy"),
    [
        (cards(470, "GTX 1060"), "install version 525"),
        (cards(570, "RTX 5090"), "install version 580"),
        (cards(580, "GTX 1060", "RTX 5090"), "CUDA_VISIBLE_DEVICES"),
        (cards(470, "K80"), r"K80 \(compute capability 3.7\)"),
    ],
)
def test_a_card_that_no_build_can_use_is_an_error(found, remedy):
    with pytest.raises(SetUpError, match=remedy):
        choose_build(found)


def test_an_installed_pytorch_must_have_code_for_each_card():
    check_architectures(cards(580, "GTX 1060", "RTX 5090"), ["sm_60", "sm_90a", "compute_90"])
    with pytest.raises(SetUpError, match="cannot use GTX 1060"):
        check_architectures(cards(580, "T4", "GTX 1060"), ["sm_50", "sm_75"])
    with pytest.raises(SetUpError, match="CPUs only"):
        check_architectures(cards(580, "T4"), [])


def test_the_folder_check_finds_each_kind_of_fault(tmp_path):
    files = {
        "base/low.h": '#include "core/plan/high.h"',
        "runtime/comm/link.h": '#include <ATen/core/Tensor.h>\n#include "base/low.h"',
        "apps/cli/main.cpp": '#include "runtime/comm/link.h"',
        "misc/stray.h": "",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(text)
    assert [fault.split(": ")[1] for fault in check_folders.faults(tmp_path)] == [
        "apps/cli may not use LibTorch, which runtime/comm/link.h brings in",
        "base may not include core/plan/high.h",
        "misc is not in the list of folders",
    ]
