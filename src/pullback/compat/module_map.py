"""The contents of `jax.*`, beyond pullback's public modules of the same names.

Never list a name that JAX lacks: libraries probe for names to detect the JAX version.
A key is a module's name without `jax.`. A name needs one entry: aliases.txt gives its other paths.
"""

from pullback.compat.primitive_names import LAX_PRIMITIVES, LINALG_PRIMITIVES, OTHER_PRIMITIVES

MODULE_ALIASES = {
    "version": "compat.version",
    "interpreters.ad": "extend.ad",
    "interpreters.batching": "extend.batching",
    "interpreters.mlir": "extend.lowering",
    "experimental.compilation_cache.compilation_cache": "compat.compilation_cache",
    "extend.random": "compat.prng",
    "monitoring": "compat.monitoring",
    "jaxlib.version": "compat.version",
}
"""Maps a JAX module to the pullback module that implements it."""

REEXPORTS = {
    "": {
        "compat.jaxprs": "make_jaxpr",
        "compat.primitives.control_flow": "Inline",
        "configuration": "transfer_guard_device_to_device "
        "transfer_guard_device_to_host transfer_guard_host_to_device",
        "placement": "host_count=process_count host_id=process_index host_ids=process_indices",
        "sharding": "Shard",
    },
    "_src.xla_bridge": {"compat.backend": "_backends=fixed_backends"},
    "jaxlib": {"compat.version": "__version__"},
    "lib": {"compat.version": "__version__"},
    "numpy": {"numpy.array_api": "__array_api_version__ __array_namespace_info__"},
    "core": {
        "compat.types": "AbstractValue ShapedArray max_dim min_dim",
        "core.array": "pytype_aval_mappings=aval_handlers",
        "compat.atoms": "Atom",
        "compat.jaxprs": "eval_jaxpr",
        "compat.traces": "find_top_trace get_opaque_trace_state",
        "compat.user_traces": "Trace",
        "core.tracing": "Tracer",
    },
    "api_util": {
        "compat.api_util": "argnums_partial flatten_axes safe_map",
        "compat.linear_util": "debug_info flatten_fun flatten_fun_nokwargs",
        "core.array": "shaped_abstractify=get_aval",
    },
    "custom_derivatives": {"compat.linear_call": "linear_call"},
    "dlpack": {"compat.types": "is_supported_dtype", "numpy.creation": "from_dlpack"},
    "experimental.hijax": {"extend.ad": "instantiate_zeros"},
    "experimental.layout": {"compat.layout": "Format Layout"},
    "experimental.shard_map": {"compat.api_util": "shard_map=shard_map_positional"},
    "experimental.pjit": {"transforms.jit": "pjit=jit"},
    "extend.backend": {
        "compat.backend": "backends clear_backends get_backend get_default_device "
        "register_backend_cache",
    },
    "interpreters.ad": {
        "compat.rule_helpers": "add_jaxvals=add_tangents add_tangents defbilinear defjvp2 "
        "deflinear",
    },
    "interpreters.batching": {
        "compat.rule_helpers": "broadcast defbroadcasting",
        "transforms.vmappable": "register_vmappable unregister_vmappable",
    },
    "interpreters.xla": {
        "compat.rule_helpers": "apply_primitive",
        "compat.backend": "Backend=Client",
        "core.array": "canonicalize_dtype_handlers=conversion_handlers",
    },
    "jaxlib._jax": {"core.array": "ArrayImpl=Concrete", "transforms.jit": "PjitFunction=Jitted"},
    "stages": {"core.types": "ArgInfo=ShapeDtypeStruct"},
    "tree_util": {"compat.api_util": "default_registry"},
    "_src.api_util": {"compat.api_util": "infer_argnums_and_argnames"},
    "_src.array": {"core.array": "ArrayImpl=Concrete"},
    "_src.checkify": {"experimental.checkify": "user_checks"},
    "_src.distributed": {"compat.backend": "global_state"},
    "_src.util": {"compat.api_util": "safe_zip split_list unzip2 unzip3"},
    "extend.core": {
        "compat.jaxpr_utils": "DebugInfo Effects JaxprTypeError check_jaxpr gensym new_jaxpr_eqn",
        "compat.atoms": "DropVar Literal",
        "compat.jaxprs": "ClosedJaxpr=Jaxpr Effect Jaxpr JaxprEqn Var jaxpr_as_fun "
        "jaxprs_in_params no_effects subjaxprs",
        "compat.primitives.control_flow": "create_call_primitive eval_jaxpr_transpose "
        "register_call_primitive_rules",
        "compat.traces": "find_top_trace get_opaque_trace_state "
        "nonempty_axis_env_DO_NOT_USE=has_named_axes "
        "unsafe_am_i_under_a_jit_DO_NOT_USE=is_under_jit "
        "unsafe_am_i_under_a_vmap_DO_NOT_USE=is_under_vmap "
        "unsafe_get_axis_names_DO_NOT_USE=get_axis_names",
        "compat.user_traces": "TraceTag set_current_trace take_current_trace",
        "compat.values": "AbstractToken InconclusiveDimensionOperation Token array_types "
        "concrete_or_error primal_dtype_to_tangent_dtype valid_jaxtype",
    },
    "extend.core.primitives": {"compat.primitives": OTHER_PRIMITIVES},
    "extend.source_info_util": {
        "compat.jaxpr_utils": "summarize",
        "compat.jaxprs": "SourceInfo",
    },
    "lax": {"compat.primitives": LAX_PRIMITIVES, "compat.primitives.random": "rng_uniform"},
    "lax.linalg": {"compat.primitives": LINALG_PRIMITIVES},
    "_src.flattree": {"compat.flattree": "FlatTree nones pack"},
    "extend.linear_util": {
        "compat.linear_util": "Callable StoreException WrappedFun cache merge_linear_aux "
        "transformation transformation2 transformation_with_aux transformation_with_aux2 wrap_init",
    },
    "interpreters.partial_eval": {
        "compat.jaxprs": "dce_jaxpr",
        "compat.traces": "PartialVal trace_to_jaxpr_dynamic trace_to_jaxpr_nounits",
    },
    "_src.core": {"compat.types": "ShapedArray", "compat.traces": "trace_state_clean"},
    "_src.dispatch": {"transforms.callbacks": "wait_for_tokens=effects_barrier"},
    "_src.dtypes": {
        "core.dtypes": "DType ExtendedDType to_complex_dtype=to_complex "
        "to_inexact_dtype=to_inexact",
    },
    "_src.traceback_util": {
        "compat.traces": "include_frame",
        "transforms.scopes": "api_boundary=named_call",
    },
    "_src.tree_util": {"core.tree": "_registry=registry"},
}
"""For each JAX module, the names to re-export by source: `name` or `jax_name=pullback_name`."""

PLACEHOLDERS = {
    "": "CompilerEffortLevel execution_options",
    "experimental.hijax": "HiPrim() HiType aval_method() aval_property() register_hitype()",
    "experimental.hijax.control_flow_allowed_effects": "add_type()",
    "experimental.array_serialization.serialization": "GlobalAsyncCheckpointManager "
    "GlobalAsyncCheckpointManagerBase get_tensorstore_spec",
    "experimental.colocated_python": "colocated_cpu_devices colocated_python() "
    "colocated_python_class() func serialization",
    "experimental.xla_metadata": "fuse_limit must_fuse_call",
    "extend.backend": "backend_xla_version get_compile_options register_backend_factory",
    "extend.ifrt_programs": "ifrt_programs",
    "extend.lowering": "JaxIrContext LoweringRuleContext upstream_dialects",
    "ffi": "abstract_token ffi_call ffi_lowering pycapsule() register_ffi_target() "
    "register_ffi_type()",
    "interpreters.mlir": "LoweringRule ModuleContext aval_to_ir_type dtype_to_ir_type ir_constant",
    "_src.literals": "TypedComplex TypedFloat TypedInt TypedNdArray",
    "experimental.pallas.ops.tpu.splash_attention": "splash_attention_kernel splash_attention_mask",
    "extend.core.primitives": "get_p swap_p",
    "extend.source_info_util": "register_exclusion()",
    "lax": "BlockScaling StructuredSparsity dot_general_ext precv psend",
    "_src.checkify": "JaxException",
    "_src.compiler": "backend_compile_and_load",
    "_src.traceback_util": "register_exclusion()",
}
"""Names that exist only so that libraries can be imported. Using one raises an error.

Libraries call those marked `()` at import time, so the call succeeds and using its result raises.
"""
