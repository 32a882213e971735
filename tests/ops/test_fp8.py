"""The block-FP8 quantiser: against the format's definition, and its kernel against torch."""

import pytest
import torch

from harness.fp8 import block_codes, same_bytes
from harness.ops.compiler import compiling
from slimecp.ops import KernelCheck, fp8
from slimecp.ops.fp8 import dequantise, pack_exponents, quantise

KINDS = ("float32", "bfloat16", "power_of_two")


def awkward(dtype, height=384, width=256):
    """Blocks of zeros, of tiny values and of every binade, and values halfway between two codes."""
    matrix = torch.randn(height, width, generator=torch.Generator().manual_seed(0))
    matrix[:128, :128] = 0
    matrix[:128, 128:] *= 1e-20
    matrix[128:256] *= 2.0 ** torch.arange(-20, 12).repeat(4)[:, None]
    grid = torch.arange(127, dtype=torch.uint8).view(fp8.CODES).float()
    matrix[256, :126], matrix[257, 0] = (grid[1:] + grid[:-1]) / 2, -448
    return matrix.to(dtype)


@pytest.mark.parametrize("size", [(384, 256), (300, 200)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("kind", KINDS)
def test_the_kernel_equals_torch_bit_for_bit(kind, dtype, size):
    matrix = awkward(dtype, *size)
    ours, theirs = quantise(matrix, kind, "triton"), quantise(matrix, kind, "torch")
    assert all(map(same_bytes, ours, theirs))
    values = dequantise(*ours, torch.empty(size))
    assert values.isfinite().all() and not values[:128, :128].any()


@pytest.mark.parametrize("kind", KINDS[:2])
def test_it_is_the_formats_definition_in_bands_too(kind, monkeypatch):
    monkeypatch.setattr(fp8, "_BAND", 1)
    matrix = awkward(torch.bfloat16, 300, 200)
    (codes, scales), (expected, expected_scales) = quantise(matrix, kind), block_codes(matrix, getattr(torch, kind))
    assert same_bytes(codes, expected) and torch.equal(scales, expected_scales.float())
    wide = scales.repeat_interleave(128, 0).repeat_interleave(128, 1)[:300, :200]
    assert torch.equal(dequantise(codes, scales, torch.empty(300, 200)), codes.float() * wide)


def test_powers_of_two_are_the_least_that_hold_the_block():
    matrix = awkward(torch.float32)
    largest = matrix.view(3, 128, 2, 128).abs().amax((1, 3)).clamp(min=1e-4).double()
    assert torch.equal(quantise(matrix, "power_of_two")[1].double(), (largest / 448).log2().ceil().exp2())


@pytest.mark.parametrize("ranks", [1, 2, 4])
def test_each_engine_ranks_columns_hold_its_own_exponents(ranks):
    exponents = torch.randint(100, 140, (3, 2, 12))
    packed = pack_exponents((exponents - 127.0).exp2(), ranks)
    assert packed.dtype == torch.int32 and packed.is_contiguous()
    for own, share in zip(packed.chunk(ranks, -1), exponents.chunk(ranks, -1), strict=True):
        assert own.shape == (3, 256, -(-share.shape[-1] // 4))
        for block in range(share.shape[-1]):
            found = own[..., block // 4] >> 8 * (block % 4) & 0xFF
            assert torch.equal(found, share[..., block].repeat_interleave(128, -1).int())


@pytest.mark.parametrize("card", [90, 100])
def test_one_binary_serves_every_size_and_converts_in_hardware(card):
    with compiling(card) as launches:
        for size in (4352, 5120), (128, 17408):
            quantise(torch.empty(size, dtype=torch.bfloat16, device="meta"), "bfloat16", "triton")
    (only,) = {each.binary.hash: each for each in launches}.values()
    ptx = only.binary.asm["ptx"]
    assert "cvt.rn.satfinite.e4m3x2.f32" in ptx and "div.rn.f32" in ptx and "ld.global.v4" in ptx
    assert only.stack_bytes == 0


def test_the_start_up_check_notices_a_single_wrong_code(monkeypatch):
    from slimecp.ops.kernels import fp8 as kernels

    check, right = KernelCheck("triton", torch.float32, "cpu"), kernels.quantise_blocks
    check.compare_quantiser("float32")

    def wrong(matrix, codes, *rest):
        right(matrix, codes, *rest)
        codes.view(torch.uint8)[200, 3] ^= 1

    monkeypatch.setattr(kernels, "quantise_blocks", wrong)
    with pytest.raises(RuntimeError, match=r"FP8 quantiser.*the codes by"):
        check.compare_quantiser("float32")
