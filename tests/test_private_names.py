"""Every private name of a dependency that the package reaches, so that an upgrade fails here and not in a job."""

import ast
import functools
import pkgutil
import re
from importlib.util import find_spec
from pathlib import Path

import pytest

import slimecp

# The module or object that has them -> names. A private module on the way counts as listed.
PRIVATE_NAMES = {
    "argparse": ["_option_string_actions"],
    "flash_attn.cute.interface": ["_flash_attn_bwd"],
    "latex2sympy2_extended.latex2sympy2": ["_Latex2Sympy"],
    "megatron.core.tensor_parallel.random": ["_set_cuda_rng_state"],
    "ray._private.node": ["Node"],
    "ray._private.parameter": ["RayParams", "_system_config"],
    "ray._private.ray_constants": [],
    "ray._private.utils": ["write_ray_address"],
    "sglang.srt.entrypoints.http_server": ["_freeze_gc_after_server_warmup"],
    "sglang.srt.layers.attention.torch_native_backend": ["_run_sdpa_forward_decode", "_run_sdpa_forward_extend"],
    "sglang.srt.managers.scheduler": ["_record_scheduler_state_for_paused_engine"],
    "sglang.srt.managers.scheduler_components.batch_result_processor": ["_maybe_collect_routed_experts"],
    "sglang.srt.mem_cache.memory_pool": ["_init_kv_copy_and_warmup"],
    "sglang.srt.speculative.eagle_utils": ["_verify_uses_greedy"],
    "sys": ["_current_frames"],
    "torch": ["_foreach_norm"],
    "torch._C": ["_accelerator_setAllocatorSettings"],
    "torch._guards": ["detect_fake_mode"],
    "torch._subclasses.fake_tensor": ["FakeTensor"],
    "torch.distributed.checkpoint.utils": ["_create_file_view"],
    "torch.ops.aten": [
        "_flash_attention_backward",
        "_flash_attention_forward",
        "_scaled_dot_product_efficient_attention",
        "_scaled_dot_product_efficient_attention_backward",
        "_scaled_dot_product_flash_attention_for_cpu",
        "_scaled_dot_product_flash_attention_for_cpu_backward",
    ],
    "torch.serialization": ["_checkpoint_offset"],
    "torch.storage": ["_load_from_bytes", "_release_ipc_counter_cuda"],
    "triton.runtime.interpreter": ["_patch_lang"],
}
COMPILED = {"sys", "torch", "torch._C", "torch.ops.aten"}  # these have no source to read
NOT_INSTALLED = {"_flash_attn_varlen_backward", "_flash_attn_backward"}  # FlashAttention 2 and 3, checked at start-up
NAMED_TUPLE = {"_asdict", "_fields", "_make", "_replace"}  # public, despite their looks
BY_STRING = {"getattr", "setattr", "hasattr", "delattr", "object", "patch"}


def is_private(name):
    return name.startswith("_") and name != "_" and not name.endswith("__")


def reached_names(sources):
    """Private names that `sources` use but do not define, set on others' objects, or override."""
    defined, used, foreign, methods = set(), set(), set(), set()
    for node in (node for source in sources for node in ast.walk(ast.parse(source))):
        match node:
            case ast.Attribute(value=ast.Name(id="self" | "cls"), attr=name, ctx=ast.Store()):
                defined.add(name)
            case ast.Name(id=name, ctx=ast.Store()) | ast.FunctionDef(name=name) | ast.AsyncFunctionDef(name=name):
                defined.add(name)
            case ast.ClassDef(name=name, bases=bases, body=body):
                defined.add(name)
                methods.update(each.name for each in body if bases and isinstance(each, ast.FunctionDef))
            case ast.Attribute(attr=name) | ast.keyword(arg=str(name)):
                used.add(name)
            case ast.Import(names=names):
                foreign.update(part for alias in names for part in alias.name.split("."))
            case ast.ImportFrom(module=str(module), names=names) if not module.startswith("slimecp"):
                foreign.update(module.split("."), (alias.name for alias in names))
            case ast.Call(func=ast.Name(id=name) | ast.Attribute(attr=name), args=args) if name in BY_STRING:
                texts = (each.value for each in args[:2] if isinstance(each, ast.Constant))
                foreign.update(part for text in texts for part in str(text).split("."))
    # A method of a subclass that we never call is there for the base class to call.
    return set(filter(is_private, foreign | (used - defined) | (methods - used))) - NAMED_TUPLE


@functools.cache
def source_of(module):
    """Read, not imported: SGLang's modules take many seconds, and some need a GPU."""
    package, *rest = module.split(".")
    spec = find_spec(package)
    roots = [Path(folder).joinpath(*rest) for folder in spec.submodule_search_locations or []]
    paths = [path for root in roots for path in (root.with_suffix(".py"), root / "__init__.py")] or [Path(spec.origin)]
    found = [path for path in paths if path.is_file()]
    assert found, f"{module} is gone"
    return found[0].read_text()


@pytest.mark.parametrize("owner", PRIVATE_NAMES)
def test_the_installed_dependency_has_them(owner):
    if owner in COMPILED:
        missing = [name for name in PRIVATE_NAMES[owner] if not hasattr(pkgutil.resolve_name(owner), name)]
    else:
        words = set(re.findall(r"\w+", source_of(owner)))
        missing = [name for name in PRIVATE_NAMES[owner] if name not in words]
    assert not missing


def test_the_list_is_exactly_what_the_package_reaches():
    sources = [path.read_text() for path in Path(slimecp.__file__).parent.rglob("*.py")]
    listed = {word for owner, names in PRIVATE_NAMES.items() for word in (*owner.split("."), *names)}
    assert reached_names(sources) == set(filter(is_private, listed)) | NOT_INSTALLED


def test_every_way_of_reaching_one_is_found():
    source = """
import a._module
from a._package import _function
class Ours(a.Base):
    def _overridden(self): self._helper(self._inherited, _option=1)
    def _helper(self): self._own = a._read; a._replaced = self._own
getattr(a, "_by_string"), mock.patch("a._patched")
"""
    expected = "_module _package _function _overridden _inherited _option _read _replaced _by_string _patched"
    assert reached_names([source]) == set(expected.split())
