import subprocess
import sys

ON_A_GPU = """
import sys, torch
torch.cuda.is_available = lambda: True
torch.cuda.get_device_name = lambda *_: "NVIDIA H100"
torch.cuda.get_device_capability = lambda *_: (9, 0)
torch.compile = lambda function=None, **_: function or torch.compile  # its import alone takes seconds
import slimecp.trainer
from megatron.core.transformer.moe import fused_a2a
assert not fused_a2a.HAVE_DEEP_EP
assert not any(sys.modules.get(name) for name in ("deep_ep", "flashinfer", "flash_attn", "fla"))
assert "flash_attn" not in sys.modules and "fla" not in sys.modules, "our own kernels could not import them"
assert torch.cuda.current_device.__module__ == "torch.cuda", "the CPU's stand-ins are active"
"""


def test_a_gpu_rank_imports_none_of_megatrons_optional_packages(tmp_path):
    (tmp_path / "deep_ep.py").write_text("assert False")  # as DeepEP does without a CUDA toolkit
    subprocess.run([sys.executable, "-c", ON_A_GPU], cwd=tmp_path, check=True)
