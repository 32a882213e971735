"""The part of slime that plugins import, served by slimecp. These files only re-export."""
