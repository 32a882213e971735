import harness.ops

__path__.extend(harness.ops.__path__)  # the former names of what is now there
