"""The interpreter gives what the PTX ISA says, refuses what it leaves undefined, and agrees with ptxas."""

import numpy as np
import pytest

from cuda.mock import calls, driver
from cuda.mock.calls import HEADER, DriverError, assemble, kernel_text, load, make, run, use_device

NAN, INF, ONE, MINUS_ZERO = "0f7FC12345", "0f7F800000", "0f3F800000", "0f80000000"

# Each leaves its result in %r2 or %rd2, or its truth in %p2.
VALUES = [
    ("add.s32 %r2, 0x7fffffff, 1;", 0x80000000),
    ("sub.u64 %rd2, 0, 1;", -1),
    ("mul.lo.s32 %r2, -3, 5;", -15),
    ("mul.hi.s32 %r2, -3, 5;", -1),
    ("mul.hi.u32 %r2, -3, 5;", 4),
    ("mul.hi.u64 %rd2, -1, -1;", -2),
    ("mul.hi.s64 %rd2, -1, -1;", 0),
    ("mul.wide.s32 %rd2, -3, 0x40000000;", -3 << 30),
    ("mad.wide.u32 %rd2, -1, 2, 3;", 2**33 + 1),
    ("mad.lo.s64 %rd2, -2, 3, 1;", -5),
    ("div.s32 %r2, -7, 2;", -3),
    ("div.u32 %r2, -7, 2;", 2**31 - 4),
    ("div.s64 %rd2, 0x8000000000000000, -1;", 2**63),
    ("rem.s64 %rd2, -7, 2;", -1),
    ("abs.s32 %r2, -7;", 7),
    ("neg.s64 %rd2, 7;", -7),
    ("min.s32 %r2, -1, 1;", -1),
    ("min.u32 %r2, -1, 1;", 1),
    ("max.s64 %rd2, -1, 1;", 1),
    ("add.cc.u32 %r3, -1, 1; addc.u32 %r2, 5, 0;", 6),
    ("add.cc.u64 %rd3, -2, 1; addc.u64 %rd2, 5, 0;", 5),
    ("shl.b32 %r2, 1, 32;", 0),
    ("shl.b64 %rd2, 1, 65;", 0),
    ("shr.s32 %r2, -8, 200;", -1),
    ("shr.u32 %r2, -8, 1;", 2**31 - 4),
    ("shr.b64 %rd2, -8, 64;", 0),
    ("bfe.u32 %r2, 0xabcd, 4, 8;", 0xBC),
    ("bfe.s32 %r2, 0xabcd, 4, 8;", 0xBC - 256),
    ("bfe.s32 %r2, 0x80000000, 28, 8;", -8),
    ("bfe.s64 %rd2, -1, 3, 0;", 0),
    ("bfi.b32 %r2, 0x12, 0xffffffff, 4, 8;", 0xFFFFF12F),
    ("clz.b32 %r2, 0;", 32),
    ("clz.b64 %r2, 5;", 61),
    ("not.b32 %r3, 5; xor.b32 %r2, %r3, 3;", -7),
    ("mov.b32 %r3, 1; mov.b32 %r4, 2; mov.b64 %rd2, {%r3, %r4};", 2 << 32 | 1),
    ("mov.b64 %rd3, 0x500000007; mov.b64 {%r3, %r2}, %rd3;", 5),
    (f"add.rn.f32 %r2, {NAN}, {ONE};", 0x7FFFFFFF),
    (f"neg.f32 %r2, {NAN};", 0x7FFFFFFF),
    (f"mov.f32 %r2, {NAN};", 0x7FC12345),
    ("mul.rn.f32 %r2, 0f00000002, 0f3F000000;", 1),
    ("fma.rn.f32 %r2, 0f3F800001, 0f3F800001, 0fBF800002;", 0x28800000),
    ("sqrt.rn.f64 %rd2, 0dBFF0000000000000;", 0xFFF8 << 48),
    ("div.rn.f64 %rd2, 0d3FF0000000000000, 0d4008000000000000;", 0x3FD5555555555555),
    (f"min.f32 %r2, {NAN}, {ONE};", 0x3F800000),
    (f"max.f32 %r2, {ONE}, {NAN};", 0x3F800000),
    (f"max.f32 %r2, {NAN}, {NAN};", 0x7FFFFFFF),
    (f"min.f32 %r2, 0f00000000, {MINUS_ZERO};", 0x80000000),
    (f"max.f32 %r2, {MINUS_ZERO}, 0f00000000;", 0),
    (f"copysign.f32 %r2, {MINUS_ZERO}, {ONE};", 0xBF800000),
    (f"setp.ne.f32 %p2, {NAN}, {ONE};", 0),
    (f"setp.neu.f32 %p2, {NAN}, {ONE};", 1),
    (f"setp.ge.f32 %p2, {MINUS_ZERO}, 0f00000000;", 1),
    (f"setp.num.f32 %p2, {ONE}, {NAN};", 0),
    ("setp.lt.s64 %p2, -1, 0;", 1),
    ("setp.lt.u64 %p3, -1, 0; not.pred %p2, %p3;", 1),
    (f"cvt.rzi.s32.f32 %r2, {NAN};", 0),
    (f"cvt.rzi.s64.f32 %rd2, {NAN};", 2**63),
    ("cvt.rzi.u32.f64 %r2, 0d7FF8000000000000;", 2**31),
    (f"cvt.rzi.s64.f32 %rd2, {INF};", 2**63 - 1),
    ("cvt.rzi.u32.f32 %r2, 0fC0200000;", 0),
    ("cvt.rzi.s8.f32 %r2, 0fC4000000;", -128),
    ("cvt.rni.s32.f32 %r2, 0f40200000;", 2),
    ("cvt.rmi.s32.f32 %r2, 0fC0200000;", -3),
    ("cvt.rpi.f32.f32 %r2, 0fBF000000;", 0x80000000),
    ("cvt.rn.f32.s64 %r2, 0x4000004000000001;", 0x5E800001),
    ("cvt.rn.f32.f64 %r2, 0d3FF0000010000000;", 0x3F800000),
    ("mov.b32 %r3, 0x180; cvt.s32.s8 %r2, %r3;", -128),
    ("mov.b32 %r3, 0x180; cvt.s8.u32 %r2, %r3;", -128),
    ("mov.b32 %r3, -1; cvt.u64.s32 %rd2, %r3;", -1),
    ("mov.b32 %r3, -1; cvt.s64.u32 %rd2, %r3;", 2**32 - 1),
    ("mov.b32 %r3, 0x1fe; st.global.u8 [%rd0], %r3; ld.global.s8 %rd2, [%rd0];", -2),
    ("st.global.b32 [%rd0], 1; red.global.add.f32 [%rd0], 0f00000001; ld.global.b32 %r2, [%rd0];", 0),
    (
        "st.global.b64 [%rd0], 1; red.global.add.f64 [%rd0], 0d0000000000000001; ld.global.b64 %rd2, [%rd0];",
        2,
    ),
    ("atom.global.min.s32 %r3, [%rd0], -4; atom.global.cas.b32 %r2, [%rd0], 0, 1;", -4),
]


def storing(body):
    if "%p2" in body:
        body += " selp.b32 %r2, 1, 0, %p2;"
    return body + (" st.global.b64 [%rd0], %rd2;" if "%rd2" in body else " st.global.b32 [%rd0], %r2;")


HALVES = """mov.u32 %r2, %ntid.x; mad.lo.u32 %r2, %r1, %r2, %r0; mad.wide.u32 %rd2, %r2, 8, %rd0;
    ld.global.v2.b32 {%r3, %r4}, [%rd2]; cvt.rn.f16.f32 %h0, %r3; cvt.f32.f16 %r4, %h0; cvt.u32.u16 %r3, %h0;
    st.global.v2.b32 [%rd2], {%r3, %r4};"""

# Thread t adds up 0 to t in a loop, then each warp, the block and the grid add up their threads.
SUM = """mov.u32 %r2, 0; mov.u32 %r3, 0;
    again: add.u32 %r2, %r2, %r3; add.u32 %r3, %r3, 1; setp.le.u32 %p0, %r3, %r0; @%p0 bra again;
    mov.u32 %r3, 16;
    fold: shfl.sync.bfly.b32 %r4, %r2, %r3, 31, -1; add.u32 %r2, %r2, %r4; shr.u32 %r3, %r3, 1;
    setp.eq.u32 %p0, %r3, 0; @!%p0 bra fold;
    shr.u32 %r3, %r0, 5; mov.u32 %r4, s; mad.lo.u32 %r4, %r3, 4, %r4; st.shared.b32 [%r4], %r2; bar.sync 0;
    setp.ne.u32 %p0, %r0, 0; @%p0 ret;
    ld.shared.v2.b32 {%r2, %r3}, [s]; add.u32 %r2, %r2, %r3; red.global.add.u32 [%rd0], %r2;"""

CAS_LOOP = """ld.volatile.global.b32 %r2, [%rd0];
    again: add.u32 %r3, %r2, 1; atom.global.cas.b32 %r4, [%rd0], %r2, %r3; setp.ne.b32 %p0, %r4, %r2;
    mov.b32 %r2, %r4; @%p0 bra again;"""
TICKETS = """atom.global.add.u32 %r2, [%rd0], 1; mad.lo.u32 %r3, %r1, 64, %r0;
    mad.wide.u32 %rd2, %r3, 4, %rd0; st.global.b32 [%rd2+4], %r2;"""
FIRST = "setp.eq.u32 %p0, %r0, 0;"
NEIGHBOUR = "st.global.b32 [%rd1], %r0; {} ld.global.b32 %r2, [%rd1+4];"

# Each runs on 64 threads of this many blocks, with 260 bytes.
FAULTS = [
    (
        "st.global.b32 [%rd1+8], %r0;",
        1,
        "ILLEGAL_ADDRESS: kernel k, line 8, block .0, 0., thread 63: outside",
    ),
    ("ld.global.u8 %r2, [%rd0+-1];", 1, "ILLEGAL_ADDRESS"),
    ("ld.global.v2.b32 {%r2, %r3}, [%rd0+256];", 1, "ILLEGAL_ADDRESS"),
    ("ld.global.v4.b32 {%r2, %r3, %r4, %r5}, [%rd0+8];", 1, "MISALIGNED_ADDRESS"),
    ("st.shared.v4.b32 [s], {%r1, %r1, %r1, %r1};", 1, "MISALIGNED_ADDRESS"),
    ("st.shared.b32 [s+1024], %r1;", 1, "outside the shared"),
    ("mov.u64 %rd2, p; ld.param.b32 %r2, [%rd2+8];", 1, "outside the parameters"),
    ("ld.shared.b32 %r2, [s];", 1, "shared memory was never written"),
    (f"{FIRST} @%p0 mov.b32 %r2, 1; add.u32 %r3, %r2, 1;", 1, "a register was never written"),
    ("addc.u32 %r2, %r0, 1;", 1, "a register was never written"),
    ("rem.u32 %r2, 5, %r0;", 1, "thread 0: an integer division by zero"),
    (f"{FIRST} @%p0 bra other; bar.sync 0; ret; other: bar.sync 0;", 1, "does not reach the barrier"),
    (f"{FIRST} @!%p0 shfl.sync.bfly.b32 %r2, %r0, 1, 31, -1; bar.sync 0;", 1, "does not reach it"),
    (f"{FIRST} @%p0 ret; shfl.sync.bfly.b32 %r2, %r0, 1, 31, -1;", 1, "thread 1: a shuffle with a thread"),
    ("ld.global.nc.b32 %r2, [%rd1]; st.global.b32 [%rd1], %r2;", 1, "reads it with .nc"),
    ("st.global.u8 [%rd1+3], %r0; ld.global.nc.b32 %r2, [%rd1];", 1, "reads it with .nc"),
    ("st.global.b32 [%rd0], %r0;", 1, "different values"),
    ("st.global.b32 [%rd1], %r1;", 2, "different values"),
    (NEIGHBOUR.format(""), 1, "a race"),
    (NEIGHBOUR.format("bar.sync 0;"), 2, "a race"),
    (f"{FIRST} ld.global.b32 %r2, [%rd0]; @%p0 st.global.u8 [%rd0+1], %r0;", 1, "a race"),
    (f"{FIRST} @%p0 st.global.b32 [%rd0], 0; red.global.add.u32 [%rd0], 1;", 1, "an atomic and a plain"),
    (CAS_LOOP.replace(".volatile", ""), 1, "a race"),
    (
        f"{FIRST} @%p0 st.shared.b32 [s], 1; bar.sync 0; ld.shared.b32 %r2, [s]; @%p0 st.shared.b32 [s], 2;",
        1,
        "a race",
    ),
    ("trap;", 1, "LAUNCH_FAILED.*trap"),
]

HARMLESS = [
    NEIGHBOUR.format("bar.sync 0;"),
    "st.global.b32 [%rd0], 7;",
    "cvt.u64.u32 %rd2, %r0; add.u64 %rd2, %rd2, %rd0; ld.global.u8 %r2, [%rd2]; st.global.u8 [%rd2], %r0;",
    f"{FIRST} @!%p0 div.u32 %r2, 5, %r0;",
    f"{FIRST} @%p0 ret; bar.sync 0;",
    f"{FIRST} @%p0 bra late; back: shfl.sync.bfly.b32 %r2, %r0, 1, 31, -1; ret; late: bra back;",
]

INVALID = [
    "add.u32 %rd2, %r0, 1;",
    "add.u32 %r16, %r0, 1;",
    "add.b32 %r2, %r0, 1;",
    "add.rn.f32 %r2, %r0, 1;",
    "shl.b64 %rd2, %rd0, %rd0;",
    "setp.lt.b32 %p0, %r0, 1;",
    "neg.u32 %r2, %r0;",
    "cvt.f32.s32 %r2, %r0;",
    "cvt.s32.f32 %r2, %r0;",
    "cvt.rn.f64.f32 %rd2, %r0;",
    "ld.global.b64 %r2, [%rd0];",
    "ld.global.v4.b64 {%rd2, %rd3, %rd4, %rd5}, [%rd0];",
    "bra nowhere;",
]
OUTSIDE_THE_SUBSET = ["ex2.approx.f32 %r2, %r0;", "add.f32 %r2, %r0, %r0;", "add.rn.ftz.f32 %r2, %r0, %r0;"]

TABLE = HEADER + ".global .align 8 .b64 table[3] = {0x1, 0xfffffffffffffffe};\n"
TABLE += kernel_text("mov.u64 %rd2, table; ld.global.nc.b64 %rd3, [%rd2+8]; st.global.b64 [%rd0], %rd3;")


@pytest.fixture(autouse=True)
def on_device_0():
    use_device(0)
    yield
    driver.recover()


@pytest.mark.parametrize("body, expected", VALUES)
def test_an_instruction_gives_the_documented_value(body, expected):
    result = run(storing(body), np.zeros(1, np.uint64))
    assert hex(result[0]) == hex(expected % 2 ** (64 if "%rd2" in body else 32))


def test_halves_round_as_numpys_do():
    halves = np.arange(2**16, dtype=np.uint16).view(np.float16).astype(np.float32).view(np.uint32)
    values = np.concatenate([halves, halves + 0xFFF, halves + 0x1000, halves + 0x1001, halves + 0x400000])
    result = run(HALVES, np.stack([values, values], 1), blocks=len(values) // 256, threads=256)
    with np.errstate(all="ignore"):
        expected = values.view(np.float32).astype(np.float16)
        wide = expected.astype(np.float32)
    assert (result[:, 0] == np.where(np.isnan(expected), 0x7FFF, expected.view(np.uint16))).all()
    assert (result[:, 1] == np.where(np.isnan(expected), 0x7FFFFFFF, wide.view(np.uint32))).all()


def test_threads_meet_again_at_shuffles_and_barriers():
    result = run(SUM, np.zeros(1, np.uint32), blocks=3, rows=2, threads=64)
    assert result[0] == 6 * sum(t * (t + 1) // 2 for t in range(64))


def test_a_compare_and_swap_loop_counts_every_thread():
    assert run(CAS_LOOP, np.zeros(1, np.uint32), blocks=3, threads=70)[0] == 210


def test_the_seed_chooses_the_order_of_threads():
    def order(seed):
        driver.seed(seed)
        return run(TICKETS, np.zeros(513, np.uint32), blocks=8, threads=64)[1:].tolist()

    assert order(1) == order(1) != order(2)
    assert order(1) != sorted(order(1)) == list(range(512))


def test_a_modules_array_has_its_values():
    like = np.zeros(1, np.int64)
    address = calls.upload(like)
    calls.launch(make("cuModuleGetFunction", load(TABLE), b"k"), address)
    assert calls.download(address, like)[0] == -2


@pytest.mark.parametrize("body, blocks, message", FAULTS)
def test_undefined_behaviour_is_an_error_in_any_order(body, blocks, message):
    for seed in range(4):
        driver.seed(seed)
        with pytest.raises(DriverError, match=message):
            run(body, np.zeros(65, np.uint32), blocks=blocks, threads=64)
        assert driver.recover()


@pytest.mark.parametrize("body", HARMLESS)
def test_defined_behaviour_is_no_error(body):
    run(body, np.zeros(65, np.uint32), threads=64)
    assert not driver.recover()


@pytest.mark.parametrize("body", INVALID + OUTSIDE_THE_SUBSET)
def test_a_load_error_names_the_line(body, tmp_path):
    with pytest.raises(DriverError, match="INVALID_PTX: line 8: "):
        load(HEADER + kernel_text(body))
    assert bool(assemble(HEADER + kernel_text(body), tmp_path)) == (body in INVALID)


def test_ptxas_accepts_the_kernels_of_these_tests(tmp_path):
    bodies = [storing(body) for body, _ in VALUES] + [fault[0] for fault in FAULTS]
    bodies += [*HARMLESS, HALVES, SUM, CAS_LOOP, TICKETS]
    assert (
        assemble(TABLE + "".join(kernel_text(body, f"k{i}") for i, body in enumerate(bodies)), tmp_path) == ""
    )
