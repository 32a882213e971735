import harness

__path__.extend(harness.__path__)  # the former names of what is now there
