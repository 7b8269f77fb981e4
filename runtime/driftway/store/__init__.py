"""All SQL: the tables in migrations/, the routines that change them in routines/, and the reads."""
