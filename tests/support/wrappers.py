"""Optimizers that keep their state in ways of their own."""

import collections

import torch
from torch import optim


class Lookahead:
    """Not an Optimizer. Its state dict is its live state, which is keyed by parameter."""

    def __init__(self, parameters):
        self.optimizer = optim.AdamW(parameters, lr=1e-2)
        self.param_groups = self.optimizer.param_groups
        self.state = collections.defaultdict(dict)
        for group in self.param_groups:
            group["count"] = 0
            for parameter in group["params"]:
                self.state[parameter]["slow"] = parameter.detach().clone()

    @torch.no_grad()
    def step(self):
        self.optimizer.step()
        for group in self.param_groups:
            group["count"] += 1
            for parameter in () if group["count"] % 2 else group["params"]:
                parameter.copy_(self.slow(parameter).lerp_(parameter, 0.5))

    def slow(self, parameter):
        return self.state[parameter]["slow"]

    def zero_grad(self, set_to_none=True):
        self.optimizer.zero_grad(set_to_none)

    def state_dict(self):
        return {"slow": self.state, "base": self.optimizer.state_dict()}

    def load_state_dict(self, state_dict):
        self.state = state_dict["slow"]
        self.optimizer.load_state_dict(state_dict["base"])


class Forgetful(Lookahead):
    """Its state dict leaves the slow weights out."""

    def state_dict(self):
        return self.optimizer.state_dict()

    def load_state_dict(self, state_dict):
        self.optimizer.load_state_dict(state_dict)


class ById(Lookahead):
    """It has torch's layout with one more key, and its own state is under another name."""

    def __init__(self, parameters):
        super().__init__(parameters)
        self.weights = {id(parameter): entry["slow"] for parameter, entry in vars(self).pop("state").items()}

    def slow(self, parameter):
        return self.weights[id(parameter)]

    def state_dict(self):
        return self.optimizer.state_dict() | {"weights": self.weights}

    def load_state_dict(self, state_dict):
        self.weights = state_dict.pop("weights")
        self.optimizer.load_state_dict(state_dict)


class ByPosition(ById):
    """Its state dict is a tuple, of copies."""

    def state_dict(self):
        return self.optimizer.state_dict(), tuple(weight.clone() for weight in self.weights.values())

    def load_state_dict(self, state_dict):
        self.optimizer.load_state_dict(state_dict[0])
        self.weights = dict(zip(self.weights, state_dict[1], strict=True))


class Pair:
    """Two optimizers as one, with no groups of its own."""

    def __init__(self, parameters):
        self.parts = [Lookahead(parameters[:2]), optim.SGD(parameters[2:], lr=0.1, momentum=0.9)]

    def step(self):
        for part in self.parts:
            part.step()

    def zero_grad(self):
        for part in self.parts:
            part.zero_grad()

    def state_dict(self):
        return [part.state_dict() for part in self.parts]

    def load_state_dict(self, state_dicts):
        for part, state_dict in zip(self.parts, state_dicts, strict=True):
            part.load_state_dict(state_dict)


class Nested(optim.Optimizer):
    """torch's own loading would cast its doubles, garble its string and unbound its deque."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1})

    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            state, gradient = self.state[parameter], parameter.grad
            if not state:
                state["sums"] = [({"exact": torch.zeros_like(parameter, dtype=torch.float64)}, None)]
                state["recent"], state["mode"] = collections.deque(maxlen=2), "mean"
            exact = state["sums"][0][0]["exact"].mul_(0.9).add_(gradient.double())
            state["recent"].append(gradient.clone())
            recent = sum(state["recent"]) / {"mean": len(state["recent"])}[state["mode"]]
            parameter.sub_((exact + recent).float(), alpha=0.1)
