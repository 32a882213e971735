from slimecp.plugins.library.tracing import build_sglang_meta_trace_attrs, trace_event, trace_function, trace_span

__all__ = ["build_sglang_meta_trace_attrs", "trace_event", "trace_function", "trace_span"]
