"""How code that creates no arrays is compiled: with only the work that it needs. This rests on Numba's internals."""

import inspect
from typing import Any

from llvmlite import binding
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler
from numba.core.typed_passes import IRLegalization, NopythonRewrites
from numba.core.untyped_passes import InlineClosureLikes

_ENVIRONMENT = "NumbaEnv"
#: They release references, fuse array expressions and inline nested functions.
_NEEDLESS_PASSES = IRLegalization, NopythonRewrites, InlineClosureLikes

_inlined: dict[tuple[Any, ...], Any] = {}


class InplaceCompiler(Compiler):  # type: ignore[misc]
    def define_pipelines(self) -> Any:
        [pipeline] = super().define_pipelines()
        function = self.state.func_id.func
        # A user's code may use any of Numba's features.
        if function.__module__.startswith("mrc.") and not any(map(inspect.iscode, function.__code__.co_consts)):
            pipeline.passes = [entry for entry in pipeline.passes if entry[0] not in _NEEDLESS_PASSES]
            pipeline.finalize()
        return [pipeline]


class _InlinedLibrary(JITCodeLibrary):  # type: ignore[misc]
    """Numba would optimise each helper with all that it calls and turn it into machine code, which nothing runs."""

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


class _InlinedCompiler(InplaceCompiler):
    def compile_extra(self, function: Any) -> Any:
        """Numba would compile a helper again for each caller with other options, such as a kernel and a helper."""
        key = function, self.state.args, self.state.flags.boundscheck
        if key not in _inlined:
            self.state.library = _InlinedLibrary(self.state.targetctx.codegen(), "inlined")
            _inlined[key] = super().compile_extra(function)
        return _inlined[key]._replace(metadata={})


#: Helpers and methods cannot allocate. In return Numba counts no references in them, which would otherwise cost more
#: than a policy's own work.
INLINED: dict[str, Any] = {
    "_nrt": False,
    "forceinline": True,
    "error_model": "numpy",
    "no_cfunc_wrapper": True,
    "pipeline_class": _InlinedCompiler,
}
