"""The report, the timeline, the profiler's ranges and the progress line."""

import io
import json
import re
import sys
import time
from html.parser import HTMLParser

import pytest
import torch
from torch import nn

import torchspill

from support import KIB, inside
from support.models import MLP, Language
from support.training import train

HOSTILE = '</title></svg><script>alert("&")</script>\\\udc80\n'


def with_a_hostile_name():
    model = MLP()
    model.add_module(HOSTILE, nn.Linear(96, 96))
    return model


@pytest.fixture
def slow_disk(monkeypatch):
    inside.before_disk(monkeypatch, "read", lambda: time.sleep(0.002))


def test_the_report_says_what_was_waited_for_and_what_would_help(slow_disk):
    manager = torchspill.manage(model := MLP(), "128KiB")
    train(model)
    stats, report = manager.stats(), manager.report()
    assert sum(stats.stall_seconds_by_cause.values()) == stats.stall_seconds
    assert stats.stall_seconds_by_cause["parameter reads"] > 0
    assert re.search(r"waiting .* \(\d+% of the loop's time\): \d+% [a-z ]+ reads", report)
    assert all(advice in report for advice in ("fused=True to AdamW", "more tokens", "raise the RAM budget"))
    train(model, "adamw-fused", steps=1)
    assert "fused" not in manager.report()


def test_a_run_that_fits_gets_no_advice():
    manager = torchspill.manage(model := MLP(), "64MiB")
    train(model)
    assert "try" not in manager.report().split()


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.texts = [], set(), []
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes.update(name for name, _ in attributes)

    def handle_data(self, text):
        self.texts.append(text)


def test_the_timeline_is_one_step_and_names_stay_text(slow_disk, tmp_path):
    (tmp_path / "<b>").mkdir()
    manager = torchspill.manage(model := with_a_hostile_name(), "128KiB", spill_dir=tmp_path / "<b>")
    reads = []
    train(model, steps=5, backward_calls=2, after_step=lambda: reads.append(manager.stats().bytes_read))
    manager.save_timeline(tmp_path / "run.html")
    page = Page(tmp_path / "run.html")
    assert not {"script", "b", "link", "img"} & set(page.tags) and not {"src", "href"} & page.attributes
    assert page.tags.count("polygon") >= 4 and "The budget" in page.texts
    assert any(text.startswith(f"read parameter {HOSTILE + '.weight'!r}") for text in page.texts)
    step = inside.last_step(manager)
    assert step.bytes_read == pytest.approx(reads[-2] - reads[-3], rel=0.1) and step.stalls
    assert 64 * KIB < max(step.bytes_in_ram) <= 128 * KIB


def test_evaluation_is_no_part_of_a_step_but_is_shown_if_there_is_none():
    manager = torchspill.manage(model := MLP(), "128KiB")

    def bytes_shown(steps):
        with torch.no_grad():
            for _ in range(20):
                model.loss()
        train(model, steps=steps)
        return inside.last_step(manager).bytes_moved

    weights = manager.stats().managed_bytes["parameter"]
    assert 0 < bytes_shown(steps=0) < 2 * weights < bytes_shown(steps=2) < 20 * weights


def test_a_timeline_can_be_saved_at_any_time(tmp_path):
    manager, path = torchspill.Manager("128KiB"), tmp_path / "run.html"
    model = MLP()
    for act in (list, lambda: manager.manage(model), model.loss, model.loss, manager.close):
        act()
        manager.save_timeline(path)
        assert "svg" in Page(path).tags
    with pytest.raises(FileNotFoundError, match="missing"):
        manager.save_timeline(tmp_path / "missing" / "run.html")


def test_transfers_appear_in_the_profiler(slow_disk, tmp_path):
    torchspill.manage(model := with_a_hostile_name(), "128KiB")
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profiler:
        train(model, steps=1)
    profiler.export_chrome_trace(str(tmp_path / "trace.json"))
    names = {event.get("name") for event in json.loads((tmp_path / "trace.json").read_bytes())["traceEvents"]}
    expected = (
        "start read parameter 0.weight",
        "start write gradient 2.weight",
        "wait for read parameter 2.weight",
    )
    assert names >= {f"torchspill::{name}" for name in expected}


@pytest.mark.parametrize("is_terminal", [True, False])
def test_long_work_shows_progress_only_on_a_terminal(is_terminal, monkeypatch, tmp_path):
    Language("llama").net.save_pretrained(tmp_path)
    stream = io.StringIO()
    stream.isatty = lambda: is_terminal
    monkeypatch.setattr(sys, "stderr", stream)
    inside.show_progress_at_once(monkeypatch)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("TORCHSPILL_KERNELS", "reference")
    model = torchspill.hf.from_pretrained(tmp_path, torchspill.Manager("256KiB"))
    torchspill.nn.quantize_model(model, "q8_0")
    torchspill.save_checkpoint(tmp_path / "run", model)
    torchspill.load_checkpoint(tmp_path / "run", model)
    shown = set(re.findall(r"\r\x1b\[Ktorchspill: (\w+).*?, \d+ of \d+", stream.getvalue()))
    if is_terminal:
        assert shown == {"loading", "quantizing", "saving", "checking"} and stream.getvalue().endswith(
            "\x1b[K"
        )
    else:
        assert stream.getvalue() == ""


def test_accumulation_draws_advice_and_the_wear_is_given():
    manager = torchspill.manage(model := MLP(), "128KiB")
    began = time.perf_counter()
    train(model, steps=6, backward_calls=4)
    pace = manager.stats().bytes_written / (time.perf_counter() - began) * 86400
    report = manager.report()
    assert "larger batch in place of accumulating 4" in report
    number, unit = re.search(r"the loop writes ([\d.]+) (\w+) a day", report).groups()
    assert pace / 20 < float(number) * 1024 ** ["B", "KiB", "MiB", "GiB", "TiB"].index(unit) < pace * 20
    train(model, steps=1)
    assert "accumulating" not in manager.report()


@pytest.mark.parametrize(("length", "checkpointing"), [(256, False), (256, True), (2, False)])
def test_checkpointing_is_advised_where_activations_make_the_writes(length, checkpointing):
    manager = torchspill.manage(model := Language("llama"), "256KiB")
    if checkpointing:
        model.net.gradient_checkpointing_enable()
    model.loss(length).backward()
    assert ("gradient checkpointing" in manager.report()) == (length == 256 and not checkpointing)
