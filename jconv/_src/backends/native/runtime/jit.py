"""Turn IR into machine code, which lives as long as the process."""

from collections.abc import Iterable, Mapping
from functools import cache
from typing import Any

from jconv._src.backends.native import system
from jconv._src.backends.native.codegen import machine


class Compiler:
    """Not for two threads at once."""

    def __init__(self) -> None:
        import llvmlite.binding as llvm  # Not every platform has it.

        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        llvm.initialize_native_asmparser()
        self._llvm = llvm
        triple, cpu, features = machine.current()
        self._machine = llvm.Target.from_triple(triple).create_target_machine(
            cpu, ",".join(features), opt=2, jit=True
        )
        for name, address in system.symbol_addresses().items():
            llvm.add_symbol(name, address)
        self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), self._machine)

    def optimized(self, text: str) -> Any:
        llvm = self._llvm
        module = llvm.parse_assembly(text)
        module.triple, module.data_layout = self._machine.triple, str(self._machine.target_data)
        # The generators have already unrolled, vectorized and shared all that should be. LLVM's
        # standard pipeline would double the time to a first result.
        passes = llvm.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.add_simplify_cfg_pass()
        passes.add_instruction_combine_pass()
        passes.add_loop_rotate_pass()
        options = llvm.create_pipeline_tuning_options(speed_level=1)
        passes.run(module, llvm.create_pass_builder(self._machine, options))
        return module

    def assembly(self, text: str) -> str:
        return self._machine.emit_assembly(self.optimized(text))

    def compile(self, texts: Mapping[str, str]) -> list[int]:
        """The addresses of these functions. Later ones may call them by their names."""
        self._engine.add_module(self.optimized(_one_module(texts.values())))
        self._engine.finalize_object()
        return list(map(self._engine.get_function_address, texts))


def _one_module(texts: Iterable[str]) -> str:
    """Each call into LLVM may wait for the GIL, so many functions share those calls."""
    heads, bodies = zip(*(text.split("define ", 1) for text in texts), strict=True)
    declarations = dict.fromkeys(line for head in heads for line in head.splitlines())
    return "\ndefine ".join(["\n".join(declarations), *bodies])


@cache
def compiler() -> Compiler:
    return Compiler()
