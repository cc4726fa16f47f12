"""The processors that an export's loops can be shaped for, and how the C compiler's flags choose among them."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from gradkiln.backends.c.toolchain import find_toolchain
from gradkiln.compiler.target import Target
from gradkiln.compiler.tuning import TUNING, Tuning

TARGETS = {
    "avx512": Target(64, 32),
    "avx2": Target(32, 16),
    "sse": Target(16, 16),
    "neon": Target(16, 32),
    "wasm": Target(16, 16),
    "scalar": Target(8, 14),
}
_PACKED_ARENA = 1500


class Variant(NamedTuple):
    """One form of an export's kernels. It is built if the compiler defines one of the `macros`."""

    name: str
    macros: tuple[str, ...]
    when: str  # The same in words.
    narrower: str | None
    tuning: Tuning = TUNING

    @property
    def target(self) -> Target:
        return replace(TARGETS[self.name], tuning=self.tuning)


_SIXTEEN_BYTES = ("__SSE2__", "_M_X64", "__ARM_NEON", "_M_ARM64", "__wasm_simd128__", "__ALTIVEC__", "__loongarch_sx")
_VARIANTS = {
    variant.name: variant
    for variant in [
        Variant("avx512", ("__AVX512F__",), "with -march=x86-64-v4, or -march=native where there is AVX-512", "avx2"),
        Variant("avx2", ("__AVX__",), "with -march=x86-64-v3, or -march=native where there is AVX", "sse"),
        Variant("neon", ("__aarch64__", "_M_ARM64"), "for 64-bit Arm", "sse"),
        Variant("sse", _SIXTEEN_BYTES, "for a processor with 16-byte vectors, as x86-64 is with no flags", "scalar"),
        Variant("wasm", _SIXTEEN_BYTES, "with -msimd128, or for another processor with 16-byte vectors", "scalar"),
        Variant("scalar", (), "for any processor that is not named above", None),
    ]
}


def _host() -> Variant:
    toolchain = find_toolchain()
    own = TARGETS["sse"] if toolchain is None else toolchain.target(1)
    name = next(name for name, target in TARGETS.items() if replace(target, tuning=own.tuning) == own)
    return _VARIANTS[name]._replace(tuning=own.tuning)


def variants_of(target: str, separate_weights: bool) -> list[Variant]:
    """The target and all below it. Vectors wider than the compiler may use would run tens of times slower."""
    if target != "host" and target not in TARGETS:
        raise ValueError(f"export_c: got target={target!r}; choose one of {', '.join(['host', *TARGETS])}")
    variants = [_host() if target == "host" else _VARIANTS[target]]
    while narrower := variants[-1].narrower:
        variants.append(_VARIANTS[narrower])
    tuning = replace(variants[0].tuning, inputs_are_known=separate_weights, packed_arena=_PACKED_ARENA)
    tuning = replace(tuning, saves_memory=target == "scalar")
    return [variant._replace(tuning=tuning) for variant in variants]
