"""A tensor may be larger than the budget."""

import contextlib

import pytest
import torch
from torch import nn
from torch.nn import functional

import torchspill

from support import KIB, MIB, assert_paged_within_budget, assert_same_bits, is_paged, paged, python, result_of
from support.training import assert_matches, train

ROWS, WIDTH = 4099, 64

LOOKUPS = {
    "embedding": lambda table, rows: functional.embedding(rows, table),
    "padded and scaled": lambda table, rows: functional.embedding(rows, table, 5, scale_grad_by_freq=True),
    "padded elsewhere": lambda table, rows: functional.embedding(rows.int() % 5, table, 5),
    "renormed": lambda table, rows: functional.embedding(rows, table, max_norm=1.0),
    "bags": lambda table, rows: functional.embedding_bag(rows, table, padding_idx=5),
    "index_select": lambda table, rows: table.index_select(0, rows.flatten()),
    "index": lambda table, rows: table[rows],
    "twice": lambda table, rows: functional.embedding(rows, table) * functional.embedding(rows // 2, table),
}


class Table(nn.Embedding):
    def __init__(self, look_up):
        super().__init__(ROWS, WIDTH)
        self.look_up = look_up

    def forward(self, rows):
        return self.look_up(self.weight, rows).square().mean()

    def loss(self):
        return self(torch.cat([torch.randint(ROWS, (3, 9)), torch.randint(4, 7, (3, 9))]))


@pytest.mark.parametrize("name", LOOKUPS)
@pytest.mark.sampled(2)
def test_a_table_trains_with_plains_bits(name):
    _, manager = assert_matches(lambda: Table(LOOKUPS[name]), lambda m: train(m, steps=2), budget="256KiB")
    assert "on the gradient of 'weight' did not fit" in manager.report() or name == "renormed"


def test_second_derivatives_of_a_lookup():
    def program(model):
        (slope,) = torch.autograd.grad(model.loss(), model.weight, create_graph=True)
        slope.square().sum().backward()
        return model.weight.grad

    assert_matches(lambda: Table(LOOKUPS["embedding"]), program, budget="256KiB")


OPS = {
    "sum": torch.sum,
    "std of columns": lambda t: t.std(0),
    "a column": lambda t: t[:, 3].clone(),
    "normal_": lambda t: t.normal_(),
    "trunc_normal_": nn.init.trunc_normal_,
    "index_add_": lambda t: t.index_add_(0, torch.tensor([0, ROWS - 1]), torch.ones(2, WIDTH)),
    "sin": torch.sin,
    "broadcast": lambda t: t * torch.arange(WIDTH),
    "transposed": lambda t: t.t().contiguous(),
    "sin, transposed": lambda t: t.t().sin(),
    "ones_like": torch.ones_like,
    "full_like": lambda t: torch.full_like(t.t(), 3, dtype=torch.int16),
    "randn_like": torch.randn_like,
    "rand_like": lambda t: torch.rand_like(t, dtype=torch.float64),
    "randint_like": lambda t: torch.randint_like(t, 9) + torch.randint_like(t, 3, 5),
    "new_full": lambda t: t.new_full((ROWS, WIDTH), 2.5),
}


@pytest.mark.parametrize("name", OPS)
def test_ops_give_plains_bits_and_page_their_large_results(name):
    manager, plain = torchspill.Manager("256KiB"), torch.randn(ROWS, WIDTH)
    tensor, results = paged(manager, plain.clone()), []
    for operand in (tensor, plain):
        torch.manual_seed(1)
        results.append([OPS[name](operand), operand, torch.rand(1)])
    assert is_paged(results[0][0]) or results[0][0].nbytes < 64 * KIB
    assert results[0][0].stride() == results[1][0].stride()
    assert_same_bits(*results)
    assert_paged_within_budget(manager)


@pytest.mark.parametrize(
    "op",
    [
        lambda t: 2 ** t.t(),
        lambda t: functional.pad(t.view(1, ROWS, 8, 8).permute(0, 3, 1, 2), (1, 1, 1, 1), "reflect"),
        lambda t: torch.fft.rfft(t, dim=0),
    ],
)
def test_a_result_is_laid_out_as_the_real_kernel_chooses(op):
    plain = torch.randn(ROWS, WIDTH)
    actual, expected = op(paged(torchspill.Manager("256KiB"), plain.clone())), op(plain)
    assert_same_bits([actual, actual.stride()], [expected, expected.stride()])


@pytest.mark.parametrize("shape", [(ROWS, WIDTH), (5000,), (2, 7, 8, 90), (999,)])
def test_it_prints_as_ever_and_reads_little(shape):
    manager, plain = torchspill.Manager("256KiB"), torch.randn(shape) * 100
    tensor = paged(manager, plain.clone())
    before = manager.stats().bytes_read
    assert (repr(tensor), repr(tensor.transpose(0, -1))) == (repr(plain), repr(plain.transpose(0, -1)))
    assert manager.stats().bytes_read - before < 256 * KIB


def test_a_tied_head_runs_in_a_real_budget_and_is_refused_in_a_tiny_one():
    def run(budget):
        torch.manual_seed(0)
        with torchspill.Manager(budget).init() if budget else contextlib.nullcontext():
            table = nn.Embedding(20_000, 256)
        functional.linear(table(torch.arange(4)), table.weight).logsumexp(1).sum().backward()
        return table.weight.grad

    with pytest.raises(torchspill.BudgetError, match="mm needs the parameter") as caught:
        run("8MiB")
    assert caught.value.least_budget == 16 * MIB
    assert_same_bits(run(16 * MIB), run(None))


def test_a_disk_budget_is_an_error_and_loses_nothing():
    manager, plain = torchspill.Manager({"cpu": "256KiB", "disk": "1500KiB"}), torch.randn(ROWS, WIDTH)
    tensor = paged(manager, plain.clone())
    with pytest.raises(torchspill.BudgetError, match="disk budget"):
        tensor.sin()
    assert_same_bits(tensor, plain)


FROM_BIRTH_TO_LOAD = """
    import json, torchspill
    folder = sys.argv[1]

    def status(field):
        return int(open("/proc/self/status").read().split(field)[1].split()[0]) * 1024

    def run(budget):
        with torchspill.Manager(budget).init():
            table = torch.nn.Embedding(4 * budget // 1024, 256)
        optimizer = torch.optim.AdamW(table.parameters(), fused=True)
        table(torch.randint(len(table.weight), (256,))).square().mean().backward()
        torch.nn.utils.clip_grad_norm_(table.parameters(), 0.01)
        optimizer.step()
        repr(table.weight), torch.ones_like(table.weight).sum(), torch.randn_like(table.weight)
        torch.save(table.state_dict(), f"{folder}/table.pt")
        table.load_state_dict(torch.load(f"{folder}/table.pt", mmap=True))
        torchspill.save_checkpoint(f"{folder}/checkpoint", table)
        torchspill.load_checkpoint(f"{folder}/checkpoint", table)

    run(1 << 18)
    open("/proc/self/clear_refs", "w").write("5")
    before = status("VmRSS:")
    run(32 << 20)
    print(json.dumps(status("VmHWM:") - before))
"""


def test_rss_grows_by_under_twice_the_budget(tmp_path):
    growth = result_of(python(FROM_BIRTH_TO_LOAD, tmp_path))
    for file in [tmp_path / "table.pt", *tmp_path.glob("*/*.distcp")]:
        file.unlink()
    assert growth < 2 * 32 * MIB
