from slimecp.generation.groups.judge import DynamicFilterOutput
from slimecp.plugins.library.sampling import MetricGatherer, call_dynamic_filter, should_drop_dynamic_filter_output

__all__ = ["DynamicFilterOutput", "MetricGatherer", "call_dynamic_filter", "should_drop_dynamic_filter_output"]
