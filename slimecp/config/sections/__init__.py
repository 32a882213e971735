"""The flags, as one frozen dataclass per topic. Fields carry slime's attribute names."""
