"""Estimate each GEMM inner loop's cycles with llvm-mca, against the limit of the CPU's integer multipliers.

    python3 tools/loop_cycles.py target/release/widelane [--types Q4_K,Q6_K] [--show avx2:Q4_K]

Takes an x86-64 or an AArch64 binary, and needs llvm-objdump and llvm-mca (Debian's llvm-22). The figures come from a
cycle model, not from hardware. A loop's limit is the time that the same model gives its multiplies alone.
"""

import argparse
import re
import subprocess
from typing import NamedTuple

TARGETS = {  # kernel family: triple, multiply instructions, CPU models
    "avx2": ("x86_64", "vpmaddubsw", ["znver3", "skylake"]),
    "avxvnni": ("x86_64", "vpdpbusd", ["alderlake"]),
    "avx512": ("x86_64", "vpmaddubsw", ["skylake-avx512"]),
    "avx512vnni": ("x86_64", "vpdpbusd", ["sapphirerapids", "znver4"]),
    "neon": ("aarch64", "smlal2?|smull2?", ["cortex-a53"]),
    "dotprod": ("aarch64", "sdot", ["neoverse-n1", "neoverse-v2"]),
    "i8mm": ("aarch64", "smmla", ["neoverse-v2"]),
}
GEMM_SYMBOL = re.compile(rf"\s(_\S*?\d({'|'.join(TARGETS)})7KERNELS4GEMM\d(\w+?)17h\S+)$", re.M)
BRANCH = re.compile(r"^(j\w+|b|b\.\w+|cbn?z|tbn?z)\s.*?0x([0-9a-f]+) <")
SPILL = re.compile(r"[yz]mm.*\(%rsp\)|\(%rsp\).*[yz]mm|^(ld|st)\w*\s+q\d+.*\[(sp|x29)")
UNPACK = re.compile(r"^(vpand|vpsrl|vpshufb|(and|ushr|tbl)\s+v)")
ITERATIONS = 50


class Instruction(NamedTuple):
    address: int
    text: str


def gemm_kernels(objdump: str, binary: str) -> dict[tuple[str, str], list[Instruction]]:
    table = subprocess.check_output([objdump, "--syms", binary], text=True)
    kernels = {}
    for symbol, family, kind in GEMM_SYMBOL.findall(table):
        listing = subprocess.check_output(
            [
                objdump,
                "--no-show-raw-insn",
                "--mattr=+all" if TARGETS[family][0] == "aarch64" else "-d",
                f"--disassemble-symbols={symbol}",
                binary,
            ],
            text=True,
        )
        lines = re.findall(r"^\s*([0-9a-f]+):\s+(.*?)\s*(?:(?:# |// ).*)?$", listing, re.M)
        kernels[family, kind] = [Instruction(int(address, 16), text) for address, text in lines]
    return kernels


def inner_loop(code: list[Instruction], multiply: re.Pattern[str]) -> list[str]:
    """The body of the widest staged tile: of the runs of code between branches, that with most multiplies.

    Runs that unpack weights are the tiles for small batches, and do not count. Of equals it takes the shortest.
    """
    runs: list[list[str]] = [[]]
    targets = {int(branch[2], 16) for branch in (BRANCH.match(text) for _, text in code) if branch}
    for address, text in code:
        if address in targets:
            runs.append([])
        if BRANCH.match(text):
            runs.append([])
        elif not text.startswith(("nop", "data16")):
            runs[-1].append(re.sub(r"\s+<.*", "", text))
    staged = [run for run in runs if not any(map(UNPACK.match, run))]
    return max(staged, key=lambda run: (sum(bool(multiply.search(text)) for text in run), -len(run)))


def model(mca: str, triple: str, cpu: str, body: list[str], field: str) -> float:
    command = [
        mca,
        f"-mtriple={triple}",
        f"-mcpu={cpu}",
        f"-iterations={ITERATIONS}",
        "-all-views=false",
        "-summary-view",
    ]
    report = subprocess.run(command, input="\n".join(body), text=True, capture_output=True, check=True).stdout
    return float(re.findall(rf"{field}:\s+([\d.]+)", report)[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("binary")
    parser.add_argument("--types", default="", help="comma-separated; all by default")
    parser.add_argument("--show", metavar="FAMILY:TYPE", help="print that loop")
    parser.add_argument("--llvm-suffix", default="-22")
    args = parser.parse_args()
    mca, kernels = f"llvm-mca{args.llvm_suffix}", gemm_kernels(f"llvm-objdump{args.llvm_suffix}", args.binary)
    if not kernels:
        parser.error("the binary has no GEMM symbols; is it stripped?")
    print("kernel      type     model           instructions  multiplies  spills  cycles   limit  share")
    for (family, kind), code in sorted(kernels.items()):
        triple, mnemonics, cpus = TARGETS[family]
        multiply = re.compile(rf"\b({mnemonics})\b")
        body = inner_loop(code, multiply)
        if args.show == f"{family}:{kind}":
            print("\n".join(body))
        if args.types and kind not in args.types.split(","):
            continue
        multiplies = [text for text in body if multiply.search(text)]
        spills = sum(bool(SPILL.search(text)) for text in body)
        for cpu in cpus:
            cycles = model(mca, triple, cpu, body, "Total Cycles") / ITERATIONS
            limit = model(mca, triple, cpu, multiplies, "Block RThroughput")
            counts = f"{len(body):12} {len(multiplies):11} {spills:7}"
            print(f"{family:11} {kind:8} {cpu:15} {counts} {cycles:7.1f} {limit:7.1f} {limit / cycles:6.0%}")


if __name__ == "__main__":
    main()
