"""Numbers on which the delta rule's kernels and its torch path must agree."""

NORM_EPS = 1e-6
# exp(-30) is below fp32 resolution, and a floor keeps the differences of summed log-decays accurate.
MIN_LOG_DECAY = -30.0
