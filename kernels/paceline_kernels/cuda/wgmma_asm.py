"""Write wgmma's inline PTX for wgmma.cuh. It names every sum, so each width needs a statement of its own."""

from itertools import product

TYPES_BY_MANTISSA_BITS = {7: "bf16", 10: "f16", 3: "e4m3"}


def _registers(first: int, count: int) -> str:
    return "{" + ", ".join(f"%{first + i}" for i in range(count)) + "}"


def _statement(n: int, element: str, from_registers: bool) -> str:
    """The operands are the sums, `left`, `right`, whether to accumulate, and whether to transpose `right`."""
    num_sums = n // 2
    left = _registers(num_sums, 4) if from_registers else f"%{num_sums}"
    right = num_sums + (4 if from_registers else 1)
    k, transposes = 32, ""
    if element != "e4m3":
        k, transposes = 16, f"{'' if from_registers else ', 0'}, %{right + 2}"
    instruction = (
        f"{{ .reg .pred add; setp.ne.b32 add, %{right + 1}, 0; "
        f"wgmma.mma_async.sync.aligned.m64n{n}k{k}.f32.{element}.{element} "
        f"{_registers(0, num_sums)}, {left}, %{right}, add, 1, 1{transposes}; }}"
    )
    sums = ", ".join(f'"+f"(sums[{i}])' for i in range(num_sums))
    return f'asm volatile("{instruction}" : {sums} : __VA_ARGS__);'


def wgmma_macros() -> str:
    lines = []
    for name, from_registers in (("WGMMA_FROM_SHARED", False), ("WGMMA_FROM_REGISTERS", True)):
        cases = (
            f"if constexpr (N == {n} && T::MANTISSA_BITS == {bits}) {_statement(n, element, from_registers)}"
            for n, (bits, element) in product(range(8, 257, 8), TYPES_BY_MANTISSA_BITS.items())
        )
        lines.append(f"#define {name}(...) {' '.join(cases)}\n")
    return "".join(lines)
