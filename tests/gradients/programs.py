"""Random float64 tile programs, each written together with the torch code that it means.

Every tile is a list of the blocks' values in torch. Tensors are read and written at ragged edges.
"""

import linecache
import random

import torch

SHAPES = {"A": (13, 11), "B": (9, 14), "W": (17,)}
UNARY = [
    ("T.tanh({})", "({}).tanh()"),
    ("T.sin({})", "({}).sin()"),
    ("T.sigmoid({})", "({}).sigmoid()"),
    ("T.erf({})", "({}).erf()"),
    ("T.exp(T.cos({}))", "({}).cos().exp()"),
    ("T.rsqrt(T.abs({}) + 1)", "(({}).abs() + 1).rsqrt()"),
    ("T.log1p(T.abs({}))", "({}).abs().log1p()"),
    ("T.max({}, 0.28125)", "({}).clamp(min=0.28125)"),
]
BINARY = [
    ("({} + {})", "({} + {})"),
    ("({} - {})", "({} - {})"),
    ("({} * T.tanh({}))", "({} * ({}).tanh())"),
    ("({} / (2 + T.cos({})))", "({} / (2 + ({}).cos()))"),
    ("T.min({}, {} + 0.0625)", "torch.minimum({}, {} + 0.0625)"),
]


def read(tensor, *indices):
    """Zero outside the tensor."""
    indices = torch.broadcast_tensors(*map(torch.as_tensor, indices))
    inside = torch.stack([(at >= 0) & (at < size) for at, size in zip(indices, tensor.shape, strict=True)]).all(0)
    return tensor[tuple(at.clamp(0, size - 1) for at, size in zip(indices, tensor.shape, strict=True))] * inside


def write(tensor, value, *indices, adds=False):
    value, *indices = torch.broadcast_tensors(value, *map(torch.as_tensor, indices))
    inside = torch.stack([(at >= 0) & (at < size) for at, size in zip(indices, tensor.shape, strict=True)]).all(0)
    return tensor.index_put(tuple(at[inside] for at in indices), value[inside], accumulate=adds)


class Writer:
    def __init__(self, seed):
        self.dice = dice = random.Random(seed)
        self.rows, self.columns, self.blocks = dice.choice([3, 4, 8]), dice.choice([2, 5, 8]), dice.choice([1, 2, 3])
        self.tiles, self.outputs, self.counters = {}, {}, []
        self.kernel, self.torch, self.depth = [], [], 0
        self.block(dice.randint(4, 9))
        for tile in dice.sample(list(self.tiles), min(3, len(self.tiles))):
            self.store(tile)

    def line(self, kernel, plain):
        self.kernel += ["    " * self.depth + each for each in kernel.split("\n")]
        self.torch += ["    " * self.depth + each for each in plain.split("\n")]

    def shape(self):
        m, n = self.rows, self.columns
        return self.dice.choice([(m, n), (m, n), (m, m), (n, m), (m,)])

    def new(self, shape, memory=None):
        name = f"t{len(self.tiles)}"
        self.tiles[name] = (shape, memory or self.dice.choice(["fragment", "fragment", "shared"]))
        return name

    def source(self, shape=None, but=()):
        fitting = [name for name, (own, _) in self.tiles.items() if shape in (None, own) and name not in but]
        if fitting and self.dice.random() < 0.85:
            return self.dice.choice(fitting[-3:])
        return self.load(self.new(shape or self.shape()))

    def target(self, shape, but=(), memory=None):
        """In a loop it is mostly an old tile, so that states are carried."""
        fitting = [n for n, own in self.tiles.items() if own[0] == shape and memory in (None, own[1]) and n not in but]
        return (
            self.dice.choice(fitting)
            if fitting and self.dice.random() < 0.4 + 0.2 * self.depth
            else self.new(shape, memory)
        )

    def offset(self):
        terms = ["0", "1", "b * 3", "b * 4 - 1", "P[b]", *(f"{k} * {step}" for k in self.counters for step in (1, 4))]
        return " + ".join(self.dice.sample(terms, 2))

    def points(self, shape):
        """The heading of the loop, torch's indices, and their names."""
        names = "ij"[: len(shape)]
        grids = f"{', '.join(names)}, = torch.meshgrid([torch.arange(n) for n in {shape}], indexing='ij')"
        return f"for {', '.join(names)} in T.Parallel(*{shape}):\n    ", grids + "\n", names

    def condition(self, names=""):
        total = " + ".join([*names, "b", *self.counters])
        return f"({total}) % {self.dice.choice([2, 3])} {self.dice.choice(['==', '!='])} 0"

    def leaf(self, shape, own):
        dice, names = self.dice, "ij"[: len(shape)]
        kind = dice.choice(["same"] * 4 + ["row", "turned", "gather", "tensor", "vector", "scalar"])
        if kind == "scalar":
            return "s", "s"
        if kind == "vector":
            index = f"{dice.choice(names)} + {self.offset()}"
            return f"W[{index}]", f"read(W, {index})"
        if kind == "tensor":
            tensor, index = dice.choice("AB"), f"{dice.choice(['i', 'P[i]'])} + 1, {names[-1]} + {self.offset()}"
            return f"{tensor}[{index}]", f"read({tensor}, {index})"
        if kind == "same":
            tile, index = self.source(shape), ", ".join(names)
        elif kind == "row":
            tile, index = self.source(shape[:1], [own]), "i"
        elif kind == "turned":
            tile, index = self.source(shape[::-1], [own]), ", ".join(names[::-1])
        else:
            tile, index = self.source(shape, [own]), ", ".join([f"P[i] % {shape[0]}", *names[1:]])
        return (f"{tile}[{index}]",) * 2

    def value(self, shape, own, depth=2):
        dice = self.dice
        if depth == 0 or dice.random() < 0.15:
            return self.leaf(shape, own)
        forms, count = dice.choice([(UNARY, 1), (BINARY, 2), (BINARY, 2)])
        if dice.random() < 0.15:
            test = self.condition("ij"[: len(shape)])
            forms, count = [(f"T.if_then_else({test}, {{}}, {{}})", f"torch.where({test}, {{}}, {{}})")], 2
        operands = zip(*(self.value(shape, own, depth - 1) for _ in range(count)), strict=True)
        return tuple(form.format(*texts) for form, texts in zip(dice.choice(forms), operands, strict=True))

    def load(self, tile=None):
        tile = tile or self.target(self.shape())
        shape = self.tiles[tile][0]
        _, grids, names = self.points(shape)
        tensor, origin = ("W" if len(shape) == 1 else self.dice.choice("AB")), [self.offset() for _ in shape]
        indices = ", ".join(f"{start} + {name}" for start, name in zip(origin, names, strict=True))
        self.line(f"T.copy({tensor}[{', '.join(origin)}], {tile})", f"{grids}{tile} = read({tensor}, {indices})")
        return tile

    def elementwise(self):
        shape = self.tiles[self.source()][0]
        tile = self.target(shape)
        kernel, plain = self.value(shape, tile)
        heading, grids, names = self.points(shape)
        element, test = f"{tile}[{', '.join(names)}]", self.dice.choice(["True", "True", self.condition(names)])
        if self.dice.random() < 0.3:
            kernel, plain = f"{element} * 0.5 + {kernel}", f"{element} * 0.5 + {plain}"
        self.line(
            f"{heading}if {test}: {element} = {kernel}",
            f"{grids}{tile} = torch.where(torch.as_tensor({test}), {plain}, {tile})",
        )

    def window(self):
        source = self.source()
        shape = self.tiles[source][0]
        tile, size = self.target(shape), self.dice.randint(1, shape[0] - 1)
        start, to = (self.dice.randint(0, shape[0] - size) for _ in range(2))
        rest = ", :" * (len(shape) - 1)
        self.line(
            f"T.copy({source}[{start}:{start + size}{rest}], {tile}[{to}:{to + size}{rest}])",
            f"{tile} = torch.cat([{tile}[:{to}], {source}[{start}:{start + size}], {tile}[{to + size}:]])",
        )

    def reduce(self):
        shape, dim = self.dice.choice([((self.rows, self.columns), 1), ((self.columns, self.rows), 0)])
        source, tile = self.source(shape), self.target((self.rows,))
        op, clear = self.dice.choice(["sum", "sum", "max", "min"]), self.dice.random() < 0.6
        plain = f"{source}.{'sum' if op == 'sum' else 'a' + op}({dim})"
        if not clear:
            plain = f"{tile} + {plain}" if op == "sum" else f"torch.{op}imum({tile}, {plain})"
        self.line(f"T.reduce_{op}({source}, {tile}, dim={dim}, clear={clear})", f"{tile} = {plain}")

    def scan(self):
        source = self.source()
        shape = self.tiles[source][0]
        tile, dim, reverse = self.target(shape), self.dice.randrange(len(shape)), self.dice.random() < 0.5
        op, flip = self.dice.choice(["cumsum", "cummax"]), f".flip({dim})" * reverse
        self.line(
            f"T.{op}({source}, {tile}, dim={dim}, reverse={reverse})",
            f"{tile} = {source}{flip}.{op}({dim}){'[0]' * (op == 'cummax')}{flip}",
        )

    def gemm(self):
        dice, m = self.dice, self.rows
        n, k = dice.choice([(m, self.columns), (self.columns, m), (m, m)])
        flip_a, flip_b = dice.random() < 0.3, dice.random() < 0.5
        a, b = self.source((k, m) if flip_a else (m, k)), self.source((n, k) if flip_b else (k, n))
        c, clear = self.target((m, n), [a, b], "fragment"), dice.choice(["False", "True", self.condition()])
        heading, _, _ = self.points((m, n))
        self.line(
            f"T.gemm({a}, {b}, {c}, transpose_A={flip_a}, transpose_B={flip_b}, clear_accum={clear})",
            f"{c} = (0 if {clear} else {c}) + {a}{'.T' * flip_a} @ {b}{'.T' * flip_b}",
        )
        if self.counters and dice.random() < 0.7:  # It keeps a recurrence from growing.
            self.line(f"{heading}{c}[i, j] = T.sin({c}[i, j])", f"{c} = {c}.sin()")

    def store(self, tile=None):
        tile, dice = tile or self.source(), self.dice
        shape, adds = self.tiles[tile][0], dice.random() < 0.3
        fitting = [name for name, (own, sums) in self.outputs.items() if (len(own), sums) == (len(shape) + 1, adds)]
        name = dice.choice([*fitting, f"Out{len(self.outputs)}"])
        self.outputs.setdefault(name, ((self.blocks, *(dice.randint(4, 9) for _ in shape)), adds))
        heading, grids, names = self.points(shape)
        lead, origin = dice.choice(["b", "0"] if adds else ["b"]), [dice.choice(["0", self.offset()]) for _ in shape]
        indices = [f"{start} + {each}" for start, each in zip(origin, names, strict=True)]
        kernel = f"T.copy({tile}, {name}[{lead}, {', '.join(origin)}])"
        if adds:
            indices[0] = dice.choice([indices[0], "P[i]"])
            kernel = f"{heading}T.atomic_add({name}[{lead}, {', '.join(indices)}], {tile}[{', '.join(names)}])"
        self.line(kernel, f"{grids}{name} = write({name}, {tile}, {lead}, {', '.join(indices)}, adds={adds})")

    def nested(self):
        dice = self.dice
        if dice.random() < 0.3:
            for heading in (f"if {self.condition()}:", "else:")[: dice.randint(1, 2)]:
                self.line(heading, heading)
                self.depth += 1
                self.block(dice.randint(1, 3))
                self.depth -= 1
            return
        counter, count = f"k{self.depth}", dice.choice(["2", "3", "3", "b + 1", "P[b + 1] % 4", "n"])
        loop = dice.choice([f"T.serial({count})", f"T.Pipelined({count}, num_stages=2)"])
        self.line(f"for {counter} in {loop}:", f"for {counter} in range({count}):")
        self.depth += 1
        self.counters.append(counter)
        self.block(dice.randint(1, 4))
        if dice.random() < 0.15:
            self.line(*[f"if {self.condition()}: {dice.choice(['break', 'continue'])}"] * 2)
            self.block(1)
        self.counters.pop()
        self.depth -= 1

    def block(self, count):
        kinds = [self.load, self.window, self.scan, self.store, *[self.reduce, self.gemm] * 2, *[self.elementwise] * 4]
        for _ in range(count):
            self.dice.choice(kinds + [self.nested] * (3, 2, 0)[self.depth])()

    def source_text(self):
        shapes = {**SHAPES, **{name: shape for name, (shape, _) in self.outputs.items()}}
        params = [f"{name}: T.Tensor({shape}, 'float64')" for name, shape in shapes.items()]
        opening = [
            f"{name} = T.alloc_{memory}({shape}, 'float64'); T.clear({name})"
            for name, (shape, memory) in self.tiles.items()
        ]
        zeros = [f"{name} = torch.zeros({shape}).double()" for name, (shape, _) in self.tiles.items()]
        lines = [
            "import tilelang.language as T",
            "@T.prim_func",
            f"def main({', '.join(params)}, s: T.float64, P: T.Tensor((8,), 'int32'), n: T.int32):",
            f"    with T.Kernel({self.blocks}, threads={self.dice.choice([32, 64, 128])}) as b:",
            *(f"        {line}" for line in (*opening, *self.kernel)),
            f"def reference({', '.join(shapes)}, s, P, n):",
            f"    for b in range({self.blocks}):",
            *(f"        {line}" for line in (*zeros, *self.torch)),
            f"    return [{', '.join(self.outputs)}]",
        ]
        return "\n".join(lines) + "\n"


def random_program(seed, dtype="float64"):
    """Its source, the program, torch's function, and arguments for both. It writes those from the fourth tensor on."""
    source, file = Writer(seed).source_text().replace("float64", dtype), f"<program {seed}>"
    linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)
    names = {"__name__": "program", "torch": torch, "read": read, "write": write}
    exec(compile(source, file, "exec"), names)
    generator = torch.Generator().manual_seed(seed)
    tensors = [torch.randn(each.dims, generator=generator, dtype=torch.float64) for each in names["main"].params[:-3]]
    picks = torch.tensor([2, 3, 5, 2, 0, 7, 1, 2], dtype=torch.int32)
    floats = [each.to(getattr(torch, dtype)) for each in (*tensors, torch.tensor(0.75))]
    return source, names["main"], names["reference"], [*floats, picks, 3]
