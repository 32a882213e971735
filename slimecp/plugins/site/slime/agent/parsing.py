from slimecp.agents.parsing import ParsedModelOutput, parse_arguments, parse_model_output, parse_xml_tool_uses

__all__ = ["ParsedModelOutput", "parse_arguments", "parse_model_output", "parse_xml_tool_uses"]
