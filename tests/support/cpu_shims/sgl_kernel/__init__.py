"""Takes the place of SGLang's compiled kernels, which PyPI has for CUDA only. Any can be imported, and none called."""

import importlib.machinery
import sys


class _Kernel(type):
    def __getattr__(cls, name):
        return __getattr__(name)

    def __call__(cls, *_, **__):
        raise NotImplementedError(f"sgl_kernel's {cls.__name__} was called")


def __getattr__(name):
    if name.startswith("__"):
        raise AttributeError(name)
    return _Kernel(name, (), {})


class _SubmoduleFinder:
    def find_spec(self, name, *_):
        is_ours = name.startswith(f"{__name__}.")
        return importlib.machinery.ModuleSpec(name, self, is_package=True) if is_ours else None

    def create_module(self, spec):
        return None

    def exec_module(self, module):
        module.__getattr__ = __getattr__


sys.meta_path.append(_SubmoduleFinder())
