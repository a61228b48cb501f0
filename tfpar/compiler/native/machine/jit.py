"""Compiles functions with LLVM and loads them into this process, for good. Object files are kept on disk."""

import contextlib
import ctypes
import functools
import hashlib
import importlib.util
import platform
import sys
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import tensorflow as tf

from tfpar._digests import hashed
from tfpar._version import __version__
from tfpar.compiler.native.machine.assembly import NAME, Code

if TYPE_CHECKING:  # LLVM is loaded only by a job that is long enough to use it
    import llvmlite.binding as llvm

_addresses: dict[str, int] = {}
_lock = threading.Lock()


@functools.cache
def lanes() -> int:
    """The floats in one of this processor's vectors; 0 if there are no kernels for it."""
    if sys.platform != "linux" or platform.machine() != "x86_64" or not importlib.util.find_spec("llvmlite"):
        return 0
    return 16 if {"avx512f", "avx512vl", "avx512bw"} <= _flags() else 8 if {"avx2", "fma"} <= _flags() else 0


def multiplies_pairs() -> bool:
    """Whether one instruction takes two bfloat16s in each of 16 lanes."""
    return "avx512_bf16" in _flags()


@functools.cache
def _flags() -> set[str]:
    return set(Path("/proc/cpuinfo").read_text().split())


def name_of(function: Code) -> str:
    """By which functions that are loaded after it can call it."""
    return f"tfpar_{hashed(function.text)}"


def load(functions: Sequence[Code], folder: Path | None) -> list[int]:
    """The address of each function."""
    texts = [each.text for each in functions]
    names = list(map(name_of, functions))
    with _lock:
        missing = {name: text for name, text in zip(names, texts, strict=True) if name not in _addresses}
        if missing:
            symbols = {name: count for each in functions for name, count in each.symbols.items()}
            lines = [f"declare i64 @{name}({', '.join(['i64'] * count)})" for name, count in symbols.items()]
            lines += [text.replace(NAME, f"@{name}", 1) for name, text in missing.items()]
            lines.append('attributes #0 = { nounwind "min-legal-vector-width"="512" "prefer-vector-width"="512" }')
            _link(_object_code("\n".join(lines), folder), list(symbols))
            _addresses.update({name: _engine().get_function_address(name) for name in missing})
    return [_addresses[name] for name in names]


@functools.cache
def libraries() -> list[ctypes.CDLL]:
    """Those whose functions a kernel may call."""
    names = Path(tf.sysconfig.get_lib(), "libtensorflow_framework.so.2"), "libm.so.6"
    return [*(ctypes.CDLL(str(name)) for name in names), ctypes.CDLL(None)]


def address_of(symbol: str) -> int:
    function = getattr(next((each for each in libraries() if hasattr(each, symbol)), libraries()[0]), symbol)
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def _link(object_code: bytes, symbols: list[str]) -> None:
    import llvmlite.binding as llvm

    for name in symbols:
        llvm.add_symbol(name, _addresses.get(name) or address_of(name))
    _engine().add_object_file(llvm.ObjectFileRef.from_data(object_code))
    _engine().finalize_object()


def _object_code(text: str, folder: Path | None) -> bytes:
    """A file starts with the hash of its code, so a torn one is compiled again."""
    import llvmlite.binding as llvm

    path = folder and folder / hashed((text, llvm.llvm_version_info, _processor(), __version__))
    with contextlib.suppress(OSError):
        stored = path.read_bytes() if path else b""
        if stored[:32] == hashlib.sha256(stored[32:]).digest():
            return stored[32:]
    machine, module = _machine(), llvm.parse_assembly(text)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    options = llvm.create_pipeline_tuning_options(speed_level=1)
    options.loop_unrolling = options.loop_vectorization = options.slp_vectorization = False
    builder = llvm.create_pass_builder(machine, options)
    builder.getModulePassManager().run(module, builder)
    code: bytes = machine.emit_object(module)
    if path:
        with contextlib.suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(hashlib.sha256(code).digest() + code)
    return code


def _processor() -> tuple[str, str]:
    import llvmlite.binding as llvm

    return llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()


def _machine() -> "llvm.TargetMachine":
    import llvmlite.binding as llvm

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    target = llvm.Target.from_default_triple()  # code and constants may be loaded over 2 GB apart
    return target.create_target_machine(*_processor(), opt=2, reloc="static", codemodel="large")


@functools.cache
def _engine() -> "llvm.ExecutionEngine":
    import llvmlite.binding as llvm

    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _machine())
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(engine))  # threads still run its code while Python shuts down
    return engine
