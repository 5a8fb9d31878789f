"""All SQL: the tables, the statements, the drivers and the one writer."""
