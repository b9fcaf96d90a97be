"""What a random program may say. Each kind of statement is a list of templates over drawn operands."""

import math

import torch

FLOATS = ("float32",) * 5 + ("float64", "float16", "bfloat16")
DTYPES = (*FLOATS, *FLOATS, "int64", "int64", "int32", "int16", "int8", "uint8", "bool")
SIZES = (1, 1, 2, 2, 3, 3, 4, 4, 5, 6, 7, 8, 9, 12, 16, 17, 31, 33, 64, 130)
NUMBERS = (0, 1, -1, 2, 3, -7, 0.5, -0.25, 1.0, 0.0, 2.5, True)


def _templates(text):
    return [
        template.strip() for line in text.splitlines() for template in line.split("¦") if template.strip()
    ]


# With its weight. A template that starts with "!" only writes; the others give a new tensor.
KINDS = [
    (
        4,
        """
        -{x} ¦ {x}.abs() ¦ {x}.relu() ¦ {x}.sign() ¦ {x}.floor() ¦ {x}.round() ¦ {x}.trunc() ¦ {x}.frac()
        ~{x} ¦ {x}.exp() ¦ {x}.tanh() ¦ {x}.sigmoid() ¦ {x}.sin() ¦ {x}.cos() ¦ {x}.erf() ¦ {x}.abs().sqrt()
        {x}.log1p() ¦ {x}.log() ¦ {x}.rsqrt() ¦ {x}.reciprocal() ¦ {x}.square() ¦ {x}.isnan() ¦ {x}.isfinite()
        {x}.nan_to_num(1, 2, 3) ¦ F.silu({x}) ¦ F.leaky_relu({x}, 0.25) ¦ {x}.clone()
        F.elu({x}.nan_to_num(1)) ¦ F.hardtanh({x}.nan_to_num(1)) ¦ F.hardswish({x}.nan_to_num(1))
        F.gelu({x}.clamp(-5, 99)) ¦ F.softplus({x}) ¦ {x}.logical_not()
        {x}.contiguous() ¦ {x}.detach() ¦ {x}.clamp({n}, {m}) ¦ {x}.to(torch.{dtype}) ¦ {x}.to(torch.{dtype})
        {x}.float() ¦ {x}.float() ¦ {x}.clamp_min({n}) ¦ {x} ** 2 ¦ {x} ** 3
        """,
    ),
    (
        5,
        """
        {x} + {y} ¦ {x} + {y} ¦ {x} - {y} ¦ {x} * {y} ¦ {x} * {y} ¦ {x} / {y} ¦ {x} // {y} ¦ {x} % {y}
        {x}.fmod({y}) ¦ {x} + {n} ¦ {n} - {x} ¦ {x} * {n} ¦ {x} / {n} ¦ {x} // {n} ¦ {x} % {n}
        {x}.add({y}, alpha={n}) ¦ {x}.maximum({y}) ¦ {x}.minimum({y}) ¦ {x} > {y} ¦ {x} == {y} ¦ {x} <= {n}
        {x} != {n} ¦ {x} & {y} ¦ {x} ^ {y} ¦ {x} | {y} ¦ {x} << 2 ¦ {x} >> 1
        torch.where({x} > {n}, {y}, {z}) ¦ torch.where({y} < {z}, {x}, {n}) ¦ {x}.masked_fill({y} > {n}, {m})
        {x}.addcmul({y}, {z}) ¦ {x}.lerp({y}, 0.25) ¦ {x}.clamp({y}, {z})
        """,
    ),
    (
        5,
        """
        {x}.transpose({d}, {e}) ¦ {x}.permute({order}) ¦ {x}.narrow({d}, {start}, {length})
        {x}.select({d}, {start}) ¦ {x}[..., ::2] ¦ {x}[1:] ¦ {x}[:, 1::3] ¦ {x}.view({regrouped})
        {x}.reshape({regrouped}) ¦ {x}.flatten({d}) ¦ {x}.unsqueeze({d}) ¦ {x}.squeeze()
        {x}.expand({small}, *{x}.shape) ¦ {x}.expand_as({y}) ¦ {x}.mT ¦ {x}.diagonal({offset}, {d}, {e})
        {x}.unfold({d}, {length}, {small}) ¦ {x}.split({length}, {d})[-1] ¦ {x}.chunk({small}, {d})[0]
        {x}.unbind({d})[{start}] ¦ {x}.movedim({d}, {e})
        """,
    ),
    (
        3,
        """
        {x}.flip({d}) ¦ {x}.roll({start}, {d}) ¦ torch.cat([{x}, {y}], {d})
        torch.cat([{x}, {new}, {x}], {d}) ¦ torch.stack([{x}, {y}], {d})
        F.pad({x}, ({offset}, {small}), value={n}) ¦ F.pad({x}, (1, 1), 'reflect')
        {x}.repeat_interleave({small}, {d}) ¦ {x}.tile({small}) ¦ {x}.tril({offset}) ¦ {x}.triu({offset})
        {x}.contiguous(memory_format=torch.channels_last) ¦ torch.full_like({x}, {n})
        {x}.new_zeros({regrouped}) ¦ {x} + torch.arange({last}, device={x}.device)
        {x}.slice_scatter({part}, {d}, {start}, {start} + {length}) ¦ {x}.index_select({d}, {picks})
        {x}.gather({d}, {places}) ¦ {x}.transpose(0, {d})[{picks}] ¦ {x}.scatter_add({d}, {places}, {like})
        {x}.scatter({d}, {places}, {n}) ¦ {x}.index_fill({d}, {picks}, {n})
        {x}.scatter_reduce({d}, {places}, {like}, 'amax') ¦ {x}[{x} > {n}] ¦ {x}.nonzero()
        """,
    ),
    (
        3,
        """
        {x}.sum({d}) ¦ {x}.sum({d}, keepdim=True) ¦ {x}.sum() ¦ {x}.sum(({d}, {e}))
        {x}.mean({d}, keepdim=True) ¦ {x}.amax({d}, keepdim=True) ¦ {x}.amin({d}) ¦ {x}.max()
        {x}.argmax({d}) ¦ {x}.min({d})[1] ¦ {x}.max({d})[0] ¦ {x}.any({d}) ¦ {x}.all()
        {x}.var({d}, correction=0) ¦ {x}.logsumexp({d}) ¦ {x}.softmax({d}) ¦ {x}.log_softmax({d})
        {x}.cumsum({d}) ¦ {x}.cummax({d})[0] ¦ {x}.sort(dim={d}, stable=True)[1]
        {x}.sort(dim={d}, stable=True)[0] ¦ {x}.topk({length}, {d})[0] ¦ {x}.norm(dim={d})
        {x}.count_nonzero({d}) ¦ {x} - {x}.mean({d}, keepdim=True)
        F.layer_norm({x}, {x}.shape[-1:], {row}, {row}, 0.1) ¦ F.rms_norm({x}, {x}.shape[-1:], eps=0.1)
        """,
    ),
    (
        3,
        """
        {x} @ {matrix} ¦ {x} @ {x}.mT ¦ {x} @ {y}.mT ¦ {x} @ {row} ¦ F.linear({x}, {matrix}.T, {bias})
        F.linear({x}, {matrix}.T, {bias}).relu() ¦ ({x} @ {y}.mT).softmax(-1) @ {z}
        F.scaled_dot_product_attention({x}.nan_to_num(1, 2, 3), {finite}, {finite}, is_causal={flag})
        F.conv2d({x}, {filters}, {bias}, {small}, {padding})
        F.conv2d({x}, {filters}, None, 1, {padding}, {small})
        F.conv2d({x}, {depthwise}, None, {small}, {padding}, 1, {channels})
        F.conv_transpose2d({x}, {filters}.transpose(0, 1), {bias}, {small})
        F.max_pool2d({x}, 3, {small}, 1, ceil_mode={flag}) ¦ F.avg_pool2d({x}, 2, {small}, 1, {flag})
        F.adaptive_avg_pool2d({x}, {small}) ¦ F.interpolate({x}, scale_factor=2)
        F.group_norm({x}, 1, eps=0.1) ¦ F.interpolate({x}, ({small}, {width}), mode='bilinear')
        F.batch_norm({x}, None, None, training=True, eps=0.1)
        """,
    ),
    (
        4,
        """
        !{x}.add_({y}) ¦ !{x}.mul_({y}) ¦ !{x}.sub_({n}) ¦ !{x}.mul_({n}) ¦ !{x}.copy_({y}) ¦ !{x}.copy_({y})
        !{x}.fill_({n}) ¦ !{x}.zero_() ¦ !{x}.relu_() ¦ !{x}.neg_() ¦ !{x}.tanh_() ¦ !{x}.clamp_({n}, {m})
        !{x}.masked_fill_({y} > 0, {n}) ¦ !{x}.narrow({d}, {start}, {length}).copy_({part})
        !{x}.select({d}, {start}).add_({n}) ¦ !{x}[..., ::2] = {n} ¦ !{x}.index_fill_({d}, {picks}, {n})
        !{x}.scatter_add_({d}, {places}, {like}) ¦ !{x}[{x} < {n}] = {m}
        !{x}.index_add_({d}, {picks}, {like}.index_select({d}, {picks})) ¦ !{x}.addcmul_({y}, {z})
        !{x}.tril_()
        """,
    ),
]
KINDS = [(weight, _templates(text)) for weight, text in KINDS]


def dtype_name(tensor):
    return str(tensor.dtype).removeprefix("torch.")


def _broadcasts(a, b):
    return all(1 in pair or pair[0] == pair[1] for pair in zip(a[::-1], b[::-1], strict=False))


class Operands(dict):
    """Draws each of a template's fields when it is first asked for. `inputs` gains what they need."""

    def __init__(self, rng, tensors, inputs):
        self.rng, self.tensors, self.inputs = rng, tensors, inputs
        names = list(tensors)
        self["x"] = names[-1 - min(int(rng.expovariate(0.5)), len(names) - 1)]
        self.tensor = tensors[self["x"]]
        self.shape = list(self.tensor.shape) or [1]
        self["d"], self["e"] = (rng.randrange(len(self.shape)) for _ in range(2))
        self.size = max(1, self.shape[self["d"]])
        self["start"] = rng.randrange(self.size)
        self["length"] = rng.randint(1, self.size - self["start"])

    def __missing__(self, field):
        self[field] = getattr(self, f"_{field}")()
        return self[field]

    def add_input(self, shape, dtype=None, **options):
        name = f"i{len(self.inputs)}"
        self.inputs[name] = draw_input(self.rng, shape, dtype or dtype_name(self.tensor), **options)
        return name

    def _y(self):
        fitting = [
            name for name, other in self.tensors.items() if _broadcasts(other.shape, self.tensor.shape)
        ]
        if self.rng.random() < 0.6:
            return self.rng.choice(fitting)
        tail = self.shape[self.rng.randrange(len(self.shape)) :]
        dtype = self.rng.choice(DTYPES) if self.rng.random() < 0.2 else None
        return self.add_input([self.rng.choice((1, size, size)) for size in tail], dtype)

    _z = _y

    def _n(self):
        return f"({self.rng.choice(NUMBERS)})"

    _m = _n

    def _dtype(self):
        return self.rng.choice(DTYPES)

    def _flag(self):
        return self.rng.random() < 0.5

    def _small(self):
        return self.rng.randint(1, 3)

    def _offset(self):
        return self.rng.randint(-1, 2)

    def _padding(self):
        return self.rng.randint(0, 2)

    def _width(self):
        return self.rng.choice(SIZES[:-1])

    def _last(self):
        return self.shape[-1]

    def _channels(self):
        return self.shape[-3] if len(self.shape) > 2 else 1

    def _order(self):
        return self.rng.sample(range(self.tensor.dim()), self.tensor.dim())

    def _regrouped(self):
        sizes, rest = [], math.prod(self.shape)
        for _ in range(self.rng.randrange(4) if rest else 0):
            sizes.append(self.rng.choice([size for size in range(1, min(rest, 200) + 1) if rest % size == 0]))
            rest //= sizes[-1]
        sizes.append(rest)
        return self.rng.sample(sizes, len(sizes))

    def _along(self, size):
        return [size if axis == self["d"] else each for axis, each in enumerate(self.shape)]

    def _like(self):
        return self.add_input(self.shape)

    def _finite(self):
        """Eager's fused attention loses NaNs in short rows."""
        return f"{self._like()}.nan_to_num(1, 2, 3)"

    def _new(self):
        return self.add_input(self._along(self.rng.randrange(4)))

    def _part(self):
        return self.add_input(self._along(self["length"]))

    def _row(self):
        return self.add_input(self.shape[-1:])

    def _bias(self):
        return self.add_input([self["width"]])

    def _matrix(self):
        return self.add_input([self.shape[-1], self["width"]])

    def _kernels(self, outputs, inputs, sides):
        """Whether a weight that is not finite meets the padding is unspecified."""
        return f"{self.add_input([outputs, inputs, *[self.rng.choice(sides)] * 2])}.nan_to_num(1, 2, 3)"

    def _filters(self):
        return self._kernels(self["width"], self["channels"], (1, 2, 3, 3))

    def _depthwise(self):
        return self._kernels(self["channels"], 1, (1, 3, 5))

    def _bound(self):
        return self.size + (self.rng.random() < 0.03)

    def _picks(self):
        return self.add_input([self.rng.randint(1, 9)], "int64", below=self._bound())

    def _places(self):
        return self.add_input(self._along(self["length"]), "int64", below=self._bound())


def draw_input(rng, shape, dtype, **options):
    """The arguments of `programs.make`, as source."""
    if rng.random() < 0.3:
        options["order"] = rng.sample(range(len(shape)), len(shape))
    if rng.random() < 0.1:
        options["gap"] = 2
    if "below" not in options and rng.random() < 0.08:
        options["special"] = True
    more = "".join(f", {name}={value}" for name, value in options.items())
    return f"{rng.randrange(1000)}, {list(shape)}, torch.{dtype}{more}"


def first_shape(rng):
    while True:
        shape = rng.choices(SIZES, k=rng.choice((0, 1, 2, 2, 2, 3, 3, 4, 4, 4, 5)))
        if shape and rng.random() < 0.02:
            shape[rng.randrange(len(shape))] = 0
        if torch.Size(shape).numel() <= rng.choice((500, 5_000, 100_000)):
            return shape
