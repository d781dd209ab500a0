"""Chooses each call's route, and fills the table that lets the binder take the next such call alone."""
