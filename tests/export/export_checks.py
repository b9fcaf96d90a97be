"""What the tests of saved models share."""

import torch
from torch import nn
from torch.testing import assert_close

import wick


class Of(nn.Module):
    """A function as a module, with some others inside."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            self.add_module(name, part) if isinstance(part, nn.Module) else self.register_buffer(name, part)

    def forward(self, *args):
        return self.function(self, *args)


def saved(folder, model, *args, **options):
    wick.export(model.eval(), args, folder / "model.wick", **options)
    return wick.load(folder / "model.wick")


def agree(loaded, model, *args, **kwargs):
    with torch.no_grad():
        assert_close(loaded(*args, **kwargs), model(*args, **kwargs), atol=1e-4, rtol=1e-4)
