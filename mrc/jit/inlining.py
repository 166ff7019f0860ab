"""How helpers and methods are compiled: once each, and only as far as a kernel needs to inline them."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, TypeVar, cast

from llvmlite import binding
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler
from numba.extending import register_jitable

Function = TypeVar("Function", bound=Callable[..., Any])

_ENVIRONMENT = "NumbaEnv"
#: Numba's passes for closures, `with`, array expressions and literal unrolling, which mrc's own helpers do not use.
_IDLE_PASSES = {
    *("with_lifting", "inline_closure_likes", "make_function_op_code_to_jit_function", "inline_inlinables"),
    *("find_literally", "literal_unroll", "LiteralPropagation", "nopython_rewrites", "dump_parfor_diagnostics"),
}

_compiled: dict[tuple[Any, ...], Any] = {}


class _InlinedLibrary(JITCodeLibrary):  # type: ignore[misc]
    """Numba would optimise each helper and turn it into machine code, which nothing runs: a sixth of a compile."""

    _final_module: Any

    def _optimize_functions(self, module: Any) -> None:
        """Numba would set up its passes for each declaration too."""
        defined = [function for function in module.functions if not function.is_declaration]
        module.data_layout = self._codegen._data_layout
        super()._optimize_functions(SimpleNamespace(functions=defined))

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

    def compile_extra(self, function: Any) -> Any:
        """Numba would compile it again for each caller whose options differ."""
        key = function, self.state.args, bool(self.state.flags.boundscheck)
        if key not in _compiled:
            _compiled[key] = super().compile_extra(function)
        # Each caller notes its own timings there.
        return _compiled[key]._replace(metadata={})

    def define_pipelines(self) -> Any:
        (pipeline,) = super().define_pipelines()
        if self.state.func_id.modname.startswith("mrc."):
            pipeline.passes = [(each, text) for each, text in pipeline.passes if each._name not in _IDLE_PASSES]
        return [pipeline]


#: Helpers and methods cannot allocate. In return Numba counts no references in them, which would otherwise cost more
#: than a policy's own work.
_INLINED: dict[str, Any] = {
    "_nrt": False,
    "forceinline": True,
    "error_model": "numpy",
    "no_cfunc_wrapper": True,
    "pipeline_class": _InlinedCompiler,
}


def inlining_options(function: Callable[..., Any]) -> dict[str, Any]:
    """A wrong index in a user's code should be an error, not a crash."""
    return _INLINED if (function.__module__ or "").startswith("mrc.") else _INLINED | {"boundscheck": True}


def helper(function: Function) -> Function:
    """Let compiled code call `function`, which is inlined there and may not create arrays."""
    # The mark enters a kernel's key, so that a kernel on disk cannot hide a missing decorator.
    vars(function)["is_helper"] = True
    return cast(Function, register_jitable(**inlining_options(function))(function))
