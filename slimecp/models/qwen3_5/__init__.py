"""Released names, served by `slimecp.blocks` and the modules in `slimecp.models`. Nothing new belongs here."""
