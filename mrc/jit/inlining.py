"""How helpers and methods are compiled: only as far as a kernel needs to inline them."""

from typing import Any

from llvmlite import binding
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler

_ENVIRONMENT = "NumbaEnv"


class _InlinedLibrary(JITCodeLibrary):  # type: ignore[misc]
    """Numba would optimise each helper and turn it into machine code, which nothing runs: a sixth of a compile."""

    _final_module: Any

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        """Load only the variables in which Numba keeps each function's environment."""
        code = self._final_module
        names = [variable.name for variable in code.global_variables if _ENVIRONMENT in variable.name]
        self._final_module = binding.parse_assembly("\n".join(f'@"{name}" = common global i8* null' for name in names))
        self._final_module.triple, self._final_module.data_layout = code.triple, code.data_layout
        self._loaded_module = self._final_module
        super()._finalize_final_module()
        self._final_module = code


class _InlinedCompiler(Compiler):  # type: ignore[misc]
    def __init__(self, typing_context: Any, target_context: Any, library: Any, *others: Any) -> None:
        super().__init__(typing_context, target_context, _InlinedLibrary(target_context.codegen(), "inlined"), *others)


#: Helpers and methods cannot allocate. In return Numba counts no references in them, which would otherwise cost more
#: than a policy's own work.
INLINED: dict[str, Any] = {
    "_nrt": False,
    "forceinline": True,
    "error_model": "numpy",
    "no_cfunc_wrapper": True,
    "pipeline_class": _InlinedCompiler,
}
