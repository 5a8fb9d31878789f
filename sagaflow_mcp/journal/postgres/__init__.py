"""The journal on PostgreSQL, for many replicas. Only this package imports `psycopg`."""
