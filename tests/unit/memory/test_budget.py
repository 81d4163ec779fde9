"""Reading budgets, and what "auto" and the placement policies make of them."""

import re
import warnings

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import torchspill
from torchspill import BudgetError, Manager
from torchspill._host_memory import cgroup_headrooms
from torchspill._sizes import format_size, parse_size
from torchspill.cli import main
from torchspill.memory.budget import parse_budget
from torchspill.memory.policies import Room, policy_named

from support import MIB, assert_same_bits, inside
from support.models import MLP
from support.training import train


@pytest.mark.parametrize(
    ("budget", "nbytes"),
    [
        ("512MiB", 512 << 20),
        ("1.5 GB", 1_500_000_000),
        (" 2 gib ", 2 << 30),
        (".5TiB", 1 << 39),
        ("4096", 4096),
        ("64Ki", 65536),
        (4096, 4096),
        (1.1 * 2**30, 1181116006),
        ("4096.9", 4096),
        (2e9, 2_000_000_000),
        ({"cpu": "1kB"}, 1000),
        ({"disk": "1TB"}, None),
        ("auto", None),
    ],
)
def test_budgets_that_can_be_read(budget, nbytes):
    assert parse_budget(budget, "cpu")["cpu"] == nbytes


@pytest.mark.parametrize(
    "budget",
    [
        "",
        "lots",
        "1G",
        "1,5 GB",
        "-1GiB",
        "0",
        "1.5",
        "1GiB2",
        "50%",
        0,
        -1,
        0.5,
        True,
        None,
        float("nan"),
        float("inf"),
        -0.5,
        [1],
    ],
    ids=repr,
)
def test_budgets_that_cannot(budget):
    for given_as in (budget, {"cpu": budget}):
        with pytest.raises(BudgetError, match=re.escape(repr(budget)) + ".*512MiB"):
            Manager(given_as)


@pytest.mark.parametrize(
    ("text", "stem"), [("8G", "8G"), ("512M", "512M"), (" 1.5 g", "1.5G"), ("64k", "64K")]
)
def test_an_ambiguous_unit_is_given_both_spellings(text, stem, capsys):
    expected = f'ambiguous: write "{stem}iB" .* or "{stem}B"'
    for budget in (text, {"disk": text}):
        with pytest.raises(BudgetError, match=expected):
            Manager(budget)
    assert main(["plan", ".", "--budget", text]) == 1 and re.search(expected, capsys.readouterr().err)


@pytest.mark.parametrize("budget", [8, 8.0, "8", "8 B", {"cpu": 8}, {"cpu": 8, "disk": 100}], ids=repr)
def test_less_than_a_page_is_taken_with_one_warning_a_manager(budget):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default")
        managers = [torchspill.manage(nn.Identity(), budget) for _ in range(2)]
    assert [(each.filename, '"8GiB"' in str(each.message)) for each in caught] == [(__file__, True)] * 2
    assert managers[0].stats().budget_bytes["cpu"] == 8


@pytest.mark.parametrize("size", [0.5, 7.5, "7.5"], ids=repr)
def test_a_fraction_below_a_page_is_refused(size):
    for budget in (size, {"disk": size}):
        with pytest.raises(BudgetError, match=f'probably meant "{size}GiB"'):
            Manager(budget)


@pytest.mark.filterwarnings("error")
def test_a_page_and_no_disk_need_no_warning():
    assert Manager({"cpu": "64KiB", "disk": 0}).stats().budget_bytes["cpu"] == 65536


def test_tiers_are_checked():
    with pytest.raises(BudgetError, match=r"'gpu'.*cuda, cpu, disk"):
        Manager({"gpu": "1GiB"})
    with pytest.warns(UserWarning, match="no effect"):
        Manager({"cuda": "20GiB", "cpu": "48GiB", "disk": "1TB"})


@given(st.integers(0, 1 << 50))
def test_a_printed_size_is_never_too_small(nbytes):
    assert nbytes <= parse_size(format_size(nbytes)) <= nbytes * 1.01


@given(st.text())
def test_any_text_is_a_size_or_is_not(text):
    nbytes = parse_size(text)
    assert nbytes is None or nbytes >= 0


@pytest.mark.filterwarnings("ignore:The budget 100 is too small")
@pytest.mark.parametrize("budget", [100, "64KiB", "1MiB"])
def test_too_small_names_the_tensor_and_the_least_that_works(budget):
    def run(budget):
        torch.manual_seed(1)
        model = MLP(width=600, depth=2)
        if budget:
            torchspill.manage(model, budget=budget)
        return train(model, "adamw-fused", steps=2)

    with pytest.raises(BudgetError, match=r"addmm needs the parameter '0\.weight'") as caught:
        run(budget)
    least = caught.value.least_budget
    assert f"{least} bytes" in str(caught.value)
    with pytest.raises(BudgetError):
        run(least - 1)
    assert_same_bits(run(least), run(None))


def test_names_stay_text_in_errors():
    model = nn.ParameterDict({"{0} %s\n": torch.ones(600, 600)})
    torchspill.manage(model, budget="64KiB")
    with pytest.raises(BudgetError, match=re.escape(repr("{0} %s\n"))):
        model["{0} %s\n"] @ torch.ones(600)


def test_auto_gives_way_to_unmanaged_memory(monkeypatch):
    inside.pretend_free_ram(monkeypatch, 2000 * MIB)
    model = MLP()
    manager = torchspill.manage(model)
    before = manager.stats().budget_bytes["cpu"]
    assert 1000 * MIB < before < 2000 * MIB
    ballast = torch.ones(300 * MIB, dtype=torch.uint8)
    train(model, steps=1)
    assert manager.stats().budget_bytes["cpu"] < before - 0.9 * ballast.nbytes


@pytest.mark.parametrize(
    ("memberships", "folder", "names"),
    [
        ("0::/job/task", "job", ("memory.max", "memory.current", "inactive_file")),
        (
            "5:cpu,cpuacct:/\n4:memory:/not/visible",
            "memory",
            ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
        ),
    ],
)
def test_container_limits(tmp_path, memberships, folder, names):
    limit, usage, cache = names
    for group, value in ((tmp_path / folder, "1000"), (tmp_path / folder / "task", "max")):
        group.mkdir()
        (group / limit).write_text(f"{value}\n")
        (group / usage).write_text("700\n")
        (group / "memory.stat").write_text(f"anon 500\n{cache} 200\n")
    assert cgroup_headrooms(memberships, tmp_path) == [500]


V1 = {"limit_in_bytes": 16, "usage_in_bytes": 15}
V2 = {"max": 16, "high": "max", "current": 15}


@pytest.mark.parametrize(
    ("files", "stat", "free"),
    [
        (V2, {"anon": 1, "file": 14, "active_file": 14}, 15),
        (V2, {"file": 12, "shmem": 5, "unevictable": 2, "active_file": 3, "inactive_file": 2}, 6),
        (V2, {"slab": 5, "slab_reclaimable": 4}, 5),
        (V2, {"active_file": 20}, 16),
        (V2, None, 1),
        (V2 | {"high": 8}, {"active_file": 14}, 7),
        (V2 | {"high": 8, "max": "max"}, {"active_file": 14}, 7),
        (V2 | {"high": 8}, {"anon": 15}, 0),
        (V2 | {"high": 20}, {"active_file": 14}, 15),
        (V1, {"active_file": 1, "total_active_file": 9, "total_inactive_file": 2, "total_cache": 14}, 12),
        (V1 | {"limit_in_bytes": 1 << 32}, {"hierarchical_memory_limit": 16, "total_active_file": 14}, 15),
    ],
)
def test_what_a_container_can_reclaim_is_free(tmp_path, files, stat, free):
    """In GiB."""
    memberships, group = ("0::/", tmp_path) if "max" in files else ("4:memory:/", tmp_path / "memory")
    group.mkdir(exist_ok=True)
    for name, value in files.items():
        (group / f"memory.{name}").write_text("max\n" if value == "max" else f"{value << 30}\n")
    if stat is not None:
        (group / "memory.stat").write_text("".join(f"{key} {value << 30}\n" for key, value in stat.items()))
    assert cgroup_headrooms(memberships, tmp_path) == [free << 30]


@pytest.mark.parametrize(("placement", "on_gpu"), [("cpu", 0), ("cuda", 900), ("auto", 600)])
def test_placement_policies(placement, on_gpu):
    policy = policy_named(placement)
    assert policy.kept_bytes(Room("cuda", capacity=1000, budget=900, peak_unmanaged=400)) == on_gpu
    assert policy.kept_bytes(Room("cpu", capacity=1000, budget=900, peak_unmanaged=400)) == 900
