"""The JIT's encoders against Capstone: each instruction, with seeded registers and addresses.

The encoders need nothing else of Wick, so all three are built here, whatever this machine's processor is."""

import ctypes
import random
import re
import subprocess
from pathlib import Path

import capstone
import pytest

SOURCES = Path(__file__).parents[1] / "src"
HEADER = (SOURCES / "jit/machine.h").read_text()
VECTOR_OPS = {name: int(sources) for name, sources in re.findall(r"X\((\w+), (\d),", HEADER)}
GENERAL_OPS = re.findall(r"^ +WK_(G_\w+)", HEADER, re.MULTILINE)
NUMBERS = {name: number for number, name in enumerate([*VECTOR_OPS, *GENERAL_OPS], start=1)}
UNUSED, FIRST_POINTER = -1, 5


def structure(*fields):
    return type("Structure", (ctypes.Structure,), {"_fields_": fields})


def integers(names):
    return [(name, ctypes.c_int) for name in names.split()]


Instruction = structure(*integers("op r a b c base index scale offset immediate size lanes"))
Freedom = structure(*integers("in_memory shared"))
Encoder = structure(
    *integers("vector_bytes registers pointers masked_sizes"),
    ("freedom", ctypes.c_void_p),
    ("encode", ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p, ctypes.POINTER(Instruction))),
)

# What each op should come to on AVX2, on AVX-512 and on NEON. r is the result; a, b and c are
# the sources; t is the temporary. On x86 a suffix gives a vector's part: h a half, x 128 bits.
ARITHMETIC = {
    "ADD": ("vaddps", "fadd"),
    "SUB": ("vsubps", "fsub"),
    "MUL": ("vmulps", "fmul"),
    "DIV": ("vdivps", "fdiv"),
    "I_ADD": ("vpaddd", "add"),
    "I_SUB": ("vpsubd", "sub"),
    "I_MUL": ("vpmulld", "mul"),
    "I_MAX": ("vpmaxsd", "smax"),
    "I_MIN": ("vpminsd", "smin"),
    "I_MIN_UNSIGNED": ("vpminud", "umin"),
    "D_ADD": ("vaddpd", "fadd"),
    "D_SUB": ("vsubpd", "fsub"),
    "D_MUL": ("vmulpd", "fmul"),
    "D_DIV": ("vdivpd", "fdiv"),
    "L_ADD": ("vpaddq", "add"),
    "L_SUB": ("vpsubq", "sub"),
}
BITWISE = {"AND": ("vandps", "and"), "OR": ("vorps", "orr"), "XOR": ("vxorps", "eor")}
COMPARISONS = {
    "EQ": ("vcmpeqps", "fcmeq r, a, b"),
    "NE": ("vcmpneqps", "fcmeq r, a, b; mvn r.16b, r.16b"),
    "LT": ("vcmpltps", "fcmgt r, b, a"),
    "LE": ("vcmpleps", "fcmge r, b, a"),
    "I_EQ": ("vpcmpeqd", "cmeq r, a, b"),
    "I_GT": ("vpcmpgtd", "cmgt r, a, b"),
    "L_EQ": ("vpcmpeqq", "cmeq r, a, b"),
    "L_GT": ("vpcmpgtq", "cmgt r, a, b"),
}
COMPARISONS |= {f"D_{op}": (x86[:-1] + "d", arm) for op, (x86, arm) in list(COMPARISONS.items())[:4]}
ROUNDINGS = {"NEAREST": (8, "n"), "FLOOR": (9, "m"), "CEIL": (10, "p"), "TRUNC": (11, "z")}
HIGH = ("vextractf128 th, a, 1", "vextractf32x8 th, a, 1")
PACK = (f"{HIGH[0]}; vpackusdw tx, ax, tx", "vpmovdw th, a")


def is_wide(op):
    return op.startswith(("D_", "L_"))


def same(x86, arm):
    return x86, x86, arm


EXPECTED = {
    **{op: same(f"{x86} r, a, b", f"{arm} r, a, b") for op, (x86, arm) in ARITHMETIC.items()},
    **{op: same(f"{x86} r, a, b", f"{arm} r.16b, a.16b, b.16b") for op, (x86, arm) in BITWISE.items()},
    **{
        op: (f"{x86} r, a, b", f"{x86} k1, a, b; vpmovm2{'q' if is_wide(op) else 'd'} r, k1", arm)
        for op, (x86, arm) in COMPARISONS.items()
    },
    **{
        op: (f"vroundps r, a, {mode}", f"vrndscaleps r, a, {mode}", f"frint{letter} r, a")
        for op, (mode, letter) in ROUNDINGS.items()
    },
    **{
        f"{kind}_FROM_LOW": same(f"{x86} r, ah", f"{arm} r, a.2s{rest}")
        for kind, x86, arm, rest in [("D", "vcvtps2pd", "fcvtl", ""), ("L", "vpmovsxdq", "sshll", ", 0")]
    },
    "D_FROM_HIGH": (*(f"{high}; vcvtps2pd r, th" for high in HIGH), "fcvtl2 r, a.4s"),
    "L_FROM_HIGH": (*(f"{high}; vpmovsxdq r, th" for high in HIGH), "sshll2 r, a.4s, 0"),
    "MOVE": same("vmovups r, a", "mov r.16b, a.16b"),
    "SQRT": same("vsqrtps r, a", "fsqrt r, a"),
    "D_SQRT": same("vsqrtpd r, a", "fsqrt r, a"),
    "FROM_INTEGER": same("vcvtdq2ps r, a", "scvtf r, a"),
    "TO_INTEGER": same("vcvttps2dq r, a", "fcvtzs r, a"),
    "FROM_HALF": (*(f"{pack}; vcvtph2ps r, th" for pack in PACK), "xtn r.4h, a; fcvtl r, r.4h"),
    "TO_HALF": same("vcvtps2ph th, a, 0; vpmovzxwd r, th", "fcvtn r.4h, a; ushll r, r.4h, 0"),
    "SHIFT_LEFT": same("vpslld r, a, N", "shl r, a, N"),
    "SHIFT_RIGHT": same("vpsrld r, a, N", "ushr r, a, N"),
    "SHIFT_SIGNED": same("vpsrad r, a, N", "sshr r, a, N"),
    "SWAP_4": same("vpermilps r, a, 177", "rev64 r, a"),
    "SWAP_8": same("vpermilps r, a, 78", "ext r.16b, a.16b, a.16b, 8"),
    "SWAP_16": same("vpermpd r, a, 78", None),
    "SWAP_32": (None, "vshuff32x4 r, a, a, 78", None),
    "D_NARROW": (
        *(f"vcvtpd2ps th, b; vcvtpd2ps rh, a; vinsertf{part} r, r, th, 1" for part in ("128", "32x8")),
        "fcvtn r.2s, a; fcvtn2 r.4s, b",
    ),
    "L_NARROW": (
        "vshufps r, a, b, 136; vpermpd r, r, 216",
        "vpmovqd th, b; vpmovqd rh, a; vinsertf32x8 r, r, th, 1",
        "uzp1 r.4s, a.4s, b.4s",
    ),
    "GREATER": same("vmaxps r, a, b", "fcmgt r, a, b; bsl r.16b, a.16b, b.16b"),
    "LESSER": same("vminps r, a, b", "fcmgt r, b, a; bsl r.16b, a.16b, b.16b"),
    "FMA": same("vmovaps r, c; vfmadd231ps r, a, b", "mov r.16b, c.16b; fmla r, a, b"),
    "D_FMA": same("vmovaps r, c; vfmadd231pd r, a, b", "mov r.16b, c.16b; fmla r, a, b"),
    "SELECT": (
        "vblendvps r, c, b, a",
        "vmovaps r, c; vpternlogd r, a, b, 184",
        "mov r.16b, a.16b; bsl r.16b, b.16b, c.16b",
    ),
}
# Where the result takes a source's register.
SHARING = {
    ("FMA", "a"): same("vfmadd213ps r, b, c", None),
    ("FMA", "b"): same("vfmadd213ps r, a, c", None),
    ("FMA", "c"): same("vfmadd231ps r, a, b", "fmla r, a, b"),
    ("SELECT", "a"): (None, "vpternlogd r, c, b, 172", "bsl r.16b, b.16b, c.16b"),
    ("SELECT", "b"): (None, "vpternlogd r, a, c, 226", "bif r.16b, c.16b, a.16b"),
    ("SELECT", "c"): (None, "vpternlogd r, a, b, 184", "bit r.16b, b.16b, a.16b"),
    ("GREATER", "b"): same("vmaxps r, a, b", "fcmgt t, a, b; bit r.16b, a.16b, t.16b"),
}
# By the size of an element; M is the address.
MEMORY = {
    ("LOAD", 1): same("vpmovzxbd r, M", "ldr r.s, M; ushll r.8h, r.8b, 0; ushll r, r.4h, 0"),
    ("LOAD", 2): same("vpmovzxwd r, M", "ldr r.d, M; ushll r, r.4h, 0"),
    ("LOAD", 4): same("vmovups r, M", "ldr r.q, M"),
    ("LOAD", 8): same("vmovupd r, M", "ldr r.q, M"),
    ("STORE", 1): (
        f"{PACK[0]}; vpackuswb tx, tx, tx; vmovlps M, tx",
        "vpmovdb M, a",
        "xtn t.4h, a; xtn t.8b, t.8h; str t.s, M",
    ),
    ("STORE", 2): (f"{PACK[0]}; vmovups M, tx", "vpmovdw M, a", "xtn t.4h, a; str t.d, M"),
    ("STORE", 4): same("vmovups M, a", "str a.q, M"),
    ("STORE", 8): same("vmovupd M, a", "str a.q, M"),
    ("LOAD_HALVES", 2): ("vcvtph2ps r, M", None, None),
    ("STORE_HALVES", 2): ("vcvtps2ph M, a, 0", None, None),
    ("BROADCAST", 1): same("vpbroadcastb r, M", "ldr r.b, M; dup r.16b, r.b[0]"),
    ("BROADCAST", 2): same("vpbroadcastw r, M", "ldr r.h, M; dup r.8h, r.h[0]"),
    ("BROADCAST", 4): same("vpbroadcastd r, M", "ldr r.s, M; dup r, r.s[0]"),
    ("BROADCAST", 8): same("vpbroadcastq r, M", "ldr r.d, M; dup r.2d, r.d[0]"),
    ("STORE_FIRST", 1): same("vpextrb M, ax, 0", "str a.b, M"),
    ("STORE_FIRST", 2): same("vpextrw M, ax, 0", "str a.h, M"),
    ("STORE_FIRST", 4): same("vmovss M, ax", "str a.s, M"),
    ("STORE_FIRST", 8): same("vmovsd M, ax", "str a.d, M"),
}
SAVED = ["rbx", "rbp", "r12", "r13", "r14", "r15"]
# R and A are general registers, and J a jump's target.
GENERAL = {
    "G_ENTER": same("; ".join(["endbr64", *(f"push {name}" for name in SAVED)]), "bti c"),
    "G_LEAVE": same("; ".join(["vzeroupper", *(f"pop {name}" for name in SAVED[::-1]), "ret"]), "ret"),
    "G_LOAD": same("mov R, M", "ldr R, M"),
    "G_STORE": same("mov M, A", "str A, M"),
    "G_CLEAR": same("sub R, R", "mov R, 0"),
    "G_ADD": same("add R, A", "add R, R, A"),
    "G_INCREASE": same("add R, N", "add R, R, N"),
    "G_IF_BELOW": same("cmp A, N; jl J", "cmp A, N; b.lt J"),
    "G_UNLESS_BELOW": same("cmp A, N; jge J", "cmp A, N; b.ge J"),
}
X86_GENERALS = ["rdi", "rsi", "rcx", "rdx", "rax", "r8", "r9", "r10", "r11", *SAVED]
START = 1 << 20


class Machine:
    def __init__(self, library, isa):
        self.isa, self.column = isa, ["avx2", "avx512", "neon"].index(isa)
        self.encoder = Encoder.in_dll(library, f"wk_{isa}_encoder")
        self.freedom = ctypes.CFUNCTYPE(Freedom, ctypes.c_int)(self.encoder.freedom)
        arm = (capstone.CS_ARCH_ARM64, capstone.CS_MODE_ARM)
        self.disassembler = capstone.Cs(
            *(arm if isa == "neon" else (capstone.CS_ARCH_X86, capstone.CS_MODE_64))
        )
        self.random = random.Random(0)

    def draw(self, op, **fields):
        """An instruction with four different vector registers, and any address."""
        draw = self.random
        registers = FIRST_POINTER + self.encoder.pointers if op in GENERAL_OPS else self.encoder.registers
        values = dict(zip("rabc", draw.sample(range(registers), 4), strict=True))
        values["base"] = draw.randrange(FIRST_POINTER + self.encoder.pointers)
        values |= {"index": draw.choice([UNUSED, 2, 3]), "scale": draw.choice([1, 2, 4, 8])}
        values |= {
            "offset": 16 * draw.choice([0, 1, 4, 7, 8, 64, 508, 512, 1000]),
            "immediate": draw.randint(1, 31),
        }
        return Instruction(op=NUMBERS[op], **(values | fields))

    def disassemble(self, instruction):
        buffer = ctypes.create_string_buffer(64)
        length = self.encoder.encode(ctypes.addressof(buffer), instruction) - ctypes.addressof(buffer)
        code = buffer.raw[:length]
        lines = list(self.disassembler.disasm_lite(code, START))
        assert sum(size for _, size, _, _ in lines) == length, code.hex()
        text = "; ".join(f"{mnemonic} {operands}".strip() for _, _, mnemonic, operands in lines)
        text = re.sub(r"\w+ ptr |#|\*1\b", "", text)
        return re.sub(r"0x[0-9a-f]+", lambda number: str(int(number[0], 16)), text)

    def general(self, number):
        return f"x{number}" if self.isa == "neon" else X86_GENERALS[number]

    def x86_address(self, at):
        terms = [self.general(at.base)]
        terms += [self.general(at.index) + f"*{at.scale}" * (at.scale > 1)] * (at.index != UNUSED)
        return f"[{' + '.join(terms + [str(at.offset)] * (at.offset > 0))}]"

    def vector(self, name, part, at, wide):
        number = getattr(at, name) if name != "t" else None
        if number == UNUSED:
            return self.x86_address(at)
        if self.isa != "neon":
            sizes = {"": "y", "h": "x", "x": "x"} if self.isa == "avx2" else {"": "z", "h": "y", "x": "x"}
            return f"{sizes[part]}mm{self.encoder.registers if number is None else number}"
        number = 31 if number is None else number + 8 * (number >= 8)
        return f"{part[1]}{number}" if len(part) == 2 else f"v{number}{part or ('.2d' if wide else '.4s')}"

    def with_neon_address(self, template, at):
        """An index, or an offset beyond twelve bits, takes an addition before the access."""
        lines = template.split("; ")
        position = next(i for i, line in enumerate(lines) if line.endswith("M"))
        letter = re.search(r"\.(\w),", lines[position])
        reach = 4096 << "bhsdq".index(letter[1] if letter else "d")
        base, offset, before = f"x{at.base}", at.offset, []
        if at.index != UNUSED:
            shift = f", lsl {at.scale.bit_length() - 1}" * (at.scale > 1)
            before, base = [f"add x17, {base}, x{at.index}{shift}"], "x17"
        if offset >= reach:
            before.append(f"add x17, {base}, {offset // 4096}, lsl 12")
            base, offset = "x17", offset % 4096
        access = lines[position][:-1] + (f"[{base}, {offset}]" if offset else f"[{base}]")
        return "; ".join([*lines[:position], *before, access, *lines[position + 1 :]])

    def check(self, op, template, at):
        if self.isa == "neon" and "M" in template:
            template = self.with_neon_address(template, at)
        words = {
            "N": lambda: str(at.immediate),
            "J": lambda: str(START + at.offset),
            "M": lambda: self.x86_address(at),
            "R": lambda: self.general(at.r),
            "A": lambda: self.general(at.a),
        }
        text = re.sub(
            r"(?<= )(?<!bti )([rabct])(\.\d*[bhsdq](?:\[\d])?|[hx]?)(?=[ ,;]|$)",
            lambda match: self.vector(match[1], match[2], at, is_wide(op)),
            template,
        )
        assert self.disassemble(at) == re.sub(r"\b[NJMRA]\b", lambda match: words[match[0]](), text)

    def cases(self, table):
        return [(key, row[self.column]) for key, row in table.items() if row[self.column]] * 20


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    path = tmp_path_factory.mktemp("encoders") / "encoders.so"
    files = [SOURCES / "jit/x86.c", SOURCES / "jit/neon.c"]
    subprocess.run(["cc", "-shared", "-fPIC", "-I", SOURCES, *files, "-o", path], check=True)
    return ctypes.CDLL(str(path))


@pytest.fixture(params=["avx2", "avx512", "neon"])
def machine(request, library):
    return Machine(library, request.param)


def test_every_op_has_a_case():
    covered = {*EXPECTED, *GENERAL, *(op for op, _ in MEMORY), "GATHER", "G_SET_MASKS"}
    assert covered == set(NUMBERS)


def test_registers(machine):
    for op, template in machine.cases(EXPECTED):
        machine.check(op, template, machine.draw(op))


def test_a_result_over_a_source(machine):
    for (op, source), template in machine.cases(SHARING):
        instruction = machine.draw(op)
        instruction.r = getattr(instruction, source)
        machine.check(op, template, instruction)


@pytest.mark.parametrize("machine", ["avx2", "avx512"], indirect=True)
def test_a_source_in_memory(machine):
    for op, template in machine.cases(EXPECTED):
        allowed = machine.freedom(NUMBERS[op]).in_memory
        if op.endswith("FROM_HIGH"):
            instruction = machine.draw(op, a=UNUSED)
            text = machine.disassemble(instruction)
            instruction.offset += machine.encoder.vector_bytes // 2
            instruction.op = NUMBERS[op.replace("HIGH", "LOW")]
            assert text == machine.disassemble(instruction)
        elif allowed:
            machine.check(op, template, machine.draw(op, **{"a" if allowed == 1 else "b": UNUSED}))
    for shared, template in [("b", "vfmadd132ps r, c, b"), ("c", "vfmadd213ps r, b, c")]:
        machine.check(
            "FMA", template, machine.draw("FMA", **{"r": 9, "a": 9, "b": 1, "c": 2, shared: UNUSED})
        )


def test_loads_and_stores(machine):
    for (op, size), template in machine.cases(MEMORY):
        machine.check(op, template, machine.draw(op, size=size))


@pytest.mark.parametrize("machine", ["avx2", "avx512"], indirect=True)
def test_masked_tails(machine):
    for (op, size), template in machine.cases(MEMORY):
        if op not in ("LOAD", "STORE") or not machine.encoder.masked_sizes & size:
            continue
        lanes = machine.random.randint(1, 1 + (size == 8))
        if machine.isa == "avx2":
            masked = "vmovups t, [rdi + N]; vmaskmovps " + ("r, t, M" if op == "LOAD" else "M, t, a")
        elif op == "LOAD" and size < 4:
            masked = f"vmovdqu{8 * size} r {{k2}} {{z}}, M; " + template.replace(
                "M", "rx" if size == 1 else "rh"
            )
        else:
            masked = template.replace(",", f" {{k{lanes + 1}}}{' {z}' * (op == 'LOAD')},")
        machine.check(op, masked, machine.draw(op, size=size, lanes=lanes))
    masks = "kmovw k2, [rdi + 24]; kmovw k3, [rdi + 26]" * (machine.isa == "avx512")
    machine.check("G_SET_MASKS", masks, machine.draw("G_SET_MASKS", base=0, index=UNUSED, offset=24))


def test_gathers(machine):
    for _ in range(60):
        at = machine.draw("GATHER", index=UNUSED, offset=0)
        table, indices = machine.general(at.base), machine.vector("a", "", at, wide=False)
        lane = "mov w17, a.s[{0}]; add x17, {1}, x17, lsl 2; ld1 {{{2}.s}}[{0}], [x17]"
        templates = (
            f"vxorps r, r, r; vpcmpeqd t, t, t; vgatherdps r, [{table} + {indices}*4], t",
            f"vxorps r, r, r; kxnorw k1, k0, k0; vgatherdps r {{k1}}, [{table} + {indices}*4]",
            "; ".join(lane.format(i, table, machine.vector("r", "", at, wide=False)[:-3]) for i in range(4)),
        )
        machine.check("GATHER", templates[machine.column], at)


def test_general_registers(machine):
    for op, template in machine.cases(GENERAL):
        fields = {"offset": 4 * machine.random.randint(-9999, 9999)} if op.endswith("BELOW") else {}
        machine.check(op, template, machine.draw(op, **fields))
    decrease = "sub R, R, 96" if machine.isa == "neon" else "add R, -96"
    machine.check("G_INCREASE", decrease, machine.draw("G_INCREASE", immediate=-96))
