"""Turns a program and its dtypes into loops of typed instructions, which any backend can print."""
