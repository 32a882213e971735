"""Python loads this in every process on the null GPU. It takes out the compilers that run at a kernel's first use.

Those that need nvcc or a real driver always go. Triton goes unless NULL_GPU_COMPILES is 1: its kernels' arguments and
grids are then still checked, and their launches counted. Each change is made when its module is imported.
"""

import ctypes
import importlib.util
import os
import sys


class _Absent:
    """A compiled module, or one of its kernels."""

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return self

    def __getitem__(self, _):
        return self

    def __call__(self, *_, **__):
        return None


def _build_nothing(*_, **__):
    return _Absent()


class _CuteCompiler(_Absent):
    __call__ = _build_nothing


class _UncompiledKernel(_Absent):
    _launch = ctypes.CDLL(None).cuLaunchKernel

    def __init__(self, name, threads):
        self.name, self._threads = name, threads

    def run(self, x, y, z, *arguments):
        for argument in arguments:
            if getattr(argument, "is_cpu", False) and argument.numel() and not argument.is_pinned():
                raise ValueError(f"{self.name} was given a tensor in host memory")
        if x and y and z and self._launch(None, int(x), int(y), int(z), self._threads, 1, 1, 0):
            raise RuntimeError(f"no card can launch {self.name} with the grid {x} x {y} x {z}")


def _triton_jit(module):
    def skip_compiling(function, key, signature, device, constants, options, *_):
        kernel = function.device_caches[device][0][key] = _UncompiledKernel(function.__name__, 32 * options.num_warps)
        return kernel

    module.JITFunction._do_compile = skip_compiling


def _triton_autotuner(module):
    module.Autotuner._bench = lambda *_, **__: [1.0] * 3  # no launch takes any time, so the first setting wins


def _flashinfer(module):
    for kind in list(vars(module).values()):
        if isinstance(kind, type) and "build_and_load" in vars(kind):
            kind.build_and_load = _build_nothing


_CHANGES = {
    "triton.runtime.autotuner": _triton_autotuner,
    "flashinfer.jit.core": _flashinfer,
    "sglang.kernels.jit.utils.compile.loader": lambda module: setattr(module, "load_jit", _build_nothing),
    "cutlass.cute": lambda module: setattr(module, "compile", _CuteCompiler()),
    "flash_attn.cute.interface": lambda module: setattr(module, "to_cute_tensor", _Absent()),
}
if os.environ.get("NULL_GPU_COMPILES") != "1":
    _CHANGES["triton.runtime.jit"] = _triton_jit


class _ChangeOnImport:
    def __init__(self):
        self._searching = set()

    def find_spec(self, name, *_):
        if name not in _CHANGES or name in self._searching:
            return None
        self._searching.add(name)
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching.remove(name)
        if spec:
            load = spec.loader.exec_module

            def load_and_change(module):
                load(module)
                _CHANGES[name](module)

            spec.loader.exec_module = load_and_change
        return spec


sys.meta_path.insert(0, _ChangeOnImport())
