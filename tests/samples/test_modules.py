"""PyTorch's samples of each module give plain PyTorch's bits when the module is managed."""

import contextlib
import copy

import pytest
import torch
from torch.testing._internal.common_modules import module_db

from comparing import copies, dense_tensors, gradients
from support import THOROUGH


def _program(info, sample, dtype, training, context, pages_inputs):
    def run(side):
        built, called = sample.constructor_input, sample.forward_input
        args, kwargs = copy.deepcopy((built.args, built.kwargs))
        module = info.module_cls(*args, **kwargs).to(dtype).train(training)
        side.manage(module)
        args, kwargs = inputs = copies((called.args, called.kwargs), requires_grad=True)
        side.take(dense_tensors(inputs) if pages_inputs else [])
        with context():
            result = module(*args, **kwargs)
        side.evict()
        return result, gradients(result, [*dense_tensors(inputs), *module.parameters()]), module.state_dict()

    return run


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("info", module_db, ids=lambda info: info.name)
def test_module(info, judge):
    for dtype in info.supported_dtypes("cpu") if THOROUGH else [torch.float32]:
        for training in (True, False):
            torch.default_generator.manual_seed(0)
            samples = info.module_inputs_func(info, "cpu", dtype, requires_grad=True, training=training)
            samples = [(index, each) for index, each in enumerate(samples) if each.forward_input is not None]
            for index, sample in judge.some(samples, 1):
                for context in (contextlib.nullcontext, torch.no_grad, torch.inference_mode):
                    for pages_inputs in (False, True):
                        where = f"{dtype}, {training=}, sample {index}, {context.__name__}, {pages_inputs=}"
                        judge.compare(where, _program(info, sample, dtype, training, context, pages_inputs))
    judge.conclude()
