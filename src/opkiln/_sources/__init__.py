"""Hand-written sources, built through the same plan, locks and cache as generated ops."""
