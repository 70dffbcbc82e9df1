"""Describes results and the machine to people: explanations, the report, tables and the doctor."""
