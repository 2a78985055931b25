"""Compile the loop IR to an object file with LLVM's code generator.

This calls llvmlite's C functions directly. Its wrappers take a global lock, which LLVM does not
need between threads that have a context and a machine each. They also release the GIL for each of
twenty short calls, and a background thread then waits a whole switch interval to get it back.
"""

import ctypes
import functools
from collections import defaultdict
from contextlib import ExitStack, nullcontext
from typing import Any

from pullback.core.locks import llvm_lock
from pullback.loops.host import get_host_target
from pullback.loops.ir import Module
from pullback.loops.llvm_binding import using_llvm
from pullback.loops.llvm_emitter import emit_llvm_text
from pullback.loops.target import Target

_LONG_RUNNING_FUNCTIONS = "ParseAssembly", "RunNewModulePassManager", "TargetMachineEmitToMemory"
"""The C functions that release the GIL."""
_idle_machines = defaultdict[tuple[Target, bool], list[Any]](list)


def compile_object(
    module: Module | str, target: Target, concurrent: bool = False, optimize: bool = True
) -> bytes:
    """Return the relocatable object code of `module`, or of its LLVM text. Imports are by symbol.

    With `concurrent`, several threads can compile at once while one holds `locks.compile_lock`.
    Without `optimize`, it takes a third of the time, and values are not kept in registers for long.
    """
    with nullcontext() if concurrent else llvm_lock:
        return _generate_code(module, target, is_object=True, optimize=optimize)


def compile_assembly(module: Module | str, target: Target) -> str:
    with llvm_lock:
        return _generate_code(module, target, is_object=False).decode()


def acquire_target_machine(llvm: Any, target: Target, optimize: bool = True) -> Any:
    """Return a target machine for the caller's exclusive use."""
    if _idle_machines[target, optimize]:
        return _idle_machines[target, optimize].pop()
    if target.triple == get_host_target().triple:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
    else:
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
    # At level 0, Arm would switch to GlobalISel, which supports fewer vector types.
    level = int(optimize or not target.is_x86)
    return llvm.Target.from_triple(target.triple).create_target_machine(
        target.cpu, target.features, opt=level, reloc="pic", codemodel="small"
    )


@functools.cache
def _get_c_function(name: str, parameter_count: int) -> Any:
    """Return the C function `name` of llvmlite. Each parameter and the result is one word."""
    with using_llvm() as llvm:
        address = ctypes.cast(getattr(llvm.ffi.lib, f"LLVMPY_{name}")._cfn, ctypes.c_void_p).value
    make_prototype = ctypes.CFUNCTYPE if name in _LONG_RUNNING_FUNCTIONS else ctypes.PYFUNCTYPE
    return make_prototype(ctypes.c_void_p, *[ctypes.c_void_p] * parameter_count)(address or 0)


def _call_c_function(name: str, *args: Any) -> Any:
    return _get_c_function(name, len(args))(*args)


def _call_checked(name: str, *args: Any) -> Any:
    """Call a C function whose last parameter receives an error message, and raise that message."""
    message = ctypes.c_char_p()
    result = _call_c_function(name, *args, ctypes.byref(message))
    text = message.value
    if text is not None:
        _call_c_function("DisposeString", message)
    if text:
        raise RuntimeError(f"LLVM's {name} failed: {text.decode(errors='replace')}")
    return result


def _generate_code(
    module: Module | str, target: Target, is_object: bool, optimize: bool = True
) -> bytes:
    text = module if isinstance(module, str) else emit_llvm_text(module, target)
    with ExitStack() as stack:

        def dispose_on_exit(handle: int, destructor_name: str) -> int:
            stack.callback(_call_c_function, destructor_name, handle)
            return handle

        with using_llvm() as llvm:
            machine = acquire_target_machine(llvm, target, optimize)
        stack.callback(_idle_machines[target, optimize].append, machine)
        # A context never frees its types and constants, and a pass builder leaks on each run, so
        # each module gets new ones.
        context = dispose_on_exit(_call_c_function("ContextCreate"), "ContextDispose")
        parsed = dispose_on_exit(
            _call_checked("ParseAssembly", context, text.encode()), "DisposeModule"
        )
        _call_checked("VerifyModule", parsed)
        options = dispose_on_exit(
            _call_c_function("CreatePipelineTuningOptions"), "DisposePipelineTuningOptions"
        )
        builder = dispose_on_exit(
            _call_c_function("CreatePassBuilder", machine._ptr, options), "DisposePassBuilder"
        )
        passes = dispose_on_exit(
            _call_c_function("CreateNewModulePassManager"), "DisposeNewModulePassManger"
        )
        # SROA is the only middle-end pass needed: it promotes variables and small arrays to
        # registers.
        _call_c_function("module_AddSROAPass", passes)
        _call_c_function("RunNewModulePassManager", passes, parsed, builder)
        code = dispose_on_exit(
            _call_checked("TargetMachineEmitToMemory", machine._ptr, parsed, int(is_object)),
            "DisposeMemoryBuffer",
        )
        start, size = (_call_c_function(name, code) for name in ("GetBufferStart", "GetBufferSize"))
        return ctypes.string_at(start, size)
