"""The lowering rules, one module for each family of ops. Importing a module registers its rules."""

from wick._ops.rules import (  # noqa: F401
    activations,
    arithmetic,
    attention,
    batch_norm,
    convolution,
    decomposed,
    factories,
    foreach,
    indexing,
    layer_norm,
    losses,
    matmul,
    movement,
    optimizers,
    pooling,
    reductions,
    sampling,
    unary,
    upsampling,
    views,
)
