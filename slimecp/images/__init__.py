"""Images on their way from files and plugins to the engines: sizes, decoding, placeholders and requests."""
